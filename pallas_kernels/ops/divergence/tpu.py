"""Runs a program as a Pallas TPU kernel.

The grid is (blocks of rows, blocks of classes), and every step is independent. A block stays in VMEM for all of a
program's passes, so HBM is read once however many there are. `tpu_kernel.py` has the body.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import PyTree

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.types import Ref
from pallas_kernels.ops.divergence.plan import Block, Plan
from pallas_kernels.ops.divergence.sweep import Out, Program, in_slabs, totals_of
from pallas_kernels.ops.divergence.tpu_kernel import BlockSweep
from pallas_kernels.pallas import columns, tiling
from pallas_kernels.pallas.launch import launch


def holds_whole_rows(inputs: Sequence[jax.Array], block: Block) -> bool:
    return block.classes >= inputs[0].shape[1]


def run(
    program: Program, inputs: Sequence[jax.Array], row: PyTree, block: Block, plan: Plan, slab_by_slab: bool = False
) -> Out:
    """The interpreter copies whole arrays at every grid step, so it is given its rows `slab_by_slab`."""
    rows, classes = inputs[0].shape
    height = min(block.rows, tiling.round_up(rows, tiling.sublanes(*(x.dtype for x in inputs))))
    fitted = Block(height, tiling.even_tile(classes, block.classes))
    kernel = functools.partial(_call, program, block=fitted, backend=plan.backend)
    return in_slabs(kernel, height, inputs, row) if slab_by_slab and rows > 4 * height else kernel(inputs, row)


def _call(program: Program, inputs: Sequence[jax.Array], row: PyTree, *, block: Block, backend: Backend) -> Out:
    rows, classes = inputs[0].shape
    grid = pl.cdiv(rows, block.rows), pl.cdiv(classes, block.classes)

    def kernel(in_refs: Sequence[Ref], row_ref: Ref, out_refs: Sequence[Ref], totals_ref: Ref) -> None:
        sweep = BlockSweep(in_refs, out_refs, classes, program.cost[0], backend)
        totals = program.run(sweep, columns.apart(None if row_ref is None else row_ref[...].T, row))
        if totals_ref is not None:
            totals_ref[...] = columns.as_rows(totals)

    # Per-row values cross HBM with the rows along the lanes, in both directions.
    table = columns.side_by_side(row)
    table_spec = None
    if table is not None:
        table = tiling.padded(table, grid[0] * block.rows, columns.height(row))
        table = table.reshape(grid[0], block.rows, -1).swapaxes(1, 2)
        table_spec = pl.BlockSpec((None, *table.shape[1:]), lambda i, j: (i, jnp.int32(0), jnp.int32(0)))
    like_totals = totals_of(program, inputs, row)
    totals = totals_spec = None
    if like_totals is not None:
        totals = jax.ShapeDtypeStruct((*grid, columns.height(like_totals), block.rows), jnp.float32)
        totals_spec = pl.BlockSpec((None, None, *totals.shape[2:]), lambda i, j: (i, j, jnp.int32(0), jnp.int32(0)))

    spec = pl.BlockSpec(tuple(block), lambda i, j: (i, j))
    arrays = [jax.ShapeDtypeStruct((rows, classes), dtype) for dtype in program.dtypes]
    arrays, written = launch(
        kernel,
        (list(inputs), table),
        (arrays, totals),
        name=program.name,
        backend=backend,
        grid=grid,
        semantics=("parallel", "parallel"),
        in_specs=([spec] * len(inputs), table_spec),
        out_specs=([spec] * len(arrays), totals_spec),
        cost=pl.CostEstimate(
            flops=program.cost[0] * rows * classes,
            transcendentals=program.cost[1] * rows * classes,
            bytes_accessed=tiling.nbytes(inputs, arrays),
        ),
    )
    found = None if written is None else jax.tree.map(lambda x: x[:rows], columns.from_rows(written, like_totals))
    return Out(found, tuple(arrays))
