"""All that is static in a call, and the types of its operands and gradients."""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

import jax
from jaxtyping import Array, Float

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import MeshAxis
from pallas_kernels.ops.grouped.config import GroupedConfig

T = TypeVar("T")


class Split(NamedTuple):
    """Inside `shard_map`, the mesh axes that split one product. Only 8-bit scales need them: they reach across devices.

    Attributes:
      rows: splits M, if a group's rows run on from one device to the next.
      contraction: splits K.
      columns: splits N.
    """

    rows: MeshAxis = None
    contraction: MeshAxis = None
    columns: MeshAxis = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the API resolves once, for the forward and the backward pass alike.

    Attributes:
      policy: how the products round.
      backend: the implementation, and the chip that it is built for.
      config: the tile sizes.
      split: the mesh axes that split the product.
      native_8bit_dots: whether 8-bit operands go to the matrix unit as they are. If not, they are widened first.
      keeps_casts: whether the compiler keeps every cast, so that a cast to 8 bits can be trusted to round.
    """

    policy: PrecisionPolicy
    backend: Backend
    config: GroupedConfig
    split: Split
    native_8bit_dots: bool
    keeps_casts: bool


class Operands(NamedTuple, Generic[T]):
    """One thing for each operand of `grouped_matmul`: its array, its block's ref, its `BlockSpec` or its gradient.

    Attributes:
      x: [m, k].
      weights: [G, k, n], or [G, n, k] if the product is transposed.
      bias: float32 [G, 1, n].
      scales: float32 [G, 1, n], for 8-bit weights. Under an 8-bit policy x is quantised too, row by row.
      x_absmax: float32 [m, 1], the largest magnitude in each row of x, from which that row's scale is made. It is
        needed only if a tile or a device does not hold whole rows.
      block_scales: float32 [G, k/128, n/128], for 8-bit weights that have these in place of `scales`.
    """

    x: T
    weights: T
    bias: T | None = None
    scales: T | None = None
    x_absmax: T | None = None
    block_scales: T | None = None

    @property
    def weight_scales(self) -> T | None:
        """Whichever kind the weights have, if they are quantised."""
        return self.block_scales if self.scales is None else self.scales


class ParameterGradients(NamedTuple):
    """The gradients that are sums over a group's rows.

    Attributes:
      dkernel: xᵀ · d_out for each group, or None if it is not wanted.
      dbias: the float32 sum of each group's rows of d_out, or None if it is not wanted.
    """

    dkernel: Float[Array, "G K N"] | None
    dbias: Float[Array, "G 1 N"] | None


def product_sizes(operands: Operands[jax.Array], transposed: bool) -> tuple[int, int, int]:
    """The m, k and n of a `grouped_matmul`."""
    m, k = operands.x.shape
    n = operands.weights.shape[1 if transposed else 2]
    return m, k, n
