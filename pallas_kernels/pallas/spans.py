"""Cuts groups of rows into the spans that a streaming kernel holds in VMEM, and shares those between two cores.

A span's buffer begins at its first row, rounded down to a multiple of 16, and only the rows present are copied. A
group that is too long for one buffer is cut evenly. With buffers of 32 rows, and the offsets [0, 5, 5, 70]:

    span        0   1   2   3
    group       0   2   2   2
    row_start   0   5  32  64
    row_stop    5  32  64  70
    run         0   1   1   1
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import Index
from pallas_kernels.pallas.copies import ROW_ALIGNMENT, align_down, aligned
from pallas_kernels.pallas.loops import loop

Offsets = Int[Array, " G+1"]  # Group g owns the rows from `offsets[g]` up to `offsets[g + 1]`.


class Spans(NamedTuple):
    """The table of spans. Inside a kernel, the fields are refs in SMEM.

    Attributes:
      group: each span's.
      row_start: its first row.
      row_stop: one past its last.
      run: numbers the stretches of spans that have the same group and the same core.
      run_group: each run's group.
      bounds: core c takes the spans from `bounds[c]` up to `bounds[c + 1]`. Later ones are padding.
      run_bounds: the same for the runs.
    """

    group: Int[Array, " spans"]
    row_start: Int[Array, " spans"]
    row_stop: Int[Array, " spans"]
    run: Int[Array, " spans"]
    run_group: Int[Array, " runs"]
    bounds: Int[Array, " cores+1"]
    run_bounds: Int[Array, " cores+1"]


def of_rows(offsets: Offsets, m: int, height: int, unit: int, cut: jax.Array | None) -> Spans:
    """For a kernel that writes rows. An empty group has no span. A second core begins at the row `cut`."""
    groups = jnp.arange(len(offsets) - 1, dtype=jnp.int32)
    if cut is None:
        return _spans(offsets, groups, jnp.diff(offsets) > 0, m, height, unit, None)
    cut = jnp.clip(cut, offsets[0], offsets[-1])
    cut_group = jnp.sum(offsets[1:-1] <= cut, dtype=jnp.int32)
    segment = jnp.arange(len(offsets), dtype=jnp.int32)
    edges = jnp.sort(jnp.append(offsets, cut))
    return _spans(edges, segment - (segment > cut_group), jnp.diff(edges) > 0, m, height, unit, cut_group + 1)


def of_groups(offsets: Offsets, m: int, height: int, unit: int, chip: Chip, cores: int) -> Spans:
    """For a kernel that writes a result for each group. An empty one has a span with no rows."""
    groups = jnp.arange(len(offsets) - 1, dtype=jnp.int32)
    cost = jnp.cumsum(_cost(jnp.diff(offsets), chip))
    second_core = jnp.argmin(jnp.abs(2 * cost - cost[-1])).astype(jnp.int32) + 1 if cores == 2 else None
    return _spans(offsets, groups, jnp.ones(len(groups), bool), m, height, unit, second_core)


def balanced_cut(offsets: Offsets, m: int, chip: Chip) -> jax.Array:
    """The aligned row before which lies half of the work."""
    sizes = jnp.diff(offsets)
    cost = jnp.where(sizes > 0, _cost(sizes, chip), 0)
    share_before = jnp.clip((cost.sum() / 2 - (jnp.cumsum(cost) - cost)) / jnp.maximum(cost, 1), 0, 1)
    row = offsets[0] + jnp.sum((share_before * sizes).astype(jnp.int32), dtype=jnp.int32)
    return jnp.minimum(align_down(row + ROW_ALIGNMENT // 2), m)


def _cost(sizes: jax.Array, chip: Chip) -> jax.Array:
    """In rows of products. A short group takes as long as its weights take to copy."""
    rows = sizes.astype(jnp.float32)
    return jnp.maximum(rows + chip.info.mxu_column_size / 4, chip.ridge_rows + rows / 4)


def _spans(
    edges: jax.Array,
    groups: jax.Array,
    is_visited: jax.Array,
    m: int,
    height: int,
    unit: int,
    second_core: jax.Array | None,
) -> Spans:
    """Cuts each visited segment between two `edges` into spans of at most `height` rows, in multiples of `unit`."""
    segments = len(groups)
    tops = align_down(edges[:-1])
    lengths = jnp.where(jnp.diff(edges) > 0, edges[1:] - tops, 0)
    counts = jnp.where(is_visited, jnp.maximum((lengths + height - 1) // height, 1), 0)
    heights = (lengths // jnp.maximum(counts, 1) + unit) // unit * unit
    heights = jnp.minimum(heights, height)
    counts = jnp.where(is_visited, jnp.maximum((lengths + heights - 1) // heights, 1), 0)

    most = segments + (m + min(segments, m) * (ROW_ALIGNMENT - 1)) // height
    segment = jnp.repeat(jnp.arange(segments, dtype=jnp.int32), counts, total_repeat_length=most)
    spans_before = jnp.cumsum(jnp.pad(counts, (1, 0)), dtype=jnp.int32)
    runs_before = jnp.cumsum(jnp.pad(is_visited, (1, 0)), dtype=jnp.int32)
    top = tops[segment] + (jnp.arange(most, dtype=jnp.int32) - spans_before[segment]) * heights[segment]
    cores = jnp.stack([jnp.int32(x) for x in (0, second_core, segments) if x is not None])
    return Spans(
        group=groups[segment],
        row_start=jnp.maximum(top, edges[segment]),
        row_stop=jnp.minimum(top + heights[segment], edges[segment + 1]),
        run=runs_before[segment],
        run_group=groups[jnp.argsort(~is_visited, stable=True)],
        bounds=spans_before[cores],
        run_bounds=runs_before[cores],
    )


def for_each_slice(rows: jax.Array, heights: Sequence[int], body: Callable[[pl.Slice], None]) -> None:
    """Covers a buffer's first `rows` with slices, the tallest `heights` first. All are multiples of the last.

    Each slice must fill and drain the units, so tall ones are cheaper. Short ones waste less beyond the last row.
    """
    shortest = heights[-1]
    rows = pl.cdiv(rows, jnp.int32(shortest)) * shortest
    done: Index = 0
    for height in heights:
        count = lax.div(rows - done, jnp.int32(height))
        loop(count, lambda i, top=done, height=height: body(pl.ds(aligned(top + i * height), height)))  # type: ignore[misc, arg-type]
        done += count * height
