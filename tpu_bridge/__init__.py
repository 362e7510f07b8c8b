"""Runs the kernels on this machine's device and checks them against their references."""

from tpu_bridge.entry import run
from tpu_bridge.errors import UsageError
from tpu_bridge.report import Report

__all__ = ["Report", "UsageError", "run"]
