"""The ops on many devices.

The plain ops split themselves over a mesh's explicit axes, and over the automatic ones that `axes` declares. The
functions here that have an op's name take its arguments, and name the mesh axes for that one call. See
`docs/sharding.md`.
"""

from pallas_kernels.ops.attention.order import balanced_order
from pallas_kernels.sharding.declaration import axes
from pallas_kernels.sharding.dense import grouped_dense, matmul
from pallas_kernels.sharding.experts import moe
from pallas_kernels.sharding.heads import attention, paged_attention
from pallas_kernels.sharding.losses import (
    distillation_loss,
    jsd,
    kl_div,
    kl_div_with_logits,
    linear_cross_entropy,
    linear_top_k,
    token_log_probs,
    topk_distillation_loss,
)

__all__ = [
    "attention",
    "axes",
    "balanced_order",
    "distillation_loss",
    "grouped_dense",
    "jsd",
    "kl_div",
    "kl_div_with_logits",
    "linear_cross_entropy",
    "linear_top_k",
    "matmul",
    "moe",
    "paged_attention",
    "token_log_probs",
    "topk_distillation_loss",
]
