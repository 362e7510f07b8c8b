"""Tells a `custom_vjp`'s backward pass which gradients are wanted, so that it computes no others.

The answer travels in the shapes of empty residuals. It must not travel in the residuals' tree structure: when one
traced call is differentiated in two ways, JAX keeps only the latest structure, and a gradient silently becomes 0.

Inside `shard_map`, the gradient of a replicated argument is a sum over devices. JAX would take it in that argument's
dtype. Here its terms stay float32 until it is done.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pallas_kernels import varying


def split(*primals: Any) -> tuple[Any, Any]:
    """The values of a forward rule's arguments (with `symbolic_zeros=True`), and the marks to save."""

    def mark(x: Any) -> jax.Array:
        return varying.over(jnp.zeros((0, int(x.perturbed)), x.value.dtype), varying.axes(x.value))

    return jax.tree.map(lambda x: x.value, primals), jax.tree.map(mark, primals)


def dtypes(marks: Any) -> Any:
    """For each argument, the dtype in which to compute its gradient, or None if that is not wanted."""
    axes = varying.axes(marks)
    return jax.tree.map(
        lambda x: None if not x.shape[1] else x.dtype if varying.axes(x) == axes else jnp.dtype(jnp.float32), marks
    )


def filled(cotangents: Any, outputs: Any) -> Any:
    """The cotangents, with real zeros in place of symbolic ones."""
    return jax.tree.map(lambda g, x: jnp.zeros_like(x) if isinstance(g, SymbolicZero) else g, cotangents, outputs)


def settle(marks: Any, gradients: Any) -> Any:
    """Gives each wanted gradient its argument's type, and drops the others."""

    def one(mark: Any, gradient: Any) -> Any:
        if mark is None or gradient is None or not mark.shape[1]:
            return None
        if shared := varying.axes(gradient) - varying.axes(mark):
            gradient = lax.psum(gradient.astype(jnp.float32), varying.ordered(shared))
        return varying.over(gradient.astype(mark.dtype), varying.axes(mark))

    return jax.tree.map(one, marks, gradients, is_leaf=lambda x: x is None)


def spread(marks: tuple[Any, ...], gradients: Iterable[jax.Array]) -> tuple[Any, ...]:
    """`settle`, for a flat tuple of arguments and just the wanted gradients."""
    remaining = iter(gradients)
    return settle(marks, tuple(None if dtype is None else next(remaining) for dtype in dtypes(marks)))
