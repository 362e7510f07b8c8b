"""Runs the kernels on this machine's device and checks them against their references."""

from tpu_bridge.errors import UsageError
from tpu_bridge.report import Report
from tpu_bridge.runner import run

__all__ = ["Report", "UsageError", "run"]
