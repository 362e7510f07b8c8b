"""All that is static in a call of a fused loss, and the types of its operands and results."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.chips import Chip
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import MeshAxis
from pallas_kernels.numerics import mxu
from pallas_kernels.numerics.pair import Logits, Method
from pallas_kernels.numerics.softmax import Softmax
from pallas_kernels.ops.fused_loss.config import FusedLossConfig, HeadShape, Problem
from pallas_kernels.ops.fused_loss.lists import ListOps
from pallas_kernels.pallas import tiling

if TYPE_CHECKING:
    from pallas_kernels.ops.fused_loss.walk import Walked

T = TypeVar("T")


class Head(NamedTuple):
    """One model's output layer: as arrays, refs, block specs or gradients. `bias` is float32 [1, classes]."""

    hidden: Any = None
    kernel: Any = None
    bias: Any = None


def with_hidden(heads: Sequence[Head], hiddens: Iterable[jax.Array]) -> list[Head]:
    return [head._replace(hidden=x) for head, x in zip(heads, hiddens, strict=True)]


class HeadOptions(NamedTuple):
    """What is static in a head. A `tied` kernel is [classes, size], and any other [size, classes]."""

    tied: bool
    soft_cap: float | None

    @property
    def class_dimension(self) -> int:
        return 0 if self.tied else 1

    @property
    def dot_dimensions(self) -> lax.DotDimensionNumbers:
        """Of the product of hidden states and kernel."""
        return mxu.NT if self.tied else mxu.NN

    def kernel_order(self, classes: T, size: T) -> tuple[T, T]:
        """Something for each of the kernel's two axes, in their order."""
        return (classes, size) if self.tied else (size, classes)


def problem_of(
    heads: Sequence[Head], classes: int, lists: tuple[int, ...], policy: PrecisionPolicy, chip: Chip
) -> Problem:
    """For these arrays, or their shapes and dtypes."""

    def shape(head: Head) -> HeadShape:
        hidden_itemsize = 2 if policy.dot == "bf16" else tiling.loaded_itemsize(head.hidden)  # It is cast beforehand.
        return HeadShape(head.hidden.shape[-1], hidden_itemsize, tiling.loaded_itemsize(head.kernel))

    tokens = max(math.prod(heads[0].hidden.shape[:-1]), 1)
    return Problem(tokens, classes, tuple(map(shape, heads)), lists, policy, chip)


class Selection(NamedTuple):
    """Asks for some of the student's logits, and for its softmax over the other classes."""

    indices: Int[Array, "tokens k"] | None  # Distinct, or −1 for none. None asks for the plan's `top_k` largest.
    inverse_temperature: Float[Array, ""] | None


class Selected(NamedTuple):
    """The answer to a `Selection`. Its maxima count as constants."""

    logits: Float[Array, "tokens k"]
    others: Softmax  # For a top k, this is over all the classes.
    total: Float[Array, "tokens 1"] | None = None  # The sum of all unmasked logits, if the plan asks.
    indices: Int[Array, "tokens k"] | None = None  # Of a top k, largest first. A masked class has −1.


class Operands(NamedTuple):
    """The student is the first head. With a second, the divergence between the two is taken."""

    heads: tuple[Head, ...]
    where: Bool[Array, " tokens"] | None
    selections: tuple[Selection, ...]
    inverse_temperature: Float[Array, ""] | None  # The divergence's.


class Summary(NamedTuple):
    """All that any fused loss needs to know of the logits. A masked token has harmless values."""

    selections: tuple[Selected, ...]
    divergence: Float[Array, "tokens 1"] | None


class Kernels(NamedTuple):
    """What differs between implementations.

    Attributes:
      config: gives the tiles for a problem, from the user's if there are any.
      load_weights: converts a kernel to a dtype that can be read.
      walk: does a job on every tile of logits; see `walk.py`.
      lists: how a tile's logits are picked, placed and ranked.
      spare_bytes: HBM in which JSD may keep some tokens' logits between its two passes, without being asked.
    """

    config: Callable[[Problem, FusedLossConfig | None], FusedLossConfig]
    load_weights: Callable[[jax.Array], jax.Array]
    walk: Callable[..., "Walked"]
    lists: ListOps
    spare_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Plan:
    policy: PrecisionPolicy
    backend: Backend
    kernels: Kernels
    problem: Problem
    given_config: FusedLossConfig | None
    heads: tuple[HeadOptions, ...]
    class_axis: MeshAxis
    scratch_bytes: int
    beta: float = 0.0  # At most 1/2.
    student_is_p: bool = False  # Of the two distributions in `numerics/pair.py`. Otherwise it is q.
    with_moment: bool = False
    with_total: bool = False
    top_k: int = 0
    # These depend on which gradients are wanted, so they are set only once a call is differentiated.
    saves_logits: bool = False
    averages_weights: bool = False  # Whether the forward pass also sums the kernel's columns under the softmax.

    @functools.cached_property
    def config(self) -> FusedLossConfig:
        return self.kernels.config(self.problem, self.given_config)

    @property
    def classes(self) -> int:
        """The real ones on this device."""
        return self.problem.classes

    @property
    def method(self) -> Method:
        return Method(self.beta, Logits.PROJECTED, self.backend.ulps)

    def q_and_p(self, student: T, teacher: T) -> tuple[T, T]:
        """The heads in the order of `numerics/pair.py`. It also puts q and p back into the order of the heads."""
        return (teacher, student) if self.student_is_p else (student, teacher)
