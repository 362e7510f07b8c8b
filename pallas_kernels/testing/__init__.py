"""Checks a kernel, ours or yours, against a plain float32 reference."""

from pallas_kernels.testing.auditing import assert_clean
from pallas_kernels.testing.checker import assert_matches, compare
from pallas_kernels.testing.comparison import Check, Comparison
from pallas_kernels.testing.interpreters import gpu_interpreter, strict_interpreter

__all__ = ["Check", "Comparison", "assert_clean", "assert_matches", "compare", "gpu_interpreter", "strict_interpreter"]
