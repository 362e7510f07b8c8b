"""Tile sizes of the fused losses."""

import dataclasses
from collections.abc import Sequence

from pallas_kernels import tiling
from pallas_kernels.chips import Chip
from pallas_kernels.tiling import LANES, MIB


@dataclasses.dataclass(frozen=True)
class FusedLossConfig:
    """The blocks that are copied, and the slices of them that are computed. Sizes are cut down to fit the arrays.

    The forward pass reads the weights once for each block of `tokens`, and holds `compute_tokens` × `classes` logits.
    The backward pass reads the hidden states once for each block of `backward_classes`, and holds `backward_tokens` ×
    `compute_classes`.
    """

    tokens: int
    classes: int
    compute_tokens: int
    backward_tokens: int
    backward_classes: int
    compute_classes: int

    def __post_init__(self) -> None:
        rows = dict.fromkeys(("tokens", "compute_tokens", "backward_tokens"), 16)
        tiling.check_multiples(self, **rows, classes=LANES, backward_classes=LANES, compute_classes=LANES)

    def fitted(self, tokens: int, classes: int) -> "FusedLossConfig":
        height, width = (
            tiling.even_tile(tokens, self.compute_tokens, 16),
            tiling.even_tile(classes, self.compute_classes),
        )
        forward = tiling.even_tile(tokens, self.tokens, height), tiling.even_tile(classes, self.classes), height
        backward = (
            tiling.even_tile(tokens, self.backward_tokens, 16),
            tiling.even_tile(classes, self.backward_classes, width),
        )
        return FusedLossConfig(*forward, *backward, width)


def default(tokens: int, sizes: Sequence[int], itemsize: int, chip: Chip) -> FusedLossConfig:
    """For hidden `sizes` whose widest array has `itemsize`. The backward pass is sized for training all of them.

    Forward tiles are wide, because the work on each token's running sums is paid once per tile.
    """
    width = sum(tiling.round_up(size, LANES) for size in sizes)
    room, mxu = chip.vmem_budget - 6 * MIB, chip.info.mxu_column_size
    rows = min(tiling.floor_power_of_two(room * 2 // 5 // (2 * itemsize * width + 4096)), 2048)
    rows = min(rows, tiling.round_up(-(-tokens // chip.info.num_cores), 16))
    columns = min(room * 3 // 5 // ((2 * itemsize + (itemsize > 2) * 4) * width + 8192), 2048)
    tile = next((size for size in (512, 256) if size * width * (3 * itemsize + 12) < room * 3 // 5), 128)
    backward = min((room - tile * width * (3 * itemsize + 12)) // (width * (4 * itemsize + 4)), 4096)
    columns, backward = (size // mxu * mxu or LANES for size in (columns, backward))
    return FusedLossConfig(rows, columns, min(rows, 256), tile, backward, min(512, tiling.floor_power_of_two(backward)))
