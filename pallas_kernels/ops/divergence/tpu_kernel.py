"""How a TPU kernel goes over one block: chunk by chunk, and lane by lane.

Each of a register's 128 lanes is a part of the row, with its own maximum and sums. So nothing crosses lanes until the
program merges them, once for each block.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, PyTree

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.types import Ref, Shape
from pallas_kernels.numerics import softmax
from pallas_kernels.numerics.kl import Sample
from pallas_kernels.numerics.softmax import Over
from pallas_kernels.ops.divergence.sweep import Out, Sweep
from pallas_kernels.pallas.loops import fold, tile_slice
from pallas_kernels.pallas.tiling import LANES, SUBLANES


class _Combine(NamedTuple):
    pair: Callable[[jax.Array, jax.Array], jax.Array]
    axis: Callable[[jax.Array, int], jax.Array]
    identity: float


_SUM = _Combine(jnp.add, jnp.sum, 0.0)
_MAX = _Combine(jnp.maximum, jnp.max, -float("inf"))

_CHUNK_REGISTERS = 64  # Enough independent work to fill the vector unit's pipeline.
# Each turn of a loop fills and drains the units, which takes over a hundred cycles. So a turn takes several chunks, as
# many as will not make the kernel slow to compile.
_TURN_OPERATIONS = 23_000
_ROW_OPERATIONS = 30  # Of those, what the merging of its lanes takes for each row of the block.
_MAXIMA_REGISTERS = 1024  # In a turn of the pass that takes the maxima.


def _to_one_register(x: Float[Array, "rows width"], combine: _Combine) -> Float[Array, "rows 128"]:
    """Combines a row's registers into one."""
    registers = x.shape[1] // LANES
    if registers == 1:
        return x
    half = registers // 2 * LANES
    folded = _to_one_register(combine.pair(x[:, :half], x[:, half : 2 * half]), combine)
    return combine.pair(folded, x[:, 2 * half :]) if registers % 2 else folded


class BlockSweep(Sweep):
    """A `Sweep` of one block of rows that have `classes` in all.

    A loop goes over equal chunks that lie inside the array in every block. The few registers after those are masked.
    """

    lanes: Over | None = softmax.LAST_AXIS

    def __init__(
        self, in_refs: Sequence[Ref], out_refs: Sequence[Ref], classes: int, cost: int, backend: Backend
    ) -> None:
        """`cost` is the program's vector operations per class."""
        self._in_refs = in_refs
        self._out_refs = out_refs
        self._classes = classes
        self._cost = cost
        self._backend = backend
        self._rows, self._width = in_refs[0].shape

        self._chunk_width = max(_CHUNK_REGISTERS * SUBLANES // self._rows, 1) * LANES
        # The last block is the shortest. Its last class is left to the tail, which gives the loop its first totals.
        self._chunks = (classes - 1) % self._width // self._chunk_width
        self._tail_start = self._chunks * self._chunk_width

    def maxima(self) -> tuple[jax.Array, ...]:
        has_bf16_arithmetic = self._backend.chip.info.generation >= 6

        def visit(columns: pl.Slice, is_tail: bool) -> PyTree:
            chunks = [ref[:, columns] for ref in self._in_refs]
            return tuple(x if has_bf16_arithmetic and not is_tail else x.astype(jnp.float32) for x in chunks)

        return self._reduce(visit, _MAX, _MAXIMA_REGISTERS)

    def sample(self) -> Sample | None:
        """From the middle of the block, since a vocabulary often begins with its likeliest classes."""
        whole_registers = ((self._classes - 1) % self._width + 1) // LANES
        if not whole_registers:
            return None
        q_logits, p_logits = (ref[:, pl.ds(whole_registers // 2 * LANES, LANES)] for ref in self._in_refs)
        return Sample(q_logits.astype(jnp.float32), p_logits.astype(jnp.float32), whole_registers)

    def __call__(self, step: Callable[..., Out], row: PyTree) -> PyTree:
        registers = jax.tree.map(lambda x: jnp.broadcast_to(x, (self._rows, LANES)), row)

        def visit(columns: pl.Slice, _: bool) -> PyTree:
            wide = jax.tree.map(lambda x: jnp.tile(x, (1, columns.size // LANES)), registers)
            out = step(wide, *(ref[:, columns].astype(jnp.float32) for ref in self._in_refs))
            for ref, x in zip(self._out_refs, out.arrays, strict=True):
                ref[:, columns] = x.astype(ref.dtype)
            return out.totals

        operations = _TURN_OPERATIONS - _ROW_OPERATIONS * self._rows
        return self._reduce(visit, _SUM, operations // self._cost)

    def _reduce(self, visit: Callable[[pl.Slice, bool], PyTree], combine: _Combine, turn_registers: int) -> PyTree:
        """Combines what `visit(columns, is_tail)` gives for each chunk, into float32 [rows, 128]."""

        is_interpreted = self._backend.implementation == "interpret"

        def one_register(x: jax.Array) -> jax.Array:
            if is_interpreted:  # A CPU's compiler would compute the terms again for every slice.
                return combine.axis(x.reshape(self._rows, -1, LANES), 1)
            return _to_one_register(x, combine)

        def folded(terms: PyTree) -> PyTree:
            return jax.tree.map(lambda x: one_register(x).astype(jnp.float32), terms)

        def add_chunk(i: jax.Array, totals: PyTree) -> PyTree:
            return jax.tree.map(combine.pair, totals, folded(visit(tile_slice(i, self._chunk_width), False)))

        tail = visit(pl.ds(self._tail_start, self._width - self._tail_start), True)
        totals = folded(jax.tree.map(lambda x: jnp.where(self._is_in_array(x.shape), x, combine.identity), tail))
        # The interpreter would only take longer to compile.
        most = 1 if is_interpreted else max(turn_registers // _CHUNK_REGISTERS, 1)
        unroll = min(range(1, most + 1), key=lambda n: sum(divmod(self._chunks, n)))  # The fewest turns.
        return fold(self._chunks, add_chunk, totals, unroll)

    def _is_in_array(self, tail_shape: Shape) -> jax.Array:
        first_class = pl.program_id(1) * self._width + self._tail_start
        return lax.broadcasted_iota(jnp.int32, tail_shape, 1) < self._classes - first_class
