"""The one `shard_map` under which the ops run on a mesh.

It is manual over every axis, as a TPU kernel needs. With `check_vma`, types tell `autodiff` which gradients to sum over
which devices. JAX cannot differentiate such a `shard_map` inside another, or under `vmap(spmd_axis_name=)`. There it
runs unchecked, and JAX sums each gradient in its argument's dtype, so the arguments go in as float32.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from pallas_kernels.core import calls, gathered, meshes, vma
from pallas_kernels.core.meshes import AnyMesh, AxisNames, axis_names
from pallas_kernels.core.types import Keywords


def explicit_axes(x: jax.Array) -> list[AxisNames]:
    """The mesh axes that an array's type has on each of its dimensions."""
    return _axes_of(jax.typeof(x).sharding.spec, x.ndim)


def _axes_of(spec: PartitionSpec, ndim: int) -> list[AxisNames]:
    return [*map(axis_names, spec.partitions), *[()] * (ndim - len(spec.partitions))]


def to_spec(axes: Sequence[AxisNames]) -> PartitionSpec:
    return jax.P(*(names or None for names in axes))


def only(kept: Collection[str], axes: Sequence[AxisNames]) -> list[AxisNames]:
    """Each dimension's `axes`, without those that are not `kept`."""
    return [tuple(name for name in names if name in kept) for names in axes]


def placed(mesh: AnyMesh, tree: PyTree, specs: PyTree) -> PyTree:
    """`shard_map` takes an array only if its type has the explicit axes of its spec."""

    def place(x: jax.Array, spec: PartitionSpec) -> jax.Array:
        wanted = only(mesh.explicit_axes, _axes_of(spec, x.ndim))
        present = jax.typeof(x).sharding.spec
        is_in_place = wanted == explicit_axes(x) and not present.reduced and not present.unreduced
        return x if is_in_place else jax.reshard(x, NamedSharding(mesh, to_spec(wanted)))

    return jax.tree.map(place, tree, specs)


class Static(NamedTuple):
    """A call without its arrays. Equal ones share a compilation.

    Attributes:
      function: what each device runs.
      mesh: the call's.
      in_specs: those of each array argument.
      out_specs: those of the outputs.
      weights: the arguments that may be a `gathered.Gathered`, and the axes to gather each of their dimensions over.
    """

    function: calls.BoundFunction
    mesh: AnyMesh
    in_specs: tuple[tuple[str, PyTree], ...]
    out_specs: PyTree
    weights: tuple[tuple[str, tuple[AxisNames, ...]], ...]


@functools.partial(jax.jit, static_argnums=0)  # Outside `jit`, `shard_map` runs one operation at a time.
def run(static: Static, arrays: Keywords) -> PyTree:
    """`static.function` on each device's shards of `arrays`."""
    mesh = static.mesh
    in_specs = {name: jax.tree.broadcast(spec, arrays[name]) for name, spec in static.in_specs}
    arrays = placed(mesh, arrays, in_specs)
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=(in_specs,), out_specs=static.out_specs)
    if not mesh.manual_axes and not meshes.mapped_axes(mesh):
        return mapped(functools.partial(_on_each_device, static))(arrays)

    outer_axes = vma.varying_axes(arrays)
    dtypes = jax.tree.map(lambda x: x.dtype, arrays)
    widened = jax.tree.map(functools.partial(_widened_if_shared, mesh, outer_axes), arrays, in_specs)

    def as_they_came(shards: Keywords) -> PyTree:
        """A weight's gradient is float32 all the way. Any other's terms are rounded before they are summed."""
        weights = {name: gathered.of(shards[name]).astype(dtypes[name]) for name, _ in static.weights}
        return _on_each_device(static, jax.tree.map(jnp.astype, shards, dtypes) | weights)

    results = mapped(as_they_came, check_vma=False)(vma.as_invariant(vma.vary_over(widened, outer_axes)))
    return vma.retyped(results, outer_axes)


def _on_each_device(static: Static, shards: Keywords) -> PyTree:
    policy = dict(static.function.static).get("policy")
    for name, axes_of_dimensions in static.weights:
        for dimension, axes in enumerate(axes_of_dimensions):
            if axes:
                shards[name] = gathered.moved(shards[name], gathered.all_gather, axes, dimension)
        shards[name] = gathered.narrowed(shards[name], policy)
    return static.function(shards)


def _widened_if_shared(mesh: AnyMesh, outer_axes: frozenset, x: jax.Array, spec: PartitionSpec) -> jax.Array:
    own = {*jax.tree.leaves(list(spec)), *meshes.mapped_axes(mesh), *vma.varying_axes(x)}
    is_shared = any(mesh.shape[axis] > 1 for axis in {*meshes.free_axes(mesh), *outer_axes} - own)
    return x.astype(jnp.float32) if is_shared and x.dtype in (jnp.bfloat16, jnp.float16) else x
