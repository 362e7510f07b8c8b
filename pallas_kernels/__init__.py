"""TPU kernels whose numerics are declared, enforced, and checkable on a laptop."""

from pallas_kernels.divergence.api import jsd, kl_div, kl_div_with_logits
from pallas_kernels.divergence.config import DivergenceConfig
from pallas_kernels.precision import BF16, BF16X3, FP32, PrecisionPolicy

__all__ = [
    "BF16",
    "BF16X3",
    "FP32",
    "DivergenceConfig",
    "PrecisionPolicy",
    "jsd",
    "kl_div",
    "kl_div_with_logits",
]
