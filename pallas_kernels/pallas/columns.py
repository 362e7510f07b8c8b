"""Moves per-row values into and out of kernels.

A column, float32 [rows, 1], is padded to 128 lanes in VMEM and in HBM. So a pytree of columns crosses as one array.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES, SUBLANES


def side_by_side(columns: PyTree) -> Float[Array, "rows leaves"] | None:
    """Outside a kernel: the leaves as one array, or None if there are none."""
    leaves = jax.tree.leaves(columns)
    return jnp.concatenate(leaves, axis=1) if leaves else None


def apart(packed: Float[Array, "rows lanes"] | None, like: PyTree) -> PyTree:
    """The inverse of `side_by_side`, inside a kernel or outside."""
    leaves = [] if packed is None else [packed[:, i : i + 1] for i in range(len(jax.tree.leaves(like)))]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def height(columns: PyTree) -> int:
    """The rows that `as_rows` gives."""
    return tiling.round_up(len(jax.tree.leaves(columns)), SUBLANES)


def as_rows(columns: PyTree) -> Float[Array, "leaves rows"]:
    """Inside a kernel: each leaf along the lanes, where it needs no padding."""
    first, *rest = jax.tree.leaves(columns)
    packed = jnp.broadcast_to(first, (len(first), LANES))
    lane = lax.broadcasted_iota(jnp.int32, packed.shape, 1)
    for i, column in enumerate(rest, 1):
        packed = jnp.where(lane == i, column, packed)
    return packed.T[: height(columns)]


def from_rows(written: Float[Array, "blocks parts leaves block_rows"], like: PyTree) -> PyTree:
    """Outside a kernel: what `as_rows` gave for each block of rows and part of the classes, as [rows, parts] leaves."""
    parts = written.shape[1]
    leaves = [written[:, :, i].swapaxes(1, 2).reshape(-1, parts) for i in range(len(jax.tree.leaves(like)))]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
