"""Picks the tiles of the kernel in `chain.py`, and shares VMEM out among its buffers."""

from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES, MIB

# Mosaic unrolls a product, at about three operations for every thousand weights. With this many in the tiles of all the
# stages, and three heights of slice, a kernel stays under 40,000.
MOST_WEIGHTS = 2 * MIB
_LEAST_TK = 512
_LIVE_VALUES_BYTES = 15 * MIB  # A slice's rows and sums, and a tile that is cast or split.
_LEAST_SLOTS = 3
_MOST_SLOTS = 32
_MOST_DEPTH = 8


def contraction_tile(k: int, most: int) -> int | None:
    """The largest tile of at most `most` that divides `k`, or None if only small ones do."""
    tile = tiling.dividing_tile(k, most)
    return tile if tile and tile >= min(k, _LEAST_TK) else None


def column_tile(n: int, most: int, chip: Chip) -> int:
    """A tile of at most `most` that fills the matrix unit. One that divides `n` saves fetching some columns twice."""
    width = min(chip.info.mxu_column_size, max(most // LANES, 1) * LANES)
    if n <= most:
        return n
    tile = tiling.dividing_tile(n, most, width)
    return tile if tile and 2 * tile >= most else tiling.even_tile(n, most, width)


def slice_heights(unit: int, policy: PrecisionPolicy) -> tuple[int, ...]:
    """Each height has its own code. Several passes make a slice long anyway, and its code large."""
    return (4 * unit, 2 * unit, unit) if policy.dot == "bf16" else (unit,)


class StageFootprint(NamedTuple):
    tile_bytes: int  # Of one tile of all its matrices.
    tiles: int  # For each group.
    sum_bytes: int  # Of one row's partial sums.


class Buffers(NamedTuple):
    """The sizes of the kernel's rings.

    Attributes:
      rows: the most in a span.
      depth: how many spans' rows are in VMEM.
      slots: for each stage, how many of its tiles are.
    """

    rows: int
    depth: int
    slots: tuple[int, ...]


def share_out(
    chip: Chip,
    stages: Sequence[StageFootprint],
    copied_row_bytes: int,
    kept_row_bytes: int,
    most_rows: int,
    unit: int,
    resident_bytes: int = 0,
) -> Buffers | None:
    """Tall spans come first, since a group's weights may be fetched for each. Then the rings grow in step.

    None if spans would be so short that the weights' copies would set the time, however long the groups.
    """
    budget = chip.vmem_budget - _LIVE_VALUES_BYTES - resident_bytes
    single_row_bytes = kept_row_bytes + sum(x.sum_bytes for x in stages)
    slot_bytes = sum(x.tile_bytes for x in stages)

    def row_bytes(depth: int) -> int:
        return depth * copied_row_bytes + single_row_bytes

    room_for_rows = (budget - _LEAST_SLOTS * slot_bytes) // row_bytes(2)
    if room_for_rows < max(chip.ridge_rows, unit):
        return None
    rows = min(tiling.round_up(most_rows, unit), room_for_rows // unit * unit)

    def slots_for(depth: int) -> tuple[int, ...]:
        """Weights that ran further ahead than the rows would only hold those up."""
        room = budget - rows * row_bytes(depth)
        groups = min(room / sum(x.tile_bytes * x.tiles for x in stages), depth)
        slots = [min(max(int(groups * x.tiles), _LEAST_SLOTS), _MOST_SLOTS) for x in stages]
        is_too_many = sum(x.tile_bytes * n for x, n in zip(stages, slots, strict=True)) > room
        return (room // slot_bytes,) * len(stages) if is_too_many else tuple(slots)

    def keeps_pace(depth: int) -> bool:
        room = budget - rows * row_bytes(depth)
        return room >= max((depth - 1) * sum(x.tile_bytes * x.tiles for x in stages), _LEAST_SLOTS * slot_bytes)

    depth = max(filter(keeps_pace, range(3, _MOST_DEPTH + 1)), default=2)
    return Buffers(rows, depth, slots_for(depth))
