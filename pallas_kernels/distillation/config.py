"""Tile sizes of the fused losses."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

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


def default(tokens: int, sizes: Sequence[int], itemsize: int, picks: int, trained: int, chip: Chip) -> FusedLossConfig:
    """The largest blocks that fit, for hidden `sizes`, arrays of `itemsize`, and `picks` chosen classes per token.

    Forward tiles are wide, because the work on each token's running sums is paid once per tile. The backward pass has
    room for the gradients of the first `trained` heads.
    """
    sizes, room = [tiling.round_up(size, LANES) for size in sizes], chip.vmem_budget - 2 * MIB
    width, per_token = sum(sizes), 16 * (LANES + tiling.round_up(picks, LANES))
    cast = 4 * max(sizes) * (itemsize > 2)  # Per row or column, for the pieces of an operand that is not bfloat16.

    def forward_bytes(rows: int, columns: int) -> int:
        height = min(rows, 256)
        blocks = (rows + columns) * 2 * itemsize * width + rows * per_token
        return blocks + height * (32 * columns + per_token) + (height + columns) * cast

    def backward_bytes(rows: int, columns: int) -> int:
        tile = min(columns, rows, 512)
        for_rows = 2 * itemsize * width + sum(sizes[:trained]) * (itemsize + 12) + 2 * per_token + 48 * tile + cast
        for_columns = 2 * itemsize * width + sum(sizes[:trained]) * 12
        return rows * for_rows + columns * for_columns + max(tile, LANES) * (12 * max(sizes[:trained]) + cast)

    def largest(needs: Callable[[int, int], int], heights: Sequence[int], widths: Sequence[int]) -> tuple[int, int]:
        fitting = (x for x in itertools.product(heights, widths) if needs(*x) <= room)
        return max(fitting, key=lambda x: (x[0] * x[1], x[0]), default=(heights[-1], LANES))

    share = tiling.round_up(-(-tokens // chip.info.num_cores), 16)
    heights = [min(rows, share) for rows in (2048, 1024, 512, 256, 128, 64)]
    rows, columns = largest(forward_bytes, heights, (2048, 1536, 1024, 512, 256, 128))
    tile, backward = largest(backward_bytes, (512, 256, 128, 64, 32), (4096, 3072, 2048, 1536, 1024, 512, 256, 128))
    return FusedLossConfig(rows, columns, min(rows, 256), tile, backward, max(min(backward, tile), LANES))
