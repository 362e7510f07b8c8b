"""Paged attention's output in NumPy float64, one token at a time. It shares no code with the others."""

import numpy as np

from pallas_kernels.ops.attention.paged.cache import KVCache


def paged_attention(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, cache: KVCache, page_table: np.ndarray, start: np.ndarray
) -> np.ndarray:
    _, _, heads, size = query.shape
    out = np.empty_like(query)
    for b, t in np.ndindex(query.shape[:2]):
        rows = np.concatenate(list(np.asarray(cache.pages)[page_table[b]]), axis=1)[:, : start[b]].swapaxes(0, 1)
        cached = (half[..., :size] for half in np.split(rows, 2, axis=2))
        keys, values = (
            np.concatenate([old, new[b, : t + 1]]).repeat(heads // key.shape[2], axis=1)
            for old, new in zip(cached, (key, value), strict=True)
        )
        weights = np.exp(np.einsum("nh,snh->ns", query[b, t], keys) / np.sqrt(size))
        out[b, t] = np.einsum("ns,snh->nh", weights / weights.sum(axis=1, keepdims=True), values)
    return out
