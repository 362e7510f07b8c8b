"""Causality, windows, lengths, segments and the extent of a dense mask, all as one interval of keys for each query.

The intervals take memory linear in the length, and their extremes say which tiles to skip and which need no mask.
With causal attention over 6 tokens, in tiles of 3 queries:

    query        0  1  2  |  3  4  5
    start        0  0  0  |  0  0  0      A query sees the keys in range(start, stop).
    stop         1  2  3  |  4  5  6
    any_start       0     |     0         A tile skips the keys outside range(any_start, any_stop),
    any_stop        3     |     6
    all_start       0     |     0         and needs no mask for those inside range(all_start, all_stop).
    all_stop        1     |     4
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels.core.types import HostOrDeviceArray, Index
from pallas_kernels.pallas import tiling

FAR = 2**30  # Beyond any position, yet small enough to add to one in int32.


class Window(NamedTuple):
    """How many keys a query sees on each side of its own position; None if all. Causal is `Window(right=0)`."""

    left: int | None = None
    right: int | None = None

    @property
    def is_bounded(self) -> bool:
        return self.left is not None or self.right is not None

    @property
    def reach_left(self) -> int:
        """`left`, as a number that any int32 position can be moved by."""
        return FAR if self.left is None else min(self.left, FAR)


class SegmentIds(NamedTuple):
    """A query sees only the keys whose id is its own."""

    query: Int[Array, "B T"]
    key: Int[Array, "B S"]


class Positions(NamedTuple):
    """The int32 arguments that decide which keys a query sees."""

    q_offset: HostOrDeviceArray  # A scalar or [B]: the first query's position among the keys.
    query_lengths: HostOrDeviceArray | None  # [B]
    key_lengths: HostOrDeviceArray | None  # [B]
    segment_ids: SegmentIds | None


class Intervals(NamedTuple):
    """Query t sees no key outside `range(start[b, t], stop[b, t])`. B is 1 if all examples agree."""

    start: Int[Array, "B T"]
    stop: Int[Array, "B T"]
    sees_all: Bool[Array, "B T"]  # False where other segments, or a dense mask, leave gaps in the interval.
    segment_ids: SegmentIds | None


class TileBounds(NamedTuple):
    """For each tile of queries, the range of keys that any of its queries sees, and the range that all of them see."""

    any_start: Int[Array, "B tiles"]
    any_stop: Int[Array, "B tiles"]
    all_start: Int[Array, "B tiles"]
    all_stop: Int[Array, "B tiles"]
    # No query or key from these on takes part. What lies there may be NaN, so it is zeroed before any product.
    query_stop: Int[Array, " B"]
    key_stop: Int[Array, " B"]


def key_intervals(queries: Int[Array, " T"], keys: int, window: Window, positions: Positions) -> Intervals:
    """Starts from all the keys, and narrows each query's interval by one argument after another.

    `queries` has each one's index in the whole sequence of queries.
    """
    query_index = queries[None]
    position = query_index + jnp.reshape(positions.q_offset, (-1, 1))
    start = jnp.zeros_like(query_index)
    stop = jnp.full_like(query_index, keys)
    sees_all = jnp.ones_like(query_index, bool)
    if window.left is not None:
        start = jnp.maximum(start, position - window.reach_left)
    if window.right is not None:
        stop = jnp.minimum(stop, position + min(window.right, FAR) + 1)
    if positions.query_lengths is not None:
        stop = jnp.where(query_index < positions.query_lengths[:, None], stop, 0)
    if positions.key_lengths is not None:
        stop = jnp.minimum(stop, positions.key_lengths[:, None])
    if positions.segment_ids is not None:
        segment_start, segment_stop, sees_all = jax.vmap(_segment_intervals)(positions.segment_ids)
        start = jnp.maximum(start, segment_start)
        stop = jnp.minimum(stop, segment_stop)
    start, stop, sees_all = jnp.broadcast_arrays(start, stop, sees_all)
    return Intervals(start, stop, sees_all, positions.segment_ids)


def _segment_intervals(ids: SegmentIds) -> tuple[Int[Array, " T"], Int[Array, " T"], Bool[Array, " T"]]:
    """For one example: the interval that holds all keys of each query's segment, and whether it holds no others."""
    # The sort is stable, so each segment becomes one run, with its keys' positions in rising order.
    sorted_ids, key_position = lax.sort_key_val(ids.key, jnp.arange(len(ids.key), dtype=jnp.int32))
    run_start = jnp.searchsorted(sorted_ids, ids.query, "left", method="sort")
    run_stop = jnp.searchsorted(sorted_ids, ids.query, "right", method="sort")
    segment_size = run_stop - run_start
    start = key_position[run_start]
    stop = jnp.where(segment_size > 0, key_position[run_stop - 1] + 1, 0)
    return start, stop, stop - start == segment_size


def within_mask(intervals: Intervals, mask: Bool[Array, "#B #N #T #S"]) -> Intervals:
    """Narrows each interval to the first and the last key that `mask` shows to any head."""
    keys = mask.shape[3]
    first = jnp.arange(keys, dtype=jnp.int32)
    width = FAR if keys == 1 else 1  # Of the keys that one entry stands for.
    start = jnp.where(mask, first, FAR).min(axis=(1, 3))
    stop = jnp.where(mask, first + width, 0).max(axis=(1, 3))
    is_solid = mask.sum(axis=3, dtype=jnp.int32).min(axis=1) * width == stop - start
    start, stop, sees_all = jnp.broadcast_arrays(
        jnp.maximum(intervals.start, start), jnp.minimum(intervals.stop, stop), intervals.sees_all & is_solid
    )
    return Intervals(start, stop, sees_all, intervals.segment_ids)


def shown_tiles(mask: Shaped[Array, "#B #N #T #S"], queries: int, keys: int) -> Bool[Array, "#B #tiles #tiles"]:
    """Whether `mask` shows anything in each tile of that many queries and keys. It may have gaps inside an interval."""
    batch, heads, rows, columns = mask.shape
    queries, keys = min(queries, rows), min(keys, columns)
    mask = tiling.padded(mask, tiling.round_up(rows, queries), tiling.round_up(columns, keys)) != 0
    by_queries = mask.reshape(batch, heads, -1, queries, mask.shape[3]).any(axis=(1, 3))
    return by_queries.reshape(*by_queries.shape[:2], -1, keys).any(axis=3)


def tile_bounds(intervals: Intervals, padded_queries: int, tile_queries: int) -> TileBounds:
    """The bounds of tiles of `tile_queries` queries. The queries that fill up `padded_queries` see no key."""
    batch = len(intervals.start)

    def by_tile(x: jax.Array) -> jax.Array:
        return tiling.padded(x, padded_queries).reshape(batch, -1, tile_queries)

    start = by_tile(intervals.start)
    stop = by_tile(intervals.stop)
    sees_all = by_tile(intervals.sees_all)
    sees_any = start < stop
    any_stop = jnp.where(sees_any, stop, 0).max(axis=2)
    any_start = jnp.minimum(jnp.where(sees_any, start, FAR).min(axis=2), any_stop)
    next_query = jnp.arange(1, padded_queries + 1, dtype=jnp.int32)
    return TileBounds(
        any_start=any_start,
        any_stop=any_stop,
        all_start=start.max(axis=2),
        all_stop=jnp.where(sees_all, stop, 0).min(axis=2),
        query_stop=jnp.where(sees_any.reshape(batch, -1), next_query, 0).max(axis=1),
        key_stop=any_stop.max(axis=1),
    )


# The rows of `packed_intervals`.
START_ROW = slice(0, 1)
STOP_ROW = slice(1, 2)
SEGMENT_ID_ROW = slice(2, 3)


def packed_intervals(intervals: Intervals, padded_queries: int) -> Int[Array, "B rows padded_queries"]:
    """Each query's start, stop and segment id (if any) as the rows of one array, which a kernel loads in one copy."""
    rows = [intervals.start, intervals.stop]
    if intervals.segment_ids is not None:
        rows.append(intervals.segment_ids.query)
    return tiling.padded(jnp.stack(rows, axis=1), padded_queries)


def tile_mask(
    intervals: Int[Array, "rows q"], first_key: Index, keys: int, key_segment_ids: Int[Array, "k 1"] | None
) -> Bool[Array, "k q"]:
    """Which queries see which of the `keys` keys from `first_key` on. `intervals` is cut from `packed_intervals`."""
    key = lax.broadcasted_iota(jnp.int32, (keys, intervals.shape[1]), 0)
    mask = (key >= intervals[START_ROW] - first_key) & (key < intervals[STOP_ROW] - first_key)
    if key_segment_ids is not None:
        mask &= key_segment_ids == intervals[SEGMENT_ID_ROW]
    return mask


def zero_padding(x: Float[Array, "B T N H"], lengths: HostOrDeviceArray | None) -> Float[Array, "B T N H"]:
    """`x` with zeros from each example's length on, if there are lengths."""
    if lengths is None:
        return x
    is_token = jnp.arange(x.shape[1]) < lengths[:, None]
    return jnp.where(is_token[..., None, None], x, 0)


def zero_tile_padding(tile: Float[Array, "rows H"], first_row: Index, stop: Index) -> Float[Array, "rows H"]:
    """A tile that begins at `first_row` of its sequence, with zeros from that sequence's row `stop` on."""
    row = lax.broadcasted_iota(jnp.int32, tile.shape, 0)
    # It selects in float32 because v5 has no bfloat16 arithmetic.
    return jnp.where(row < stop - first_row, tile.astype(jnp.float32), 0).astype(tile.dtype)
