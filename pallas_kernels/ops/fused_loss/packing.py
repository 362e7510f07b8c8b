"""Moves the unmasked tokens to the front, so that whole tiles of masked ones can be skipped."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from pallas_kernels.core.types import Index
from pallas_kernels.pallas import tiling


class Packing:
    """Between arrays of [tokens, k] and their packed form, which is padded to a `multiple` of rows.

    Attributes:
      count: the packed rows that must be computed. There is always one, so that no grid is empty.
    """

    def __init__(self, where: Bool[Array, " tokens"] | None, tokens: int, multiple: int) -> None:
        self._where = where
        self._tokens = tokens
        self._rows = tiling.round_up(tokens, multiple)
        self._unmasked: Index = tokens if where is None else where.sum(dtype=jnp.int32)
        self.count: Index = tokens if where is None else jnp.maximum(self._unmasked, 1)

    def pack(self, arrays: PyTree, blank: int = 0) -> PyTree:
        """What a masked token holds must not reach the weights' gradient as 0·NaN, so it becomes `blank`."""
        if self._where is None:
            return self.refill(arrays, blank)
        order = jnp.argsort(~self._where, stable=True).astype(jnp.int32)
        return self.refill(jax.tree.map(lambda x: _take(x, order), arrays), blank)

    def refill(self, packed: PyTree, blank: float) -> PyTree:
        """Packed arrays with the right number of rows, and `blank` after the unmasked tokens."""

        def refilled(x: jax.Array) -> jax.Array:
            x = x[: self._tokens]
            if self._where is not None:
                x = jnp.where(jnp.arange(self._tokens, dtype=jnp.int32)[:, None] < self._unmasked, x, blank)
            return (
                x
                if self._rows == self._tokens
                else jnp.pad(x, ((0, self._rows - len(x)), (0, 0)), constant_values=blank)
            )

        return jax.tree.map(refilled, packed)

    def unpack(self, packed: PyTree, blank: int = 0) -> PyTree:
        """The arrays in the tokens' order, with `blank` for the masked ones."""
        where = self._where
        if where is None:
            return jax.tree.map(lambda x: x[: self._tokens], packed)
        rank = jnp.cumsum(where, dtype=jnp.int32) - 1
        return jax.tree.map(lambda x: jnp.where(where[:, None], _take(x, rank), blank), packed)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(x, rows, axis=0, mode="clip")


def map_chunks(function: Callable[[PyTree], PyTree], height: int, packed: PyTree) -> PyTree:
    """`function` on `height` rows at a time, of a pytree of packed arrays."""
    chunks = jax.tree.map(lambda x: x.reshape(-1, height, x.shape[1]), packed)
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[2]), lax.map(function, chunks))
