"""The ops on many devices. Each takes the op's arguments, a mesh, and the mesh axis that splits each dimension.

XLA cannot partition a Pallas call, so these run it under `jax.shard_map`. No input is gathered, and every sum over
devices is float32. See `docs/sharding.md`.
"""

from pallas_kernels.sharding.dense import grouped_dense, matmul
from pallas_kernels.sharding.heads import attention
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
    "distillation_loss",
    "grouped_dense",
    "jsd",
    "kl_div",
    "kl_div_with_logits",
    "linear_cross_entropy",
    "linear_top_k",
    "matmul",
    "token_log_probs",
    "topk_distillation_loss",
]
