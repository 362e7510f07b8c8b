"""Paged attention on a TPU: what its three kernels need done before they start."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.core.backend import Backend
from pallas_kernels.ops.attention.masks import Window
from pallas_kernels.ops.attention.paged import config, tpu_decode, tpu_prefill, tpu_write, xla
from pallas_kernels.ops.attention.paged.cache import KVCache, encoded
from pallas_kernels.ops.attention.paged.config import Sizes
from pallas_kernels.ops.attention.paged.plan import Queries
from pallas_kernels.ops.attention.paged.sequences import Sequences
from pallas_kernels.ops.attention.paged.tpu_pages import Walk
from pallas_kernels.ops.attention.plan import Options, Plan
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES

MOST_TABLE_ENTRIES = 2**17  # Of a page table in one launch: half of SMEM.


def _has_whole_registers(cache: KVCache) -> bool:
    """A kernel can copy nothing smaller."""
    return cache.page_size % tiling.sublanes(cache.pages.dtype) == 0


def _launches(sequences: Sequences) -> list[slice]:
    """The sequences of each, such that their tables fit in SMEM."""
    batch, entries = sequences.page_table.shape
    if entries > MOST_TABLE_ENTRIES:
        raise ValueError(f"page_table: expected at most {MOST_TABLE_ENTRIES} pages for a sequence, got {entries}")
    most = max(MOST_TABLE_ENTRIES // (entries + 2), 1)
    return [slice(first, first + most) for first in range(0, batch, most)]


def _some(sequences: Sequences, part: slice) -> Sequences:
    return jax.tree.map(lambda x: x[part], sequences)


def write(
    backend: Backend, cache: KVCache, key: Float[Array, "B T K H"], value: Float[Array, "B T K H"], sequences: Sequences
) -> KVCache:
    if not _has_whole_registers(cache):
        return xla.write(backend, cache, key, value, sequences)
    rows, scales = encoded(cache, key, value)
    pages = cache.pages
    for part in _launches(sequences):
        pages = tpu_write.write(backend, pages, rows[part], _some(sequences, part))
    return xla.with_scales(dataclasses.replace(cache, pages=pages), scales, sequences)


def attend(options: Options, backend: Backend, queries: Queries, cache: KVCache) -> Float[Array, "B T N H"]:
    def one_launch(part: slice) -> jax.Array:
        own = queries._replace(query=tiling.loadable(queries.query[part]), sequences=_some(queries.sequences, part))
        return _attend(options, backend, own, cache)

    return jnp.concatenate([one_launch(part) for part in _launches(queries.sequences)])


def _attend(options: Options, backend: Backend, queries: Queries, cache: KVCache) -> Float[Array, "B T N H"]:
    sizes = Sizes.of(queries.query, cache.pages, queries.sequences.page_table, queries.heads.size)
    tiles = config.fitted(sizes, options, backend)
    plan = Plan(
        policy=options.policy,
        backend=backend,
        config=tiles,
        forward_heads=tiles.heads,
        heads=sizes.kv_heads,
        kv_heads=sizes.kv_heads,
        head_size=cache.head_size,
        value_size=cache.head_size,
        scale=options.scale,
        soft_cap=options.soft_cap,
        has_bias=False,
        merged_heads=False,
        is_invariant=options.is_invariant,
    )
    scales = _scales_in_order(cache, queries.sequences, tiling.round_up(sizes.capacity, tiles.keys))
    pages = cache.pages
    if not _has_whole_registers(cache):
        pages, sequences = _in_larger_pages(cache, queries.sequences, options.window)
        queries = queries._replace(sequences=sequences)
    kernel = tpu_decode if config.decodes(sizes, options.is_invariant) else tpu_prefill
    return kernel.attend(Walk(plan, sizes, options.window), queries, pages, scales)


def _scales_in_order(cache: KVCache, sequences: Sequences, length: int) -> Float[Array, "B K 2 length"] | None:
    """A page's scales are too few for a copy of their own, so XLA lines them up. They are 3% of the cache."""
    if cache.scales is None:
        return None
    by_page = cache.scales.at[sequences.page_table].get(mode="clip")  # [B, P, K, 2, page_size]
    batch, _, heads, pair, _ = by_page.shape
    return tiling.padded(jnp.moveaxis(by_page, 1, 3).reshape(batch, heads, pair, -1), length)


def _in_larger_pages(cache: KVCache, sequences: Sequences, window: Window) -> tuple[jax.Array, Sequences]:
    """A copy of the sequences in pages of 128. This is slow, but lets the kernels take any page size."""
    batch, entries = sequences.page_table.shape
    positions = jnp.arange(tiling.round_up(entries * cache.page_size, LANES), dtype=jnp.int32)
    page, slot, _ = xla.seen_slots(sequences, positions, cache.page_size, window)
    rows = cache.pages[page, :, slot]
    pages = rows.reshape(-1, LANES, *rows.shape[2:]).swapaxes(1, 2)
    return pages, sequences._replace(page_table=jnp.arange(len(pages), dtype=jnp.int32).reshape(batch, -1))
