"""Records how small arrays follow from a function's arguments: group offsets from group sizes, say.

The estimator builds these graphs as it walks. `lazy_evaluation` then runs the few that steer a grid, a loop or a
branch. A graph begins at values that are `Given`, at an `Index` of the device or the iteration, and at integers that
are `Unknown`, for which `stand_ins` can try values. What is not worth following, such as a model's floats, is None.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.analysis import primitives, walker
from pallas_kernels.analysis.walker import Aval, Eqn

_NEVER_RUN = primitives.DOTS | primitives.COLLECTIVES | primitives.names("axis_index pallas_call shard_map")
_MOST_FLOATS = 2**16  # A larger float array is taken for the model's data, not for a step towards a table.
# Of an unknown array, and of one that is computed from it. Each is made again for every stand-in.
_MOST_UNKNOWN_ELEMENTS = 2**22
_MOST_DERIVED_ELEMENTS = 2**26


class LazyValue:
    """An array that has not been computed.

    Attributes:
      operands: the values that it is computed from.
      indices: the indices that it depends on.
      unknowns: the unknown arrays that it depends on, each once.
    """

    def __init__(self, *operands: "LazyValue") -> None:
        self.operands = operands
        self.indices: frozenset[Index] = frozenset().union(*(x.indices for x in operands))
        self.unknowns: tuple[Unknown, ...] = unknowns_of(operands)


class Given(LazyValue):
    """A concrete argument or constant."""

    def __init__(self, array: ArrayLike) -> None:
        super().__init__()
        self.array = array


class Index(LazyValue):
    """A device's position along a mesh axis, or the number of a loop's iteration: an int32 below `size`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.indices = frozenset([self])


class Unknown(LazyValue):
    """Integers or booleans that depend on data. If `largest` is not None, they lie between 0 and that."""

    def __init__(self, aval: Aval, largest: int | None) -> None:
        super().__init__()
        self.shape: tuple[int, ...] = aval.shape
        self.dtype: np.dtype = aval.dtype
        self.largest = 1 if aval.dtype == bool else largest
        self.unknowns = (self,)


class Derived(LazyValue):
    """`function(*operands)`, for a function of JAX arrays. Graphs whose functions are equal share a compilation."""

    def __init__(self, function: Callable[..., jax.Array], *operands: LazyValue) -> None:
        super().__init__(*operands)
        self.function = function


@dataclasses.dataclass(frozen=True)
class _Equation:
    """An equation that is compared by what it computes."""

    primitive: Hashable
    params: tuple[tuple[str, Hashable], ...]
    eqn: Eqn = dataclasses.field(compare=False)


class Result(LazyValue):
    """Result number `position` of an equation."""

    def __init__(self, eqn: Eqn, position: int, *operands: LazyValue) -> None:
        super().__init__(*operands)
        self.equation = _Equation(eqn.primitive, tuple(eqn.params.items()), eqn)
        self.position = position


class Across(LazyValue):
    """`value` at every `index`, stacked on a new first axis."""

    def __init__(self, value: LazyValue, index: Index) -> None:
        super().__init__(value, index)
        self.indices -= {index}


class TripCount(LazyValue):
    """The first `iteration` at which `condition` is false, or else that index's size."""

    def __init__(self, condition: LazyValue, iteration: Index) -> None:
        super().__init__(condition, iteration)
        self.indices -= {iteration}


def unknowns_of(values: Iterable[LazyValue]) -> tuple[Unknown, ...]:
    """The unknown arrays behind any of `values`, in an order that is the same on every run."""
    return tuple(dict.fromkeys(unknown for value in values for unknown in value.unknowns))


def given(value: ArrayLike | jax.ShapeDtypeStruct, aval: Aval) -> LazyValue | None:
    """An argument or a constant of type `aval`, which may have no value that this process can read."""
    if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return unknown(aval)
    return Given(value)


def unknown(aval: Aval, largest: int | None = None) -> Unknown | None:
    """A value that depends on data. It is None unless it could be a table, or lead to one."""
    if not isinstance(aval, jax.core.ShapedArray) or not 0 < aval.size <= _MOST_UNKNOWN_ELEMENTS:
        return None
    is_discrete = aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.integer)
    return Unknown(aval, largest) if is_discrete else None


def unknown_like(value: LazyValue | None, aval: Aval) -> Unknown | None:
    """Some of `value`'s elements, from anywhere in it."""
    return unknown(aval, value.largest if isinstance(value, Unknown) else None)


def results(eqn: Eqn, args: Sequence[LazyValue | None]) -> list[LazyValue | None]:
    """The equation's results. They are unknown if an operand is not followed, or if running it would be costly."""
    operands = [x for x in args if x is not None]
    if len(operands) < len(args) or not _can_run(eqn, on_stand_ins=any(x.unknowns for x in operands)):
        return [unknown(var.aval, _largest_result(eqn)) for var in eqn.outvars]
    if _looks_for_a_sentinel(eqn, operands):
        return [unknown(eqn.outvars[0].aval)]
    if eqn.primitive.name == "convert_element_type" and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype:
        return list(operands)
    return [Result(eqn, position, *operands) for position in range(len(eqn.outvars))]


def dependencies_first(wanted: Sequence[LazyValue]) -> list[LazyValue]:
    """A topological order. It does not recurse, since a chain of equations can be longer than Python's stack."""
    ordered: dict[LazyValue, None] = {}  # A set that keeps its order.
    stack = list(wanted)
    while stack:
        if missing := [x for x in stack[-1].operands if x not in ordered]:
            stack += missing
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def _looks_for_a_sentinel(eqn: Eqn, operands: Sequence[LazyValue]) -> bool:
    """Whether it is like `labels != -100` on unknown labels. No stand-in is negative, so the mask gets its own."""
    if eqn.primitive.name not in ("eq", "ne") or not unknowns_of(operands):
        return False
    return any(isinstance(x, Given) and np.ndim(x.array) == 0 and np.asarray(x.array) < 0 for x in operands)


def _largest_result(eqn: Eqn) -> int | None:
    """For an equation whose integer results are positions along an axis of its operand."""
    name = eqn.primitive.name
    if name in ("argmax", "argmin"):
        (axis,) = eqn.params["axes"]
    elif name == "top_k":
        axis = eqn.params.get("axis", -1)
    else:
        return None
    is_float = jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating)  # Otherwise `top_k`'s values are integers too.
    return eqn.invars[0].aval.shape[axis] - 1 if is_float else None


def _can_run(eqn: Eqn, on_stand_ins: bool) -> bool:
    """Tables are made of integers. Kernels, products, effects and arithmetic on large float arrays are never run."""
    for inner in (eqn, *walker.equations_inside(eqn)):
        name = inner.primitive.name
        if inner.effects or name in _NEVER_RUN or primitives.is_foreign(name):
            return False
        if on_stand_ins and name == "while":  # It might never end.
            return False
        if not all(_is_small(var.aval, on_stand_ins) for var in (*inner.invars, *inner.outvars)):
            return False
    return True


def _is_small(aval: Aval, on_stand_ins: bool) -> bool:
    size = math.prod(getattr(aval, "shape", ()))
    if jnp.issubdtype(getattr(aval, "dtype", bool), jnp.inexact):
        return size <= _MOST_FLOATS
    return size <= _MOST_DERIVED_ELEMENTS or not on_stand_ins
