"""Everything that differs between the implementations of the grouped products."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.core.backend import Backend, Implementation, Lazy
from pallas_kernels.core.chips import Chip
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.ops.grouped import config, tpu_streamed, tpu_streamed_backward, xla
from pallas_kernels.ops.grouped.config import GroupedConfig
from pallas_kernels.ops.grouped.groups import Groups
from pallas_kernels.ops.grouped.plan import Operands, ParameterGradients, Plan
from pallas_kernels.pallas import tiling


class GroupedMatmul(Protocol):
    """The function that computes the output, and dx."""

    def __call__(
        self, operands: Operands[jax.Array], groups: Groups, plan: Plan, dtype: DTypeLike, transposed: bool
    ) -> Float[Array, "m n"]:
        """Multiplies each group's rows of x by its weights, and applies its scales and bias.

        Args:
          operands: the arrays.
          groups: the rows of each group.
          plan: what is static in the call.
          dtype: that of the result.
          transposed: whether this is dx, for which the weights are [G, n, k] and the config's `dx_` sizes apply.

        Returns:
          The product, in which rows of no group hold `groups.fill_value()`.
        """


class ParameterGradientsFunction(Protocol):
    """The function that computes dkernel and dbias."""

    def __call__(
        self,
        x: Float[Array, "m k"] | None,
        d_out: Float[Array, "m n"],
        groups: Groups,
        plan: Plan,
        dkernel_dtype: DTypeLike | None,
        wants_dbias: bool,
    ) -> ParameterGradients:
        """Sums xᵀ · d_out, and d_out itself, over each group's rows in float32.

        Args:
          x: the layer's input, or None if dkernel is not wanted.
          d_out: the cotangent of the layer's output.
          groups: the rows of each group.
          plan: what is static in the call.
          dkernel_dtype: what dkernel is rounded to, if it is wanted.
          wants_dbias: whether dbias is wanted.

        Returns:
          The wanted gradients. Those of an empty group hold `groups.fill_value()`.
        """


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernels:
    """One implementation.

    Attributes:
      grouped_matmul: computes the output, and dx.
      parameter_gradients: computes dkernel and dbias.
      default_config: picks tile sizes from the number of rows, x, the [G, K, N] weights, the policy and the chip.
      max_groups: the most groups that it takes, or None if there is no limit.
      loadable: gives an operand a dtype that it can read.
      stores_float16: whether it writes a float16 output itself. If not, it writes float32, which the API rounds.
      uses_8bit_dots: whether it multiplies 8-bit operands as they are, on a chip that can.
      keeps_casts: whether its compiler keeps every cast. XLA may fold a cast to 8 bits and back.
    """

    grouped_matmul: GroupedMatmul
    parameter_gradients: ParameterGradientsFunction
    default_config: Callable[[int, ShapeAndDtype, ShapeAndDtype, PrecisionPolicy, Chip], GroupedConfig]
    max_groups: int | None
    loadable: Callable[[jax.Array], jax.Array]
    stores_float16: bool
    uses_8bit_dots: bool
    keeps_casts: bool


def _unchanged(x: jax.Array) -> jax.Array:
    return x


_TPU = Kernels(
    grouped_matmul=tpu_streamed.grouped_matmul,
    parameter_gradients=tpu_streamed_backward.parameter_gradients,
    default_config=config.tpu_default,
    max_groups=2**15,  # The schedule must fit in SMEM.
    loadable=tiling.loadable,
    stores_float16=False,
    uses_8bit_dots=True,
    keeps_casts=True,
)

IMPLEMENTATIONS: dict[Implementation, Kernels] = {
    "tpu": _TPU,
    "interpret": dataclasses.replace(_TPU, keeps_casts=False),  # The same kernels, but XLA compiles them.
    "xla": Kernels(
        grouped_matmul=xla.grouped_matmul,
        parameter_gradients=xla.parameter_gradients,
        default_config=config.tpu_default,  # It reads none of the sizes.
        max_groups=None,
        loadable=_unchanged,
        stores_float16=False,
        uses_8bit_dots=False,
        keeps_casts=False,
    ),
    "gpu": Kernels(
        grouped_matmul=Lazy("pallas_kernels.ops.grouped.gpu_products", "grouped_matmul"),
        parameter_gradients=Lazy("pallas_kernels.ops.grouped.gpu_products", "parameter_gradients"),
        default_config=config.gpu_default,
        max_groups=None,
        loadable=_unchanged,
        stores_float16=True,
        uses_8bit_dots=False,
        keeps_casts=False,
    ),
}


def kernels_for(backend: Backend) -> Kernels:
    """The entry of `IMPLEMENTATIONS` that runs a call."""
    return IMPLEMENTATIONS[backend.implementation]


def default_config(
    rows: int, x: ShapeAndDtype, kernel: ShapeAndDtype, policy: PrecisionPolicy, backend: Backend
) -> GroupedConfig:
    """The tile sizes that `config=None` stands for, when `rows` rows of `x` meet a [G, K, N] `kernel`."""
    return kernels_for(backend).default_config(rows, x, kernel, policy, backend.chip)
