"""Follows lazy values into loops and onto devices, where they become functions of an `Index`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from pallas_kernels.analysis import primitives, walker
from pallas_kernels.analysis.cost import collectives, lazy_values
from pallas_kernels.analysis.cost.lazy_values import Across, Derived, Given, Index, LazyValue, Result, Unknown
from pallas_kernels.analysis.walker import Aval, Eqn, Jaxpr
from pallas_kernels.core.meshes import Axis, axis_names

Contents = LazyValue | None
MeshIndices = Mapping[str, Index]  # For each manual axis, the device's position along it.

_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "psum": jnp.sum,
    "psum_invariant": jnp.sum,
    "pmax": jnp.max,
    "pmin": jnp.min,
}
_GATHERS = primitives.names("all_gather all_gather_invariant all_gather_reduced")


def _is_known(value: Contents) -> bool:
    return value is not None and not value.unknowns


def results(eqn: Eqn, args: Sequence[Contents], mesh: MeshIndices) -> list[Contents]:
    """As `lazy_values.results`, and also for the equations that involve other devices."""
    name = eqn.primitive.name
    if name in primitives.ANNOTATIONS or name == "reshard":
        return list(args)
    if name == "axis_index":
        return [_position([mesh[axis] for axis in collectives.axis_names(eqn)])]
    if name in primitives.COLLECTIVES:
        axes = [mesh[axis] for axis in collectives.axis_names(eqn)]
        return [_exchanged(eqn, x, axes, var.aval) for x, var in zip(args, eqn.outvars, strict=False)]
    return lazy_values.results(eqn, args)


class _Parts(Unknown):
    """An array of which each device or iteration has made a `part`.

    As a whole it is unknown. But a backward pass deals the same parts out again, and must know how each was made.
    """

    def __init__(self, aval: Aval, part: LazyValue) -> None:
        super().__init__(aval, part.largest if isinstance(part, Unknown) else None)
        self.part = part


class _Sharded(_Parts):
    def __init__(self, aval: Aval, part: LazyValue, axes_of_dimensions: list[list[Index]]) -> None:
        super().__init__(aval, part)
        self.axes_of_dimensions = axes_of_dimensions


class _Stacked(_Parts):
    def __init__(self, aval: Aval, part: LazyValue, iteration: Index, is_reversed: bool) -> None:
        super().__init__(aval, part)
        self.iteration = iteration
        self.is_reversed = is_reversed


# Devices.


def shard(whole: Contents, spec: Sequence[Axis], aval: Aval, mesh: MeshIndices) -> Contents:
    """A device's part, of type `aval`, of an operand of `shard_map`."""
    axes_of_dimensions = _axes_of_dimensions(spec, mesh)
    if isinstance(whole, _Sharded) and whole.axes_of_dimensions == axes_of_dimensions:
        return whole.part
    if not any(axes_of_dimensions):
        return whole
    if whole is None or whole.unknowns:  # Then any device's part may be the costliest.
        return lazy_values.unknown_like(whole, aval)
    return Derived(_Block(aval.shape), whole, *map(_position, axes_of_dimensions))


def whole(part: Contents, spec: Sequence[Axis], aval: Aval, mesh: MeshIndices) -> Contents:
    """A result of `shard_map`, of type `aval`, of which each device has made a `part`."""
    axes_of_dimensions = _axes_of_dimensions(spec, mesh)
    if part is None or part.unknowns:
        as_a_whole = lazy_values.unknown(aval)
        return _Sharded(aval, part, axes_of_dimensions) if part and as_a_whole else as_a_whole
    for dimension, axes in enumerate(axes_of_dimensions):
        if axes:
            part = Derived(_Gather(dimension, is_tiled=True), _from_every_device(part, axes))
    for axis in mesh.values():
        if axis in part.indices:  # All devices along it have the same.
            part = Derived(_from_the_start, Across(part, axis), Given(np.int32(0)))
    return part


def _axes_of_dimensions(spec: Sequence[Axis], mesh: MeshIndices) -> list[list[Index]]:
    """Dimensions at the end that are whole are left out, since a spec may or may not list them."""
    axes = [[mesh[axis] for axis in axis_names(entry) if axis in mesh] for entry in spec]
    while axes and not axes[-1]:
        axes.pop()
    return axes


@dataclasses.dataclass(frozen=True)
class _Block:
    shape: tuple[int, ...]

    def __call__(self, whole: Array, *block_index: Array) -> Array:
        starts = [index * size for index, size in zip(block_index, self.shape, strict=False)]
        return lax.dynamic_slice(whole, starts + [jnp.int32(0)] * (len(self.shape) - len(starts)), self.shape)


def _position(axes: Sequence[Index]) -> LazyValue:
    """The device's number among those along `axes`, of which the last runs fastest."""
    position: LazyValue = Given(np.int32(0))
    for axis in axes:
        position = Derived(_multiply_add, position, Given(np.int32(axis.size)), axis)
    return position


def _multiply_add(a: Array, b: Array, addend: Array) -> Array:
    return (a * b + addend).astype(addend.dtype)


def _from_every_device(value: LazyValue, axes: Sequence[Index]) -> LazyValue:
    """The values of the devices along `axes`, stacked by `_position`."""
    *outer, innermost = axes
    stack: LazyValue = Across(value, innermost)
    for axis in reversed(outer):
        stack = Derived(_Gather(0, is_tiled=True), Across(stack, axis))
    return stack


def _exchanged(eqn: Eqn, value: Contents, axes: Sequence[Index], aval: Aval) -> Contents:
    """A collective's result."""
    name = eqn.primitive.name
    if value is not None and _is_known(value) and axes and not eqn.params.get("axis_index_groups"):
        if name == "ppermute":
            return _Permuted(value, axes, eqn.params["perm"])
        if name in _REDUCTIONS:
            return Derived(_Reduction(name), _from_every_device(value, axes))
        if name in _GATHERS:
            gather = _Gather(eqn.params["all_gather_dimension"], eqn.params["tiled"])
            return Derived(gather, _from_every_device(value, axes))
    only_moves = name in _GATHERS or name in ("all_to_all", "ppermute")
    return lazy_values.unknown_like(value if only_moves else None, aval)


@dataclasses.dataclass(frozen=True)
class _Reduction:
    name: str

    def __call__(self, stack: Array) -> Array:
        return _REDUCTIONS[self.name](stack, axis=0).astype(stack.dtype)


@dataclasses.dataclass(frozen=True)
class _Gather:
    dimension: int
    is_tiled: bool

    def __call__(self, stack: Array) -> Array:
        gathered = jnp.moveaxis(stack, 0, self.dimension)
        return lax.collapse(gathered, self.dimension, self.dimension + 2) if self.is_tiled else gathered


class _Permuted(Derived):
    """What a device holds after `times` rounds of a `ppermute` of `value`."""

    def __init__(
        self, value: LazyValue, axes: Sequence[Index], pairs: Sequence[tuple[int, int]], times: Index | None = None
    ) -> None:
        nobody = math.prod(axis.size for axis in axes)  # The sender, for a device that gets zeros.
        senders = np.full(nobody + 1, nobody, np.int32)
        for source, target in pairs:
            senders[target] = source
        rounds = Given(np.int32(1)) if times is None else times
        super().__init__(_received, _from_every_device(value, axes), Given(senders), _position(axes), rounds)
        self.value = value
        self.axes = axes
        self.pairs = pairs


def _received(stack: Array, senders: Array, position: Array, rounds: Array) -> Array:
    origin = lax.fori_loop(jnp.int32(0), rounds, lambda _, device: senders[device], position)
    return stack.at[origin].get(mode="fill", fill_value=0)


# Loops.


def stacked(part: Contents, iteration: Index, reverse: bool, aval: Aval) -> Contents:
    """A result of a `scan`, of type `aval`, of which each iteration has made a `part`."""
    as_a_whole = lazy_values.unknown(aval)
    return _Stacked(aval, part, iteration, reverse) if part and as_a_whole else as_a_whole


def scanned(xs: Contents, iteration: Index, reverse: bool, aval: Aval) -> Contents:
    """The slice, of type `aval`, that an iteration of a `scan` gets."""
    if isinstance(xs, _Stacked) and iteration.size:
        if xs.iteration not in xs.part.indices:
            return xs.part
        read = _from_the_start if reverse == xs.is_reversed else _from_the_end
        return Derived(read, Across(xs.part, xs.iteration), iteration)
    if xs is None or xs.unknowns or not iteration.size:
        return lazy_values.unknown_like(xs, aval)
    return Derived(_from_the_end if reverse else _from_the_start, xs, iteration)


def _from_the_start(xs: Array, iteration: Array) -> Array:
    return xs[iteration]


def _from_the_end(xs: Array, iteration: Array) -> Array:
    return xs[len(xs) - 1 - iteration]


def carried(
    body: Jaxpr, consts: Sequence[Contents], initial: Sequence[Contents], iteration: Index, mesh: MeshIndices
) -> list[Contents]:
    """A loop's carry at the start of an iteration.

    It is followed if it stays the same, counts in equal steps, or travels round a ring of devices. To see which, the
    body is walked with an index of its own in the place of each part of the carry.
    """
    inputs = walker.inputs(body)[len(consts) :]
    before = [Index(size=1) for _ in initial]
    scanned_over: list[Contents] = [None] * (len(inputs) - len(initial))
    after = _Follower(mesh).walk(body, [*consts, *before, *scanned_over])

    def is_constant(value: LazyValue) -> bool:
        return _is_known(value) and value.indices.isdisjoint(before)

    def follow(start: Contents, old: Index, new: Contents, aval: Aval) -> Contents:
        if start is None:
            return lazy_values.unknown(aval)
        if new is old:
            return start
        if isinstance(new, Result) and new.equation.eqn.primitive.name in ("add", "sub"):
            left, right = new.operands
            is_sum = new.equation.eqn.primitive.name == "add"
            if left is old and is_constant(right):
                return Derived(_counted_up if is_sum else _counted_down, start, right, iteration)
            if is_sum and right is old and is_constant(left):
                return Derived(_counted_up, start, left, iteration)
        if isinstance(new, _Permuted) and new.value is old:
            if _is_known(start):
                return _Permuted(start, new.axes, new.pairs, times=iteration)
            return lazy_values.unknown_like(start, aval)
        return lazy_values.unknown(aval)

    return list(map(follow, initial, before, after, (var.aval for var in inputs)))


def _counted_up(start: Array, step: Array, iteration: Array) -> Array:
    return start + step * iteration.astype(start.dtype)


def _counted_down(start: Array, step: Array, iteration: Array) -> Array:
    return start - step * iteration.astype(start.dtype)


class _Follower(walker.Walker[Contents]):
    """Follows contents alone."""

    def __init__(self, mesh: MeshIndices) -> None:
        self._results = functools.partial(results, mesh=mesh)

    def constant(self, value: ArrayLike) -> Contents:
        return lazy_values.given(value, jax.typeof(value))

    def primitive(self, eqn: Eqn, args: list[Contents]) -> Sequence[Contents]:
        return self._results(eqn, args)
