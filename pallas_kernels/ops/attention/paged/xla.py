"""Paged attention in XLA: a scatter, and then attention's own loops, which gather each tile of keys as they need it."""

import dataclasses
import math
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.core import vma
from pallas_kernels.core.backend import Backend
from pallas_kernels.core.types import Index
from pallas_kernels.ops.attention import xla
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.implementations import IMPLEMENTATIONS, Tiled
from pallas_kernels.ops.attention.masks import Window
from pallas_kernels.ops.attention.paged.cache import KVCache, encoded, runs_at
from pallas_kernels.ops.attention.paged.plan import Queries
from pallas_kernels.ops.attention.paged.sequences import Sequences
from pallas_kernels.ops.attention.plan import Operands, Options, Plan, Results
from pallas_kernels.pallas.tiling import LANES

_FOR_FEW_QUERIES = AttentionConfig(
    heads=1, queries=LANES, keys=1024, compute_queries=LANES, compute_keys=1024, span=1024
)


def write(
    backend: Backend, cache: KVCache, key: Float[Array, "B T K H"], value: Float[Array, "B T K H"], sequences: Sequences
) -> KVCache:
    rows, scales = encoded(cache, key, value)
    page, slot = _new_slots(cache, sequences, tokens=key.shape[1])
    cache = dataclasses.replace(cache, pages=cache.pages.at[page, :, slot].set(rows, mode="drop"))
    return with_scales(cache, scales, sequences)


def with_scales(cache: KVCache, scales: Float[Array, "B T K 2"] | None, sequences: Sequences) -> KVCache:
    """The cache with the new tokens' scales."""
    if cache.scales is None or scales is None:
        return cache
    page, slot = _new_slots(cache, sequences, tokens=scales.shape[1])
    return dataclasses.replace(cache, scales=cache.scales.at[page, :, :, slot].set(scales, mode="drop"))


def _new_slots(cache: KVCache, sequences: Sequences, tokens: int) -> tuple[Int[Array, "B T"], Int[Array, "B T"]]:
    """Padding gets a page that does not exist."""
    token = jnp.arange(tokens, dtype=jnp.int32)
    page, slot = sequences.slots(sequences.start[:, None] + token, cache.page_size)
    return jnp.where(token < sequences.length[:, None], page, len(cache.pages)), slot


def seen_slots(
    sequences: Sequences, positions: Int[Array, " n"], page_size: int, window: Window
) -> tuple[Int[Array, "B n"], Int[Array, "B n"], jax.Array]:
    """The page and slot of each position, and whether it is seen. If not, they are those of the nearest that is."""
    first, stop = (x[:, None] for x in sequences.seen(window))
    nearest = jnp.maximum(jnp.minimum(positions, stop - 1), first)
    return *sequences.slots(nearest, page_size), (positions >= first) & (positions < stop)


def attend(options: Options, backend: Backend, queries: Queries, cache: KVCache) -> Float[Array, "B T N H"]:
    query, sinks, sequences, heads = queries
    batch, tokens, _, head_size = query.shape

    def read_keys(example: Index, first_key: Index, keys: int) -> tuple[jax.Array, jax.Array]:
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, example, 1), sequences)
        positions = first_key + jnp.arange(keys, dtype=jnp.int32)
        (page,), (slot,), (is_seen,) = seen_slots(own, positions, cache.page_size, options.window)

        # Whole runs of slots are gathered several times faster than single ones. A tile begins at a multiple of its
        # size, or ends where a page does, so no run crosses into another page.
        run = math.gcd(keys, cache.page_size)
        key, value = runs_at(cache, page[::run], slot[::run], run)

        def own_heads(x: Float[Array, "K k H"]) -> Float[Array, "K k H"]:
            return jnp.where(is_seen[:, None], lax.dynamic_slice_in_dim(x, heads.first, heads.size), 0)

        return own_heads(key), own_heads(value)

    def forward(plan: Plan, operands: Operands) -> Results:
        operands = vma.vary_over(operands, vma.varying_axes((operands, cache, sequences, heads.first)))
        out, m, _ = xla.forward(plan, operands, jnp.float32, read_keys)
        return Results(out, m, m)  # The log-sum-exp is not wanted.

    if options.config is None and tokens * query.shape[2] <= LANES * heads.size:  # A tile would be mostly overhead.
        options = options._replace(config=_FOR_FEW_QUERIES)
    # Only its shape is read.
    keys = jnp.zeros((batch, sequences.page_table.shape[1] * cache.page_size, heads.size, head_size), query.dtype)
    operands = Operands(query, keys, keys, None, sinks, None, sequences.intervals(tokens, options.window))
    tiled = cast(Tiled, IMPLEMENTATIONS["xla"])
    return tiled.attend_within(options, backend, operands, has_padded_queries=False, run=forward).out
