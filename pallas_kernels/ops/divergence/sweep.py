"""The contract between the divergences' maths and what runs it.

The maths is a *program*: a function of a `Sweep`, which it calls once for each pass that it needs over the classes. It
never sees a block, a ref or a grid, so the TPU kernels, the GPU kernels and XLA run the very same code.

A runner may cut rows into parts, and run the program on each as on a whole row. It returns the program's totals as
[rows, parts], and the caller merges those.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.core import vma
from pallas_kernels.numerics.kl import Sample
from pallas_kernels.numerics.softmax import Over


class Out(NamedTuple):
    """What a pass or a program gives."""

    totals: PyTree = None  # Summed over the classes.
    arrays: tuple[jax.Array, ...] = ()  # Kept, class by class.


class Sweep(Protocol):
    """Goes over the classes of some rows."""

    # A TPU keeps its totals lane by lane, as [rows, 128], and the program reduces those last. Elsewhere this is None.
    lanes: Over | None

    def maxima(self) -> tuple[jax.Array, ...]:
        """Of each input, in float32."""

    def sample(self) -> Sample | None:
        """Of two inputs, a class from each of the `lanes`, if they all have one."""
        return None

    def __call__(self, step: Callable[..., Out], row: PyTree) -> PyTree:
        """The totals of `step(row, *inputs)`, whose arrays are stored. It gets float32 chunks, and `row` to match."""


def across_lanes(sweep: Sweep, totals: PyTree) -> PyTree:
    """The sums over all of the sweep's classes."""
    return totals if sweep.lanes is None else sweep.lanes.sums(totals)


@dataclasses.dataclass(frozen=True)
class Program:
    """A computation on rows.

    Attributes:
      name: the kernel's name in profiles.
      run: `run(sweep, row)` makes the passes, and gives a pytree of columns. `row` is one too.
      dtypes: the dtypes in which its arrays are stored.
      cost: roughly its vector operations and transcendentals per class. They size its loops, and guide XLA.
    """

    name: str
    run: Callable[[Sweep, PyTree], PyTree]
    dtypes: tuple[DTypeLike, ...] = ()
    cost: tuple[int, int] = (8, 1)


def one_pass(name: str, step: Callable[..., Out], dtypes: tuple[DTypeLike, ...], cost: tuple[int, int]) -> Program:
    """The program that only sums and stores what `step` gives."""
    return Program(name, lambda sweep, row: across_lanes(sweep, sweep(step, row)), dtypes, cost)


class WholeRows(Sweep):
    """The sweep of plain JAX: everything at once."""

    lanes: Over | None = None

    def __init__(self, inputs: Sequence[jax.Array]) -> None:
        self._inputs = [x.astype(jnp.float32) for x in inputs]
        self.arrays: tuple[jax.Array, ...] = ()

    def maxima(self) -> tuple[jax.Array, ...]:
        return tuple(x.max(-1, keepdims=True) for x in self._inputs)

    def __call__(self, step: Callable[..., Out], row: PyTree) -> PyTree:
        totals, self.arrays = step(row, *self._inputs)
        return jax.tree.map(lambda x: x.sum(-1, keepdims=True), totals)


def on_whole_rows(program: Program, inputs: Sequence[jax.Array], row: PyTree) -> Out:
    sweep = WholeRows(inputs)
    totals = program.run(sweep, row)
    return Out(totals, tuple(x.astype(dtype) for x, dtype in zip(sweep.arrays, program.dtypes, strict=True)))


def totals_of(program: Program, inputs: Sequence[jax.Array], row: PyTree) -> PyTree:
    """The structure of the program's totals."""
    return jax.eval_shape(lambda inputs, row: on_whole_rows(program, inputs, row).totals, inputs, row)


def in_slabs(run: Callable[..., Out], height: int, inputs: Sequence[jax.Array], row: PyTree) -> Out:
    """`run(inputs, row)`, on `height` rows at a time."""
    rows = len(inputs[0])

    @jax.jit  # It is traced once, for its shapes and for the loop.
    def on_slab(start: jax.Array, inputs: Sequence[jax.Array], row: PyTree) -> Out:
        return run(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, height), (inputs, row)))

    def add_slab(i: jax.Array, out: Out) -> Out:
        start = i * height  # Slicing clamps this, so the last slab overlaps its neighbour.
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(x, y, start, 0), out, on_slab(start, inputs, row)
        )

    first = jnp.int32(0)
    shapes = on_slab.eval_shape(first, inputs, row)
    empty = jax.tree.map(lambda x: jnp.zeros((rows, x.shape[1]), x.dtype), shapes)
    return lax.fori_loop(
        first, jnp.int32(pl.cdiv(rows, height)), add_slab, vma.vary_over(empty, vma.varying_axes(inputs))
    )
