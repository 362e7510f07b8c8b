"""Tile sizes of the divergence kernels."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax.typing import DTypeLike

from pallas_kernels import tiling
from pallas_kernels.chips import Chip
from pallas_kernels.tiling import LANES, MIB, SUBLANES

_MOST_ROWS = 512
_INTERMEDIATES = 6 * MIB  # VMEM kept free for the values of one chunk.


@dataclasses.dataclass(frozen=True)
class DivergenceConfig:
    """The block that one grid step copies. A size beyond the array's means all of it.

    The logits forms read their inputs once if `classes` covers a whole row, and once per pass if it does not.
    """

    rows: int
    classes: int
    backward_rows: int
    backward_classes: int

    def __post_init__(self) -> None:
        tiling.check_multiples(self, rows=SUBLANES, classes=LANES, backward_rows=SUBLANES, backward_classes=LANES)


def default(rows: int, classes: int, dtypes: Sequence[DTypeLike], chip: Chip, whole_rows: bool) -> DivergenceConfig:
    """Blocks of a few microseconds' traffic, of whole rows if the forward pass wants them and they fit."""
    fewest = tiling.sublanes(*dtypes)
    width = tiling.round_up(classes, LANES)
    class_bytes = sum(np.dtype(dtype).itemsize for dtype in dtypes)
    elements = min(4 * MIB, chip.vmem_budget // 8) // class_bytes
    slices = -(-fewest * width // elements)
    slice_width = tiling.round_up(-(-width // slices), LANES)
    height = min(max(tiling.floor_power_of_two(elements // slice_width), fewest), _MOST_ROWS)
    height = min(height, tiling.round_up(-(-rows // chip.info.num_cores), fewest))
    fits = 2 * fewest * width * class_bytes + _INTERMEDIATES <= chip.vmem_budget
    return DivergenceConfig(height, width if whole_rows and fits else slice_width, height, slice_width)
