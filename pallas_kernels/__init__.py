"""TPU kernels whose numerics are declared, enforced, and checkable on a laptop."""

from pallas_kernels import sharding
from pallas_kernels.analysis.compiler.mosaic.result import KernelSize, LineSize, Preflight
from pallas_kernels.analysis.compiler.preflight import preflight
from pallas_kernels.analysis.cost.estimator import estimate
from pallas_kernels.analysis.cost.result import Estimate, Line
from pallas_kernels.analysis.findings import Finding, Findings
from pallas_kernels.analysis.numerics.acceptance import accept
from pallas_kernels.analysis.numerics.audit import audit
from pallas_kernels.analysis.numerics.emulator import emulate
from pallas_kernels.analysis.numerics.profile.api import error_profile
from pallas_kernels.analysis.numerics.profile.report import ErrorLine, ErrorProfile, NonFinite, OutputError
from pallas_kernels.core.precision import BF16, BF16X3, FP8, FP32, INT8, MXFP8, PrecisionPolicy
from pallas_kernels.ops.attention.api import attention
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.paged.api import paged_attention
from pallas_kernels.ops.attention.paged.cache import KVCache
from pallas_kernels.ops.divergence.api import jsd, kl_div, kl_div_with_logits
from pallas_kernels.ops.divergence.config import DivergenceConfig
from pallas_kernels.ops.fused_loss.api import (
    distillation_loss,
    linear_cross_entropy,
    linear_top_k,
    token_log_probs,
    topk_distillation_loss,
)
from pallas_kernels.ops.fused_loss.config import FusedLossConfig
from pallas_kernels.ops.grouped.api import grouped_dense, matmul
from pallas_kernels.ops.grouped.config import GroupedConfig
from pallas_kernels.ops.grouped.quantized import QuantizedWeights, quantize
from pallas_kernels.ops.moe.api import moe

__all__ = [
    "BF16",
    "BF16X3",
    "FP8",
    "FP32",
    "INT8",
    "MXFP8",
    "AttentionConfig",
    "DivergenceConfig",
    "ErrorLine",
    "ErrorProfile",
    "Estimate",
    "Finding",
    "Findings",
    "FusedLossConfig",
    "GroupedConfig",
    "KVCache",
    "KernelSize",
    "Line",
    "LineSize",
    "NonFinite",
    "OutputError",
    "PrecisionPolicy",
    "Preflight",
    "QuantizedWeights",
    "accept",
    "attention",
    "audit",
    "distillation_loss",
    "emulate",
    "error_profile",
    "estimate",
    "grouped_dense",
    "jsd",
    "kl_div",
    "kl_div_with_logits",
    "linear_cross_entropy",
    "linear_top_k",
    "matmul",
    "moe",
    "paged_attention",
    "preflight",
    "quantize",
    "sharding",
    "token_log_probs",
    "topk_distillation_loss",
]
