"""Attention split by batch, by heads, and by sequence."""

from typing import Any

import jax
from jax.typing import ArrayLike

from pallas_kernels.core import meshes
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.meshes import AnyMesh, Axis
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.context import KeyExchange
from pallas_kernels.ops.attention.order import SequenceOrder
from pallas_kernels.ops.attention.paged.cache import KVCache
from pallas_kernels.ops.registry import KERNELS


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    mesh: AnyMesh | None = None,
    batch_axis: Axis = None,
    head_axis: Axis = None,
    sequence_axis: Axis = None,
    sequence_order: SequenceOrder | None = None,
    key_exchange: KeyExchange | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    q_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    invariant: bool = False,
    checkpoint_name: str | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: AttentionConfig | None = None,
) -> Any:
    """`pk.attention` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      batch_axis: splits the examples.
      head_axis: splits the heads. Devices share a key head if there are too few.
      sequence_axis: splits the queries and the keys.
      sequence_order: as in `axes`. None follows that.
      key_exchange: likewise.
    """
    if sequence_order == "balanced" and not sequence_axis and not meshes.declared_roles().get("sequence_axis"):
        raise ValueError("sequence_axis: expected the axes for which the sequence_order is balanced, got None")
    return KERNELS["attention"].sharded(**locals())


def paged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cache: KVCache,
    page_table: ArrayLike,
    start: ArrayLike,
    *,
    mesh: AnyMesh | None = None,
    batch_axis: Axis = None,
    head_axis: Axis = None,
    page_axis: Axis = None,
    query_seq_lengths: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    invariant: bool = False,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: AttentionConfig | None = None,
) -> tuple[jax.Array, KVCache]:
    """`pk.paged_attention` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      batch_axis: splits the sequences.
      head_axis: splits the heads, and the cache with them. Devices share a key head if there are too few.
      page_axis: splits the pages. It must be `batch_axis`, or the first of those, and a sequence may then use only its
        own device's pages. Without it, every device along `batch_axis` has all the pages, and writes all new tokens.
    """
    return KERNELS["paged_attention"].sharded(**locals())
