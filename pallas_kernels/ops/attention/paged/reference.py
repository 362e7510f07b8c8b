"""Paged attention as its plain float32 formula, for a cache without scales: write, read everything, and attend."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.ops.attention import reference
from pallas_kernels.ops.attention.paged.cache import KVCache


def paged_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: KVCache,
    page_table: ArrayLike,
    start: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    **options: Any,
) -> tuple[Any, KVCache]:
    """`pk.paged_attention`, with the same arguments. The new keys and values must fit the cache's dtype."""
    table = jnp.asarray(page_table)
    batch, tokens, kv_heads, size = key.shape
    num_pages, _, page_size, lanes = cache.pages.shape
    position = jnp.asarray(start)[:, None] + jnp.arange(tokens)
    page = table[jnp.arange(batch)[:, None], position // page_size]
    if query_seq_lengths is not None:
        page = jnp.where(jnp.arange(tokens) < jnp.asarray(query_seq_lengths)[:, None], page, num_pages)

    pages, dense = cache.pages, []
    for new, own_lanes in ((key, slice(0, size)), (value, slice(lanes // 2, lanes // 2 + size))):
        pages = pages.at[page, :, position % page_size, own_lanes].set(new.astype(pages.dtype), mode="drop")
        dense.append(pages[table][..., own_lanes].swapaxes(2, 3).reshape(batch, -1, kv_heads, size))
    keys, values = dense
    out = reference.attention(
        query, keys, values, is_causal=True, q_offset=start, query_seq_lengths=query_seq_lengths, **options
    )
    return out, dataclasses.replace(cache, pages=pages)
