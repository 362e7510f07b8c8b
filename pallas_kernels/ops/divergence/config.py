"""Tile sizes of the divergence kernels."""

import dataclasses
import math
from collections.abc import Sequence

from jax.experimental import pallas as pl

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES, MIB, SUBLANES

_MOST_ROWS = 512
_STRETCHES = 4  # Of straight-line code in a step, outside its loops.
_INTERMEDIATES = 12 * MIB  # VMEM kept free for the values of one chunk.


@dataclasses.dataclass(frozen=True)
class DivergenceConfig:
    """The block that one grid step copies. A size beyond the array's means all of it.

    On a GPU a block is always one row, of at most 4,096 classes. "xla" ignores these sizes.

    Attributes:
      rows: the rows of a block in the forward pass, a multiple of 8.
      classes: its classes, a multiple of 128. `jsd` reads its inputs once if this covers a whole row, and
        twice if it does not.
      backward_rows: the rows of a block in the backward pass.
      backward_classes: its classes.
    """

    rows: int
    classes: int
    backward_rows: int
    backward_classes: int

    def __post_init__(self) -> None:
        tiling.check_multiples(self, rows=SUBLANES, classes=LANES, backward_rows=SUBLANES, backward_classes=LANES)


def _block(inputs: Sequence[ShapeAndDtype], chip: Chip, most_bytes: int, whole_rows: bool = False) -> tuple[int, int]:
    """The rows and classes of a block of up to `most_bytes`; or of whole rows, if those are wanted and fit.

    The first block's copy and the last one's arithmetic overlap nothing, while each step has a fixed cost. Blocks
    near the geometric mean of the traffic and of that cost's worth of bytes balance the two.
    """
    *leading, classes = inputs[0].shape
    rows = max(math.prod(leading), 1)
    width = tiling.round_up(classes, LANES)
    fewest_rows = tiling.sublanes(*(x.dtype for x in inputs))
    pair_bytes = sum(map(tiling.loaded_itemsize, inputs))

    step_seconds = (chip.rates.step_cycles + _STRETCHES * chip.rates.stretch_cycles) / chip.rates.hertz
    step_bytes = chip.sustained_bytes_per_second * step_seconds
    balanced_bytes = math.isqrt(int(rows * width * pair_bytes * step_bytes) // chip.info.num_cores)
    block_elements = min(max(balanced_bytes, MIB), most_bytes) // pair_bytes

    slices = pl.cdiv(fewest_rows * width, block_elements)
    slice_width = tiling.round_up(pl.cdiv(width, slices), LANES)
    height = min(max(tiling.floor_power_of_two(block_elements // slice_width), fewest_rows), _MOST_ROWS)
    height = min(height, tiling.round_up(pl.cdiv(rows, chip.info.num_cores), fewest_rows))

    two_buffers_of_whole_rows = 2 * fewest_rows * width * pair_bytes
    takes_whole_rows = whole_rows and two_buffers_of_whole_rows + _INTERMEDIATES <= chip.vmem_budget
    return height, width if takes_whole_rows else slice_width


def for_tpu(inputs: Sequence[ShapeAndDtype], chip: Chip, whole_rows: bool) -> DivergenceConfig:
    """Each pass has two buffers for the inputs. The backward one has two for their gradients, maybe twice as wide."""
    room = chip.vmem_budget - _INTERMEDIATES
    return DivergenceConfig(*_block(inputs, chip, room // 2, whole_rows), *_block(inputs, chip, room // 6))


def for_interpreter(inputs: Sequence[ShapeAndDtype], chip: Chip, whole_rows: bool) -> DivergenceConfig:
    """It slows down once a block is out of the CPU's cache."""
    return DivergenceConfig(*_block(inputs, chip, 2 * MIB, whole_rows), *_block(inputs, chip, 2 * MIB))


def for_gpu(*_: object) -> DivergenceConfig:
    return DivergenceConfig(SUBLANES, 4096, SUBLANES, 2048)
