"""Idioms for kernel bodies."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.pallas import tiling

T = TypeVar("T")


def loop(stop: Index, body: Callable[[jax.Array], None], start: Index = 0) -> None:
    """Runs `body(i)` for i from `start` up to `stop`. Unlike `pl.loop`'s, the index is int32 in x64 mode too."""
    if isinstance(stop, int) and stop == 1:
        body(jnp.int32(0))
    else:
        lax.fori_loop(jnp.int32(start), jnp.int32(stop), lambda i, _: body(i), None)


def fold(count: int, body: Callable[[jax.Array, T], T], carry: T, unroll: int = 1) -> T:
    """Folds `body(i, carry)` over i up to `count`, `unroll` of them in each turn. Mosaic unrolls only whole loops."""

    def one_turn(turn: Index, carry: T) -> T:
        with jax.enable_x64(False):  # A static loop's index would be int64, which Mosaic cannot convert.
            return lax.fori_loop(0, unroll, lambda i, x: body(turn * unroll + jnp.int32(i), x), carry, unroll=True)

    turns = count // unroll if unroll > 1 else 0
    for start, stop, step in ((0, turns, one_turn), (turns * unroll, count, body)):
        if stop - start == 1:
            carry = step(jnp.int32(start), carry)
        elif start < stop:
            carry = lax.fori_loop(jnp.int32(start), jnp.int32(stop), step, carry)
    return carry


def unrolled_loop(start: jax.Array, stop: jax.Array, body: Callable[[jax.Array], None], unroll: int) -> None:
    """`loop` between traced bounds, with `unroll` indices in each turn while that many are left."""
    turns = lax.div(stop - start, jnp.int32(unroll))
    loop(turns, lambda turn: fold(unroll, lambda i, _: body(start + turn * unroll + i), None, unroll))
    loop(stop, body, start=start + turns * unroll)


def tile_slice(index: Index, size: int) -> pl.Slice:
    """The slice of tile number `index`, written so that Mosaic can see that it is aligned."""
    return pl.ds(pl.multiple_of(index * size, size), size)  # type: ignore[arg-type, return-value]


def in_bands(ref: Ref, body: Callable[[pl.Slice], None], most_registers: int = 256) -> None:
    """Runs `body(rows)` on a matrix a band of rows at a time, so that the code does not grow with the matrix."""
    rows, lanes = ref.shape
    height = tiling.sublanes(ref.dtype)
    while rows % (2 * height) == 0 and 2 * height * lanes <= most_registers * tiling.SUBLANES * tiling.LANES:
        height *= 2
    if rows >= height:
        loop(rows // height, lambda i: body(tile_slice(i, height)))
    if rows % height:
        body(pl.ds(rows - rows % height, rows % height))  # type: ignore[arg-type]


def clear_from(ref: Ref, start: Index, axis: int) -> None:
    """Zeroes a matrix from `start` on, along one axis."""

    def clear(rows: pl.Slice) -> None:
        x = ref[rows, :]
        index = lax.broadcasted_iota(jnp.int32, x.shape, axis) + (rows.start if axis == 0 else 0)
        ref[rows, :] = jnp.where(index < start, x.astype(jnp.float32), 0).astype(x.dtype)

    in_bands(ref, clear, most_registers=128)


def fill_zeros(*refs: Ref | None) -> None:
    """Zeroes float32 accumulators, skipping any that is None."""
    for ref in refs:
        if ref is not None:
            ref[...] = jnp.zeros(ref.shape, jnp.float32)
