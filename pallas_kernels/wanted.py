"""Tells a `custom_vjp`'s backward pass which gradients are wanted, so that it computes no others.

The answer travels in the shapes of empty residuals. It must not travel in the residuals' tree structure: when one
traced call is differentiated in two ways, JAX keeps only the latest structure, and a gradient silently becomes 0.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

Marks = tuple[jax.Array | None, ...]


def split(*primals: Any) -> tuple[Any, Marks]:
    """The values of a forward rule's arguments (with `symbolic_zeros=True`), and the marks to save."""
    marks = jax.tree.map(lambda x: jnp.zeros((0, int(x.perturbed)), x.value.dtype), primals)
    return jax.tree.map(lambda x: x.value, primals), marks


def dtypes(marks: Marks) -> list[Any]:
    """For each argument, its dtype if it is being differentiated and otherwise None."""
    return [x.dtype if x is not None and x.shape[1] else None for x in marks]


def spread(marks: Marks, gradients: Iterable[jax.Array]) -> tuple[jax.Array | None, ...]:
    """Puts the wanted gradients in their arguments' places."""
    remaining = iter(gradients)
    return tuple(None if dtype is None else next(remaining) for dtype in dtypes(marks))
