"""TPU kernels whose numerics are declared, enforced, and checkable on a laptop."""

from pallas_kernels.analysis.audit import audit
from pallas_kernels.analysis.costs import Estimate
from pallas_kernels.analysis.emulate import emulate
from pallas_kernels.analysis.estimate import estimate
from pallas_kernels.analysis.findings import Finding, Findings
from pallas_kernels.analysis.preflight import preflight
from pallas_kernels.distillation.api import distillation_loss, linear_cross_entropy, topk_distillation_loss
from pallas_kernels.distillation.config import FusedLossConfig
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
    "FusedLossConfig",
    "GroupedConfig",
    "PrecisionPolicy",
    "QuantizedWeights",
    "attention",
    "audit",
    "distillation_loss",
    "emulate",
    "estimate",
    "grouped_dense",
    "jsd",
    "kl_div",
    "kl_div_with_logits",
    "linear_cross_entropy",
    "matmul",
    "preflight",
    "quantize",
    "topk_distillation_loss",
]
