"""All that is static in a call of a divergence."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from pallas_kernels.core import chips
from pallas_kernels.core.backend import Backend
from pallas_kernels.core.types import MeshAxis, ShapeAndDtype
from pallas_kernels.ops.divergence.config import DivergenceConfig
from pallas_kernels.ops.divergence.sweep import Out


class Block(NamedTuple):
    rows: int
    classes: int


class Kernels(NamedTuple):
    """What differs between implementations.

    Attributes:
      default_config: takes the inputs, the chip, and whether the forward pass wants whole rows.
      run: `run(program, inputs, row, block, plan)` runs a program on matrices.
      holds_whole_rows: whether `run` leaves the rows of these inputs in one part.
      has_tpu_layout: whether inputs must be loadable on a TPU, and are tiled as there.
      fast_math: whether the logits forms get a GPU's approximate exp and log. They are written for worse.
    """

    default_config: Callable[[Sequence[ShapeAndDtype], chips.Chip, bool], DivergenceConfig]
    run: Callable[..., Out]
    holds_whole_rows: Callable[[Sequence[jax.Array], Block], bool]
    has_tpu_layout: bool = False
    fast_math: bool = False


@dataclasses.dataclass(frozen=True)
class Plan:
    backend: Backend
    kernels: Kernels
    config: DivergenceConfig
    class_axis: MeshAxis
    of_logits: bool
    beta: float = 0.0  # For the logits forms. It is at most 1/2, and 0 means KL.
    log_target: bool = False  # For `kl_div`.
    per_class: bool = False  # For `kl_div`: whether each term is kept, instead of their sum.

    @property
    def fast_math(self) -> bool:
        return self.kernels.fast_math and self.of_logits

    @property
    def ulps(self) -> chips.Ulps:
        return chips.FAST_GPU_ULPS if self.fast_math else self.backend.ulps

    @property
    def forward_block(self) -> Block:
        return Block(self.config.rows, self.config.classes)

    @property
    def backward_block(self) -> Block:
        return Block(self.config.backward_rows, self.config.backward_classes)
