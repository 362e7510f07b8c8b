"""TPU kernels whose numerics are declared, enforced, and checkable on a laptop."""

from pallas_kernels.analysis.audit import audit
from pallas_kernels.analysis.costs import Estimate
from pallas_kernels.analysis.emulate import emulate
from pallas_kernels.analysis.estimate import estimate
from pallas_kernels.analysis.findings import Finding, Findings
from pallas_kernels.analysis.preflight import preflight
from pallas_kernels.divergence.api import jsd, kl_div, kl_div_with_logits
from pallas_kernels.divergence.config import DivergenceConfig
from pallas_kernels.flash.api import attention
from pallas_kernels.flash.config import AttentionConfig
from pallas_kernels.grouped.api import grouped_dense, matmul
from pallas_kernels.grouped.config import GroupedConfig
from pallas_kernels.grouped.quantized import QuantizedWeights, quantize
from pallas_kernels.precision import BF16, BF16X3, FP8, FP32, INT8, MXFP8, PrecisionPolicy

__all__ = [
    "BF16",
    "BF16X3",
    "FP8",
    "FP32",
    "INT8",
    "MXFP8",
    "AttentionConfig",
    "DivergenceConfig",
    "Estimate",
    "Finding",
    "Findings",
    "GroupedConfig",
    "PrecisionPolicy",
    "QuantizedWeights",
    "attention",
    "audit",
    "emulate",
    "estimate",
    "grouped_dense",
    "jsd",
    "kl_div",
    "kl_div_with_logits",
    "matmul",
    "preflight",
    "quantize",
]
