"""Copies between HBM and VMEM that a kernel starts and awaits by itself.

A TPU cuts an array in HBM only along whole tiles, so such an array's last axis must be a multiple of 128.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.types import Index, Ref
from pallas_kernels.pallas.loops import loop

ROW_ALIGNMENT = 16  # The rows in a register of bfloat16.
Action = Literal["start", "wait"]  # A wait takes the same arguments as its start.


def copy(action: Action, source: Ref, target: Ref, semaphore: Ref) -> None:
    getattr(pltpu.make_async_copy(source, target, semaphore), action)()


def copy_rows(
    action: Action,
    source: Ref,
    target: Ref,
    semaphore: Ref,
    backend: Backend,
    *,
    rows: jax.Array,
    source_row: Index = 0,
    target_row: Index = 0,
) -> None:
    """Copies a traced number of `rows`, which may be 0. It and both first rows are multiples of `ROW_ALIGNMENT`."""

    def part(first: Index, size: Index) -> None:
        source_part = source.at[pl.ds(aligned(source_row + first), size)]
        target_part = target.at[pl.ds(aligned(target_row + first), size)]
        copy(action, source_part, target_part, semaphore)

    if backend.implementation == "interpret":  # The fast interpreter has no copy of a varying size.
        loop(lax.div(rows, jnp.int32(ROW_ALIGNMENT)), lambda i: part(i * ROW_ALIGNMENT, ROW_ALIGNMENT))
    else:
        pl.when(rows > 0)(lambda: part(0, aligned(rows)))


def aligned(row: Index) -> jax.Array:
    """Tells Mosaic that `row` is a multiple of `ROW_ALIGNMENT`."""
    return pl.multiple_of(jnp.int32(row), ROW_ALIGNMENT)


def align_down(row: jax.Array, alignment: int = ROW_ALIGNMENT) -> jax.Array:
    """`row` rounded down to a multiple of `alignment`, which is a power of two."""
    return row & -alignment


def align_up(row: jax.Array) -> jax.Array:
    return align_down(row + (ROW_ALIGNMENT - 1))


def slot_of(index: Index, slots: int) -> jax.Array:
    """Which of a ring of buffers holds item number `index`."""
    return lax.rem(jnp.int32(index), jnp.int32(slots))
