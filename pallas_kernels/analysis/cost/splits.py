"""Which mesh axes split each array outside `shard_map`, and so how much of it one device has.

An explicit axis is part of an array's type. An automatic one is not: XLA decides later. Those are followed from the
arguments, constraints and `shard_map`s, and each result is taken to be split by all that split any of its operands.
That is the best that XLA could do, so it gives a lower bound.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

import jax
from jax.extend import core
from jax.sharding import AxisType
from jax.typing import ArrayLike

from pallas_kernels.analysis import tracing, walker
from pallas_kernels.analysis.walker import Aval, Eqn, Jaxpr, Var
from pallas_kernels.core.meshes import AnyMesh, Axis

Axes = Mapping[str, int]  # The size of each of some mesh axes.


def devices(axes: Axes) -> int:
    """How many devices lie along all of `axes`."""
    return math.prod(axes.values())


def explicit_axes(aval: Aval, dimensions: Iterable[int] | None = None) -> dict[str, int]:
    """The axes in an array's type that split any of its dimensions, or any of these."""
    sharding = getattr(aval, "sharding", None)
    if sharding is None or sharding.mesh.empty:
        return {}
    entries = partitions(sharding.spec)
    chosen = entries if dimensions is None else [entries[dimension] for dimension in dimensions]
    return _axes_of_type(AxisType.Explicit, sharding.mesh, chosen)


def unreduced_axes(aval: Aval) -> dict[str, int]:
    """The axes along which an array is a sum that has not been taken yet."""
    sharding = getattr(aval, "sharding", None)
    return {} if sharding is None else {axis: sharding.mesh.shape[axis] for axis in sharding.spec.unreduced}


def partitions(spec: jax.P) -> tuple[Axis, ...]:
    """What splits each dimension. A spec with unreduced axes refuses to be indexed."""
    return tuple(spec.update(unreduced=frozenset(), reduced=frozenset()))


def _axes_of_type(kind: AxisType, mesh: AnyMesh, entries: Sequence[Axis]) -> dict[str, int]:
    named = jax.tree.leaves(list(entries))
    return {
        axis: mesh.shape[axis]
        for axis, x in zip(mesh.axis_names, mesh.axis_types, strict=True)
        if x == kind and axis in named
    }


def _automatic_axes(sharding: object) -> dict[str, int] | None:
    """None if the sharding is left open."""
    if not isinstance(sharding, jax.NamedSharding):
        return None
    return _axes_of_type(AxisType.Auto, sharding.mesh, partitions(sharding.spec))


class Splits:
    """The splits of all arrays in a jaxpr, whose inputs are `arrays`."""

    def __init__(self, jaxpr: Jaxpr, arrays: Sequence[tracing.Argument]) -> None:
        follower = _Follower()
        args = [follower.constant(x) for x in arrays]
        follower.walk(jaxpr, args)
        if any(split.axes for split in follower.splits.values()):
            follower.walk(jaxpr, args)  # An argument may have got its split from a later use.
        self._automatic = follower.splits

    def automatic_axes(self, var: Var) -> Axes:
        """The automatic axes that are taken to split an array."""
        split = None if isinstance(var, core.Literal) else self._automatic.get(var)
        return {} if split is None else split.axes

    def nbytes(self, var: Var) -> int:
        """The size of one device's part of an array."""
        aval = var.aval
        if not hasattr(aval, "dtype"):  # A token.
            return 0
        shards = devices(explicit_axes(aval)) * devices(self.automatic_axes(var))
        return math.ceil(math.prod(aval.shape) / shards) * aval.dtype.itemsize


@dataclasses.dataclass
class _Split:
    """The automatic axes that split an array. Unless the user has fixed them, its uses may add more."""

    axes: dict[str, int]
    is_fixed: bool = False

    def widen(self, axes: Axes) -> None:
        if not self.is_fixed:
            self.axes = {**self.axes, **axes}


class _Follower(walker.Walker[_Split]):
    """Finds the split of each variable. One in a jaxpr that is called several times gets that of the last call."""

    def __init__(self) -> None:
        self.splits: dict[Var, _Split] = {}

    def walk(self, jaxpr: Jaxpr, args: Sequence[_Split]) -> list[_Split]:
        self.splits.update(zip(walker.inputs(jaxpr), args, strict=True))
        self.splits.update(
            zip(walker.body_of(jaxpr).constvars, map(self.constant, walker.consts_of(jaxpr)), strict=False)
        )
        return super().walk(jaxpr, args)

    def _dispatch(self, eqn: Eqn, args: list[_Split]) -> Sequence[_Split]:
        results = super()._dispatch(eqn, args)
        self.splits.update(zip(eqn.outvars, results, strict=True))
        return results

    def constant(self, value: ArrayLike | jax.ShapeDtypeStruct) -> _Split:
        axes = None if isinstance(value, jax.core.Tracer) else _automatic_axes(getattr(value, "sharding", None))
        return _Split(axes or {}, is_fixed=axes is not None)

    def primitive(self, eqn: Eqn, args: list[_Split]) -> Sequence[_Split]:
        axes = {axis: size for split in args for axis, size in split.axes.items()}
        result_shapes = [getattr(var.aval, "shape", ()) for var in eqn.outvars]
        for split, var in zip(args, eqn.invars, strict=True):
            shape = getattr(var.aval, "shape", ())
            if shape in result_shapes and math.prod(shape) >= devices(axes):  # The zeros of a scatter, say.
                split.widen(axes)
        return [_Split(axes if math.prod(shape) >= devices(axes) else {}) for shape in result_shapes]

    def _constrained(self, split: _Split, sharding: object) -> _Split:
        axes = _automatic_axes(sharding)
        if axes is None:
            return split
        split.widen(axes)
        return _Split(axes, is_fixed=True)

    def on_sharding_constraint(self, eqn: Eqn, args: list[_Split]) -> Sequence[_Split]:
        return [self._constrained(args[0], eqn.params["sharding"])]

    def on_device_put(self, eqn: Eqn, args: list[_Split]) -> Sequence[_Split]:
        return list(map(self._constrained, args, eqn.params["devices"]))

    def on_jit(self, eqn: Eqn, args: list[_Split]) -> Sequence[_Split]:
        results = self.walk(eqn.params["jaxpr"], list(map(self._constrained, args, eqn.params["in_shardings"])))
        return list(map(self._constrained, results, eqn.params["out_shardings"]))

    def on_shard_map(self, eqn: Eqn, args: list[_Split]) -> Sequence[_Split]:
        mesh = eqn.params["mesh"]
        manual = eqn.params["newly_manual_axes"]
        for split, spec in zip(args, eqn.params["in_specs"], strict=True):
            split.widen(_axes_of_type(AxisType.Auto, mesh, partitions(spec)))
        shards = [_Split({axis: size for axis, size in x.axes.items() if axis not in manual}) for x in args]
        results = zip(self.walk(eqn.params["jaxpr"], shards), eqn.params["out_specs"], strict=True)
        return [_Split(x.axes | _axes_of_type(AxisType.Auto, mesh, partitions(spec))) for x, spec in results]

    def on_cond(self, eqn: Eqn, args: list[_Split]) -> Sequence[_Split]:
        for branch in eqn.params["branches"]:
            self.walk(branch, args[1:])
        return self.primitive(eqn, args)

    def _loop(self, body: Jaxpr, args: list[_Split], carry: list[_Split]) -> list[_Split]:
        """A carry that begins as zeros is split as the body's result is."""
        results = self.walk(body, args)
        for split, result in zip(carry, results, strict=False):
            split.widen(result.axes)
        return results

    def on_scan(self, eqn: Eqn, args: list[_Split]) -> Sequence[_Split]:
        return self._loop(eqn.params["jaxpr"], args, walker.scan_operands(eqn, args).carry)

    def on_while(self, eqn: Eqn, args: list[_Split]) -> Sequence[_Split]:
        cond_consts, body_consts, carry = walker.while_operands(eqn, args)
        self.walk(eqn.params["cond_jaxpr"], cond_consts + carry)
        return self._loop(eqn.params["body_jaxpr"], body_consts + carry, carry)
