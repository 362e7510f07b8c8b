"""Runs a program as a Mosaic GPU kernel.

A warpgroup loads one piece of one row straight into its registers, and makes all the program's passes there. Blocks
share a processor, so some load while others compute. Unlike the copy engine, plain loads take rows of any length.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.numerics.softmax import Over
from pallas_kernels.ops.divergence.plan import Block, Plan
from pallas_kernels.ops.divergence.sweep import Out, Program, Sweep, totals_of
from pallas_kernels.pallas import columns
from pallas_kernels.pallas.gpu_launch import WARPGROUP, launch
from pallas_kernels.pallas.loops import loop

WIDEST = 32 * WARPGROUP  # More would not leave registers for enough blocks on a processor.
_LOAD_BYTES = 16


@dataclasses.dataclass(frozen=True)
class _Pieces:
    """`count` pieces of `width` classes. The last is moved back to end with the row; its first are `repeated`."""

    count: int
    width: int
    repeated: int
    vector: int  # The classes that a thread loads at once. Every piece of every row starts at a multiple of it.

    @classmethod
    def of(cls, classes: int, most: int, itemsize: int) -> "_Pieces":
        """A row shorter than a warpgroup is taken to be padded at its start."""
        most = min(most, WIDEST, max(classes, WARPGROUP))
        vector = math.gcd(classes, _LOAD_BYTES // itemsize)
        while vector * WARPGROUP > most:
            vector //= 2
        unit = vector * WARPGROUP
        count = pl.cdiv(classes, most // unit * unit)
        width = pl.cdiv(classes, count * unit) * unit
        return cls(count, width, count * width - classes, vector)


class _PieceSweep(Sweep):
    """A `Sweep` of piece j of row i, which it holds in registers. Its totals are scalars."""

    lanes: Over | None = None

    def __init__(self, pieces: _Pieces, in_refs: Sequence[Ref], out_refs: Sequence[Ref], i: Index, j: Index) -> None:
        start = jnp.minimum(j * pieces.width, in_refs[0].shape[1] - pieces.width)
        self._pieces = pieces
        self._out_refs = out_refs
        self._place = i, pl.ds(pl.multiple_of(start, pieces.vector), pieces.width)
        self._is_last = j == pieces.count - 1
        self._layout = plgpu.Layout.WG_STRIDED((pieces.width,), vec_size=pieces.vector)
        self._values = [plgpu.load(ref.at[self._place], layout=self._layout).astype(jnp.float32) for ref in in_refs]
        self._passes = 0

    def maxima(self) -> tuple[jax.Array, ...]:
        self._passes += 1
        return tuple(self._new_only(x, -jnp.inf).max() for x in self._values)

    def __call__(self, step: Callable[..., Out], row: PyTree) -> PyTree:
        wide = jax.tree.map(lambda x: jnp.broadcast_to(x, (self._pieces.width,)), row)
        # Kept from an earlier pass, an intermediate would cost more in registers than it does to compute again.
        out = step(wide, *(lax.optimization_barrier(self._values) if self._passes else self._values))
        self._passes += 1
        for ref, x in zip(self._out_refs, out.arrays, strict=True):
            ref[self._place] = x.astype(ref.dtype)
        return jax.tree.map(lambda x: self._new_only(x, 0.0).sum(), out.totals)

    def _new_only(self, x: jax.Array, other: float) -> jax.Array:
        if not self._pieces.repeated:
            return x
        index = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, x.shape, 0), self._layout)
        return jnp.where((index < self._pieces.repeated) & self._is_last, other, x)


def _pieces(inputs: Sequence[jax.Array], block: Block, stored: Sequence[DTypeLike] = ()) -> _Pieces:
    widest = max(jnp.dtype(dtype).itemsize for dtype in (*(x.dtype for x in inputs), *stored))
    return _Pieces.of(inputs[0].shape[1], block.classes, widest)


def holds_whole_rows(inputs: Sequence[jax.Array], block: Block) -> bool:
    return _pieces(inputs, block).count == 1


def run(program: Program, inputs: Sequence[jax.Array], row: PyTree, block: Block, plan: Plan) -> Out:
    """Each piece of at most `block.classes` is a part."""
    rows, classes = inputs[0].shape
    pieces = _pieces(inputs, block, program.dtypes)
    padding = max(WARPGROUP - classes, 0)
    # Two pieces that store the same classes must take turns, so one block does both.
    shared = int(bool(program.dtypes and pieces.repeated and not padding))
    across = pieces.count - shared
    row_leaves, row_structure = jax.tree.flatten(row)
    total_leaves, totals_structure = jax.tree.flatten(totals_of(program, inputs, row))

    def kernel(inputs: tuple[Sequence[Ref], Ref], outputs: tuple[Sequence[Ref], Ref], _: PyTree) -> None:
        in_refs, row_ref = inputs
        out_refs, totals_ref = outputs
        index = lax.axis_index("block")
        i = lax.div(index, jnp.int32(across))
        first = lax.rem(index, jnp.int32(across))

        def one_piece(j: jax.Array) -> None:
            given = jax.tree.unflatten(row_structure, [row_ref[i, k] for k in range(len(row_leaves))])
            totals = program.run(_PieceSweep(pieces, in_refs, out_refs, i, j), given)
            for k, total in enumerate(jax.tree.leaves(totals)):
                totals_ref[k, i, j] = total

        if shared:
            loop(first + 1 + (first == across - 1).astype(jnp.int32), one_piece, first)
        else:
            one_piece(first)

    inputs = [jnp.pad(x, ((0, 0), (padding, 0))) if padding else x for x in inputs]
    arrays = [jax.ShapeDtypeStruct(inputs[0].shape, dtype) for dtype in program.dtypes]
    num_totals = len(total_leaves)
    totals = jax.ShapeDtypeStruct((num_totals, rows, pieces.count), jnp.float32) if num_totals else None
    arrays, written = launch(
        kernel,
        (inputs, columns.side_by_side(row)),
        (arrays, totals),
        name=program.name,
        blocks=rows * across,
        fast_math=plan.fast_math,
    )
    found = jax.tree.unflatten(totals_structure, [written[k] for k in range(num_totals)])
    return Out(found, tuple(x[:, padding:] for x in arrays))
