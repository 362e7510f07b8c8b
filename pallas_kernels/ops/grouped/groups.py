"""From group sizes to row ranges, and from those to the tables that steer a kernel's grid.

Groups begin and end at any row, but a kernel moves whole tiles of `tm` rows. So a group may span several tiles, and a
tile may hold several groups. A table that lists the (group, row tile) pairs with work to do tells each grid step which
to take. megablox calls this group metadata. The sizes are traced, so each table has a static length that is enough for
any sizes, and says how much of it is in use.

The docstrings below follow one example. x has 16 rows, and tiles have tm = 4. Four experts have the sizes [2, 1, 0, 6],
and this device holds the last three, as its groups 0, 1 and 2. Rows marked "-" belong to none of its groups: the first
two are another device's, and the last seven are unused.

    row     0  1  2  3 | 4  5  6  7 | 8  9 10 11 | 12 13 14 15
    group   -  -  0  2 | 2  2  2  2 | 2  -  -  - |  -  -  -  -
    tile        0      |     1      |     2      |      3
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.core import arguments
from pallas_kernels.core.types import HostOrDeviceArray, Index
from pallas_kernels.pallas.copies import align_down

NO_GROUP = -1


class Groups(NamedTuple):
    """The rows of the G groups that this device holds. In the example:

        offsets   2  3  3  9

    Attributes:
      offsets: group g owns the rows from `offsets[g]` up to `offsets[g + 1]`.
      valid: False if traced sizes were impossible. Then every offset is 0, so that no group owns a row.
    """

    offsets: Int[Array, " G+1"]
    valid: Bool[Array, ""]

    @property
    def num_groups(self) -> int:
        return len(self.offsets) - 1

    def fill_value(self) -> Float[Array, ""]:
        """What is written where no group is, and what gradients start from."""
        return _fill_value(self.valid)


def _fill_value(valid: Bool[Array, ""]) -> Float[Array, ""]:
    """0, or NaN if the sizes were impossible. A traced mistake cannot raise, so it spoils every result instead."""
    return jnp.where(valid, jnp.float32(0), jnp.float32(np.nan))


def checked_sizes_and_offset(
    group_sizes: ArrayLike, group_offset: ArrayLike | None, m: int, num_groups: int
) -> tuple[HostOrDeviceArray, HostOrDeviceArray]:
    """The user's two arguments as arrays. What is known to be wrong is refused; `locate` deals with traced values."""
    sizes = arguments.integers("group_sizes", group_sizes)
    if group_offset is None:
        arguments.shaped("group_sizes", sizes, (num_groups,))
    elif sizes.ndim != 1 or len(sizes) < num_groups:
        raise ValueError(
            f"group_sizes: expected one size for each of at least {num_groups} experts, got shape {sizes.shape}"
        )
    offset = arguments.integers("group_offset", 0 if group_offset is None else group_offset)
    arguments.shaped("group_offset", offset, ())

    if isinstance(sizes, np.ndarray):
        if sizes.min() < 0:
            raise ValueError(f"group_sizes: expected no negative size, got {sizes.min()} at index {sizes.argmin()}")
        total = sum(sizes.tolist())  # Python's integers cannot wrap round.
        if total > m:
            raise ValueError(f"group_sizes: expected a sum of at most the {m} rows of x, got {total}")
    max_offset = len(sizes) - num_groups
    if isinstance(offset, np.ndarray) and not 0 <= offset <= max_offset:
        raise ValueError(
            f"group_offset: expected 0 to {max_offset} for {num_groups} of {len(sizes)} experts, got {offset}"
        )
    return sizes, offset


def locate(sizes: Int[Array, " experts"], group_offset: Int[Array, ""], m: int, num_groups: int) -> Groups:
    """The rows of the `num_groups` experts that start at number `group_offset`, in an x of `m` rows."""
    sizes = arguments.at_least_32_bits(sizes)
    group_offset = arguments.at_least_32_bits(group_offset)
    ends = jnp.cumsum(sizes.astype(jnp.int32), dtype=jnp.int32)
    # Each size is bounded too, because `ends` may have wrapped round.
    sizes_fit = jnp.all((sizes >= 0) & (sizes <= m) & (ends <= m))
    valid = sizes_fit & (group_offset >= 0) & (group_offset <= len(sizes) - num_groups)
    every_experts_offsets = jnp.pad(ends, (1, 0))
    offsets = lax.dynamic_slice_in_dim(every_experts_offsets, group_offset.astype(jnp.int32), num_groups + 1)
    return Groups(jnp.where(valid, offsets, 0), valid)


def sizes_in_shard(sizes: Int[Array, " experts"], shard: jax.Array, shards: int, m: int) -> Int[Array, " experts"]:
    """How many of each expert's rows lie in one of equal shards of `m` rows each. Invalid sizes stay invalid."""
    whole = locate(sizes, jnp.int32(0), shards * m, len(sizes))
    return jnp.where(whole.valid, jnp.diff(jnp.clip(whole.offsets - shard * m, 0, m)), -1)


class TileSchedule(NamedTuple):
    """A TPU kernel's work: one entry for each (group, row tile) pair, in the order of the rows.

    Inside a kernel or an index map, the fields are refs to these int32 arrays in SMEM.

    Attributes:
      group: the entry's group, or `NO_GROUP`.
      m_tile: its tile of rows.
      row_start: the group's first row in this tile, counted from the top of the tile.
      row_end: one past its last row there.
      load_group: whose weights to have in VMEM. It differs from `group` only for `NO_GROUP`.
      load_m_tile: which tile of x to have in VMEM. It differs from `m_tile` only for `NO_GROUP`.
      core_bounds: core c takes the entries from `core_bounds[c]` up to `core_bounds[c + 1]`. Later ones are padding.
      valid: `Groups.valid`, as an integer.
    """

    group: Int[Array, " entries"]
    m_tile: Int[Array, " entries"]
    row_start: Int[Array, " entries"]
    row_end: Int[Array, " entries"]
    load_group: Int[Array, " entries"]
    load_m_tile: Int[Array, " entries"]
    core_bounds: Int[Array, " cores+1"]
    valid: Int[Array, " 1"]

    def num_steps(self) -> Int[Array, ""]:
        """The length of the grid axis that walks the entries: as many as the busier core has."""
        return jnp.max(jnp.diff(self.core_bounds))

    def entry_at(self, core: Index, step: Index) -> tuple[jax.Array, jax.Array]:
        """The entry that a core is on at a step, and whether it is active.

        A core that has run out of entries is idle. It stays on its last, so that none of its blocks moves.
        """
        entry = self.core_bounds[core] + step
        end = self.core_bounds[core + 1]
        return jnp.minimum(entry, end - 1), entry < end

    def fill_value(self) -> Float[Array, ""]:
        """As `Groups.fill_value`."""
        return _fill_value(self.valid[0] != 0)


def schedule_every_row(groups: Groups, m: int, tm: int, cores: int) -> TileSchedule:
    """The schedule of a kernel that writes each of `m` rows. Empty groups get no entry, and rows of no group do.

    With two cores, the example goes through these steps:

    1. Cut the rows into segments: those before all groups, each group's, and those after. Their edges are
       [0, 2, 3, 3, 9, 16].
    2. Count the tiles that each segment touches: [1, 1, 0, 3, 2].
    3. Make one entry for each of those seven.
    4. Where there is no group, name the blocks of the nearest entry that has one. Pallas copies a block only when its
       index changes, so next to nothing is fetched for rows of no group.
    5. Give each core about half, cutting between two tiles. Here core 0 gets three entries, and idles at its last step.

        entry         0  1  2  3  4  5  6
        group        -1  0  2  2  2 -1 -1
        m_tile        0  0  0  1  2  2  3
        row_start     0  2  3  0  0  1  0
        row_end       2  3  4  4  1  4  4
        load_group    0  0  2  2  2  2  2
        load_m_tile   0  0  0  1  2  2  2

        core_bounds   0  3  7
    """
    tiles_m = pl.cdiv(m, tm)
    edges = _segment_edges(groups, m)
    tile_counts = _tiles_touched(edges, tm)
    # Every tile has an entry, and each edge inside a tile adds one.
    max_entries = tiles_m + min(groups.num_groups + 1, m)
    entries = _entries(edges, tile_counts, tm, tiles_m, max_entries)

    group = entries.segment - 1  # The segment before all groups becomes NO_GROUP.
    is_after_all_groups = entries.segment > groups.num_groups

    has_rows = jnp.diff(groups.offsets) > 0
    first_used_group = jnp.argmax(has_rows).astype(jnp.int32)
    last_used_group = groups.num_groups - 1 - jnp.argmax(has_rows[::-1]).astype(jnp.int32)
    first_used_tile = groups.offsets[0] // tm
    last_used_tile = jnp.maximum(groups.offsets[-1] - 1, 0) // tm

    return TileSchedule(
        group=jnp.where(is_after_all_groups, NO_GROUP, group),
        m_tile=entries.m_tile,
        row_start=entries.row_start,
        row_end=entries.row_end,
        load_group=jnp.clip(group, first_used_group, last_used_group),
        load_m_tile=jnp.clip(entries.m_tile, first_used_tile, last_used_tile),
        core_bounds=_core_bounds(entries.m_tile, tiles_m, tile_counts, cores),
        valid=groups.valid.astype(jnp.int32)[None],
    )


def schedule_every_group(groups: Groups, m: int, tm: int, cores: int) -> TileSchedule:
    """The schedule of a kernel that writes a result for each group. Rows of no group get no entry.

    The segments are just the groups. An empty one gets an entry with no rows, because its zeros must be written, and
    the cores' shares are cut between two groups. With two cores, the example gives:

        entry         0  1  2  3  4
        group         0  1  2  2  2
        m_tile        0  0  0  1  2
        row_start     2  3  3  0  0
        row_end       3  3  4  4  1

        core_bounds   0  2  5
    """
    tiles_m = pl.cdiv(m, tm)
    tile_counts = jnp.maximum(_tiles_touched(groups.offsets, tm), 1)
    entries = _entries(groups.offsets, tile_counts, tm, tiles_m, max_entries=tiles_m + groups.num_groups)
    return TileSchedule(
        group=entries.segment,
        m_tile=entries.m_tile,
        row_start=entries.row_start,
        row_end=entries.row_end,
        load_group=entries.segment,
        load_m_tile=entries.m_tile,
        core_bounds=_core_bounds(entries.segment, groups.num_groups, tile_counts, cores),
        valid=groups.valid.astype(jnp.int32)[None],
    )


def _segment_edges(groups: Groups, m: int) -> Int[Array, " G+3"]:
    """The edges of G + 2 segments that cover all rows: those before the groups, each group's, and those after."""
    return jnp.concatenate([jnp.zeros(1, jnp.int32), groups.offsets, jnp.full(1, m, jnp.int32)])


def _tiles_touched(edges: Int[Array, " segments+1"], tm: int) -> Int[Array, " segments"]:
    first_tile = edges[:-1] // tm
    last_tile = (edges[1:] - 1) // tm
    return jnp.where(jnp.diff(edges) > 0, last_tile - first_tile + 1, 0)


class _Entries(NamedTuple):
    segment: Int[Array, " entries"]
    m_tile: Int[Array, " entries"]
    row_start: Int[Array, " entries"]
    row_end: Int[Array, " entries"]


def _entries(
    edges: Int[Array, " segments+1"], tile_counts: Int[Array, " segments"], tm: int, tiles_m: int, max_entries: int
) -> _Entries:
    """`tile_counts[s]` entries for each segment s, on consecutive tiles. The padding carries on the last segment."""
    segments = jnp.arange(len(tile_counts), dtype=jnp.int32)
    segment = jnp.repeat(segments, tile_counts, total_repeat_length=max_entries)
    segment_start = edges[segment]
    segment_end = edges[segment + 1]

    # A segment's first entry is on the tile of its first row, and each later entry is one tile further on.
    first_entry = jnp.cumsum(tile_counts, dtype=jnp.int32) - tile_counts
    entry = jnp.arange(max_entries, dtype=jnp.int32)
    m_tile = jnp.minimum(segment_start // tm + entry - first_entry[segment], tiles_m - 1)

    tile_top = m_tile * tm
    row_start = jnp.clip(segment_start - tile_top, 0, tm)
    row_end = jnp.clip(segment_end - tile_top, 0, tm)
    return _Entries(segment, m_tile, row_start, row_end)


def _core_bounds(
    out_block: Int[Array, " entries"], num_out_blocks: int, tile_counts: Int[Array, " segments"], cores: int
) -> Int[Array, " cores+1"]:
    """Shares the entries between one or two cores. `out_block` numbers the block of the output that each writes.

    Two cores must never write the same block, so the second begins with the first entry of the middle entry's block.
    """
    num_entries = tile_counts.sum(dtype=jnp.int32)
    if cores != 2:
        return jnp.stack([jnp.int32(0), num_entries])
    middle_block = jnp.clip(out_block[num_entries // 2], 1, num_out_blocks - 1)  # Each core gets at least one block.
    first_cores_entries = jnp.sum(out_block < middle_block, dtype=jnp.int32)
    return jnp.stack([jnp.int32(0), first_cores_entries, num_entries])


class GpuRowTile(NamedTuple):
    """The columns of the table that `gpu_row_tiles` makes.

    Attributes:
      first_row: the row of x at the top of the tile.
      row_start: the group's first row, counted from there. It is negative if the group began in an earlier tile.
      row_end: one past the group's last row, counted likewise. It may be beyond the tile.
      group: the group, or G for rows of no group, so that it can index a bias that has one more row.
    """

    first_row: jax.Array
    row_start: jax.Array
    row_end: jax.Array
    group: jax.Array


def gpu_row_tiles(groups: Groups, m: int, tm: int, alignment: int) -> tuple[Int[Array, "tiles 4"], Int[Array, ""]]:
    """A table of `GpuRowTile`s that write each of `m` rows once, and how many of them are in use.

    A GPU can copy a tile from any row that is a multiple of `alignment`. So each segment, as in `schedule_every_row`,
    gets tiles of its own that begin at its first row, rounded down. Tiles may overlap, and each stores only its own
    segment's rows. With an alignment of 2, group 2 of the example takes two tiles instead of three:

        first_row     0  2  2  6  8 12
        row_start     0  0  1 -3  1 -3
        row_end       2  1  7  3  8  4
        group         3  0  2  2  3  3
    """
    num_segments = groups.num_groups + 2
    edges = _segment_edges(groups, m)
    aligned_starts = align_down(edges[:-1], alignment)
    tile_counts = jnp.where(jnp.diff(edges) > 0, (edges[1:] - aligned_starts + tm - 1) // tm, 0)
    end_tile = jnp.cumsum(tile_counts, dtype=jnp.int32)
    first_tile = end_tile - tile_counts

    # A segment with any rows wastes fewer than `alignment` rows above it, and fewer than `tm` below.
    max_wasted_rows = min(num_segments, m) * ((alignment - 1) + (tm - 1))
    tile = jnp.arange((m + max_wasted_rows) // tm, dtype=jnp.int32)
    segment = jnp.searchsorted(end_tile, tile, side="right", method="scan_unrolled")
    segment = jnp.minimum(segment, num_segments - 1).astype(jnp.int32)

    first_row = aligned_starts[segment] + (tile - first_tile[segment]) * tm
    columns = GpuRowTile(
        first_row=first_row,
        row_start=edges[segment] - first_row,
        row_end=edges[segment + 1] - first_row,
        group=jnp.where(segment > 0, segment - 1, groups.num_groups),
    )
    return jnp.stack(columns, axis=1), end_tile[-1]
