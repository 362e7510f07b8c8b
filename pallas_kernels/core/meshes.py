"""Which mesh a call is on, and what the user has declared about its axes."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import PyTree

Axis = str | tuple[str, ...] | None  # What splits one dimension: a mesh axis, several, or none.
AxisNames = tuple[str, ...]
AnyMesh = Mesh | AbstractMesh
Role = Literal["batch_axis", "sequence_axis", "head_axis", "class_axis", "expert_axis", "tensor_axis"]


class Declaration(NamedTuple):
    """The arguments of `sharding.axes`, as (keyword, value) pairs so that `jit` can hash them.

    Attributes:
      roles: the mesh axes that have each role.
      options: the other keywords, which an op's sharded form may read.
    """

    roles: tuple[tuple[Role, AxisNames], ...]
    options: tuple[tuple[str, Any], ...]


DECLARED = jax.make_user_context(None)  # A `Declaration`, or None. It is part of `jit`'s cache key.


def declared_roles() -> Mapping[Role, AxisNames]:
    return dict(DECLARED.value.roles) if DECLARED.value else {}


def declared_options() -> Mapping[str, Any]:
    return dict(DECLARED.value.options) if DECLARED.value else {}


def axis_names(axis: Axis) -> AxisNames:
    if axis is None:
        return ()
    return (axis,) if isinstance(axis, str) else tuple(axis)


def checked_names(keyword: str, axis: Axis) -> AxisNames:
    """A user's `axis`, as a tuple."""
    names = axis_names(axis) if axis is None or isinstance(axis, str | tuple | list) else None
    if names is None or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"{keyword}: expected a mesh axis's name, a tuple of different names, or None; got {axis!r}")
    return names


def axis_size(mesh: AnyMesh, axis: Axis) -> int:
    return math.prod(mesh.shape[name] for name in axis_names(axis))


def free_axes(mesh: AnyMesh) -> AxisNames:
    """Those that no enclosing `shard_map` has taken over."""
    return tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)


def find(arguments: PyTree, given: AnyMesh | None = None) -> AnyMesh | None:
    """The mesh of a call: the `given` one, that of the context or of an argument, or that of `with mesh:`."""
    context = jax.sharding.get_abstract_mesh()
    if given is not None and not context.manual_axes:
        return given
    if not context.empty:
        return context
    on_arguments = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array))
    return next((mesh for mesh in on_arguments if not mesh.empty), None) or _legacy_context.eval_shape().value


def mapped_axes(mesh: AnyMesh) -> AxisNames:
    """Those that an enclosing `vmap` has taken, by its `spmd_axis_name`."""
    return _spmd_axis_names.eval_shape(mesh.abstract_mesh).value if mesh.auto_axes else ()


# JAX has no public way to ask these two things, but they show in what it traces. Both are part of `jit`'s cache key,
# so each probe is traced once for each answer.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Answer:
    value: Any


@jax.jit
def _legacy_context() -> _Answer:
    """A sharding constraint takes the mesh of `with mesh:`."""
    try:
        probe = jax.make_jaxpr(functools.partial(lax.with_sharding_constraint, shardings=jax.P()))(0.0)
    except RuntimeError:
        return _Answer(None)
    return _Answer(probe.eqns[0].params["sharding"].mesh)


@functools.partial(jax.jit, static_argnums=0)
def _spmd_axis_names(mesh: AbstractMesh) -> _Answer:
    """Without `check_vma`, a replicated argument's gradient is summed over all the axes but those."""
    copy = jax.shard_map(jnp.negative, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    probe = jax.make_jaxpr(jax.linear_transpose(copy, 0.0))(0.0)
    inside = (eqn for body in core.subjaxprs(probe.jaxpr) for eqn in body.eqns)
    summed = {axis for eqn in inside if eqn.primitive.name == "psum" for axis in eqn.params["axes"]}
    return _Answer(tuple(axis for axis in mesh.auto_axes if axis not in summed))
