"""Tile sizes of the fused losses. `tpu_config.py` chooses a TPU's."""

import dataclasses
from typing import NamedTuple

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES

ROW_MULTIPLE = 16  # The rows of a bfloat16 register.


@dataclasses.dataclass(frozen=True)
class FusedLossConfig:
    """The blocks that are copied, and the tiles of them that are computed. Sizes are cut down to fit the arrays.

    "xla" works on tiles of `backward_tokens` × `backward_classes` in both passes, and ignores the rest.

    Attributes:
      tokens: the tokens of a block in a kernel that projects, which reads the weights once for each. A multiple of 16.
      classes: the classes of a tile there. A multiple of 128.
      compute_tokens: the tokens of a tile in every kernel. Masked tokens are skipped this many at a time.
      backward_tokens: the tokens of a block in a kernel that also sums the hidden states' gradient.
      backward_classes: about the classes of a slab, whose logits' gradient is kept in HBM for all tokens.
      compute_classes: the classes of a tile in a kernel that also sums the hidden states' gradient.
    """

    tokens: int
    classes: int
    compute_tokens: int
    backward_tokens: int
    backward_classes: int
    compute_classes: int

    def __post_init__(self) -> None:
        rows = dict.fromkeys(("tokens", "compute_tokens", "backward_tokens"), ROW_MULTIPLE)
        tiling.check_multiples(self, **rows, classes=LANES, backward_classes=LANES, compute_classes=LANES)


class HeadShape(NamedTuple):
    size: int
    hidden_itemsize: int  # As the kernels load them.
    kernel_itemsize: int


class Problem(NamedTuple):
    """What tiles are chosen for.

    Attributes:
      classes: the real ones on this device.
      lists: the length of each of a token's lists of classes.
      trained: how many of the heads, from the student on, may be asked for gradients.
      soft_caps: how many heads have one.
      saves_logits: whether some logits may be kept in HBM.
      is_invariant: whether a token's bits must not depend on the others. Its tile is then the same in any batch.
    """

    tokens: int
    classes: int
    heads: tuple[HeadShape, ...]
    lists: tuple[int, ...]
    policy: PrecisionPolicy
    chip: Chip
    trained: int = 1
    is_jsd: bool = False
    soft_caps: int = 0
    saves_logits: bool = False
    is_invariant: bool = False

    @property
    def is_plain_product(self) -> bool:
        """Whether a product takes its operands as they are loaded."""
        itemsize = {"bf16": 2, "fp32": 4}.get(self.policy.dot)
        return all(x.hidden_itemsize == x.kernel_itemsize == itemsize for x in self.heads)

    @property
    def vector_ops(self) -> int:
        """Roughly the operations on each logit, in the costlier pass."""
        of_lists = sum(10 if k == 1 else 20 for k in self.lists)
        of_divergence = 0 if len(self.heads) == 1 else 66 if self.is_jsd else 36
        has_rough_tanh = self.chip.ulps.tanh > self.chip.ulps.exp  # It is then replaced.
        return of_lists + of_divergence + self.soft_caps * (40 if has_rough_tanh else 10)


def one_tile(tokens: int, classes: int) -> FusedLossConfig:
    """The same tile in both passes, with no larger block around it."""
    return FusedLossConfig(tokens, classes, tokens, tokens, classes, classes)


def for_xla(problem: Problem, given: FusedLossConfig | None) -> FusedLossConfig:
    """By default a tile of logits fits a CPU's cache. Where a lone token must pay for a whole tile, that is lower."""
    default_height = 128 if problem.is_invariant else 512
    height, width = (default_height, 2048) if given is None else (given.backward_tokens, given.backward_classes)
    if not problem.is_invariant:
        height = tiling.even_tile(problem.tokens, height, ROW_MULTIPLE)
    return one_tile(height, tiling.even_tile(problem.classes, width))
