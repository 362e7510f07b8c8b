"""Varying manual axes: inside `shard_map`, an array's type records the mesh axes over which it differs between devices.

A loop's carry and a kernel's operands must agree in these, so the ops adjust them. No value changes here.
"""

import functools
from collections.abc import Hashable, Iterable
from typing import TypeVar

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType
from jaxtyping import PyTree

T = TypeVar("T")


def varying_axes(tree: PyTree) -> frozenset[Hashable]:
    """The axes over which any leaf varies."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def sorted_axes(names: Iterable[Hashable]) -> tuple[Hashable, ...]:
    """The same order in every process."""
    return tuple(sorted(names, key=str))


def vary_over(tree: T, axes: frozenset[Hashable]) -> T:
    """`tree` with every leaf typed as varying over at least `axes`."""

    def vary(x: jax.Array) -> jax.Array:
        missing = axes - varying_axes(x)
        return lax.pcast(x, sorted_axes(missing), to="varying") if missing else x

    return jax.tree.map(vary, tree)


def vary_alike(tree: T) -> T:
    """`tree` with every leaf varying over the same axes.

    Use it only inside an op's rules. Elsewhere its transpose would sum a gradient over devices in bfloat16.
    """
    return vary_over(tree, varying_axes(tree))


def as_invariant(tree: T) -> T:
    """The same values, typed as if they did not vary. Pallas's interpreters and index maps trip over the axes."""
    return retyped(tree, frozenset())


def retyped(tree: T, axes: frozenset[Hashable]) -> T:
    """The same values, typed as varying over exactly `axes`. Unlike `vary_over`, its transpose sums nothing."""
    return jax.tree.map(lambda x: x if varying_axes(x) == axes else _retyped_p.bind(x, axes=axes), tree)


_retyped_p = core.Primitive("retyped")
_retyped_p.def_impl(lambda x, axes: x)
_retyped_p.def_abstract_eval(lambda x, axes: x.update(manual_axis_type=ManualAxisType(varying=axes)))
mlir.register_lowering(_retyped_p, lambda _, x, axes: [x])
batching.fancy_primitive_batchers[_retyped_p] = lambda _, args, dims, axes: (_retyped_p.bind(*args, axes=axes), dims[0])
ad.deflinear2(_retyped_p, lambda cotangent, x, axes: [retyped(cotangent, x.aval.manual_axis_type.varying)])


def after_hidden_psum(tree: T, axis: Hashable | None) -> T:
    """Marks the outputs of a `custom_vjp` that ended with a `psum` over `axis`.

    Under `shard_map(check_vma=False)`, each device gets only a share of a replicated value's cotangent, and the
    transpose of `psum` adds the shares up. Autodiff cannot see a `psum` in a custom rule, so that is done here.
    """
    if axis is None or varying_axes(lax.axis_index(axis)):  # Only under `check_vma=True` does any type vary.
        return tree
    return jax.tree.map(functools.partial(_sum_cotangent, axis), tree)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_cotangent(axis: Hashable, x: jax.Array) -> jax.Array:
    return x


_sum_cotangent.defvjp(lambda axis, x: (x, None), lambda axis, _, cotangent: (lax.psum(cotangent, axis),))
