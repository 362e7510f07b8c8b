"""The TPU kernel that does a job on a slab of classes.

The grid is (cores, blocks of tokens, tiles of classes), and the cores split the classes. A block of tokens stays in
VMEM, with its state and its hidden states' gradient, while the weights stream past. So the weights are read once for
each block, and the logits reach HBM only if they are to be saved. A step loops over the block's tiles of tokens. Both
that loop and the grid end with the unmasked tokens. `tpu_blocks.py` has the arrays.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import PyTree

from pallas_kernels.core.types import Ref
from pallas_kernels.ops.fused_loss import projection
from pallas_kernels.ops.fused_loss.plan import Plan
from pallas_kernels.ops.fused_loss.tpu_blocks import Blocks, Inputs, Launch, Outputs, Slab, Step, Table
from pallas_kernels.ops.fused_loss.tpu_config import HIDDEN_PIECE
from pallas_kernels.ops.fused_loss.walk import Batch, Job, Start, Tile
from pallas_kernels.pallas import columns, tiling
from pallas_kernels.pallas.launch import launch as launch_kernel
from pallas_kernels.pallas.loops import clear_from, fill_zeros, in_bands, loop, tile_slice

T = TypeVar("T")

_PART_MULTIPLE = 256  # Of a part of the hidden size, so that it fills any matrix unit.


def _kernel(blocks: Blocks, table: Table, inputs: Inputs, outputs: Outputs) -> None:
    plan, launch = blocks.plan, blocks.launch
    step = Step(pl.program_id(0), pl.program_id(1), pl.program_id(2), table)

    @pl.when(step.number == 0)
    def begin_block() -> None:
        jax.tree.map(_fill, outputs.states, blocks.job.start)
        jax.tree.map(lambda ref: _fill(ref, Start(0)), outputs.hidden_sums)

    if launch.pieces:

        @pl.when((table.first_tile[0] > 0) & (step.number < launch.pieces))
        def add_earlier_slabs() -> None:
            jax.tree.map(functools.partial(_add_piece, step.number), outputs.hidden_sums, inputs.totals)

    if plan.classes % launch.width and jax.tree.leaves(outputs.hidden_sums):

        @pl.when(step.tile >= blocks.last_tile)
        def clear_padding() -> None:
            """It may hold NaN, which a `dz` of 0 would not keep out of a sum over classes."""
            for options, head, sums in zip(plan.heads, inputs.heads, outputs.hidden_sums, strict=True):
                if sums is not None:
                    clear_from(head.kernel, plan.classes % launch.width, options.class_dimension)

    fill_zeros(*outputs.bias_sums)

    def one_tile(i: jax.Array) -> None:
        _TileStep(blocks, inputs, outputs, step, i).run()

    unmasked = table.tiles_of_tokens[0] - step.block * blocks.tiles_per_block
    loop(1 if blocks.tiles_per_block == 1 else jnp.minimum(unmasked, blocks.tiles_per_block), one_tile)


class _TileStep:
    """A step's work on tile number `i` of its block's tokens."""

    def __init__(self, blocks: Blocks, inputs: Inputs, outputs: Outputs, step: Step, i: jax.Array) -> None:
        self._blocks = blocks
        self._plan = blocks.plan
        self._inputs = inputs
        self._outputs = outputs
        self._i = i
        self._rows = tile_slice(i, blocks.tiles.height)
        self._first = step.tile * blocks.launch.width
        self._high = jnp.minimum(self._first + blocks.launch.width, step.table.stop[0])

    def run(self) -> None:
        outputs, rows = self._outputs, self._rows
        logits = self._logits()
        for ref, z in zip(outputs.saved, logits, strict=False):
            ref[rows, :] = z

        tile = Tile(logits, first=self._first, low=self._first, high=self._high)
        visited = self._blocks.job.visit(tile, self._given(), self._load(outputs.states))

        if outputs.parts is not None:
            outputs.parts[self._i] = columns.as_rows(visited.parts)
        for ref, x in zip(jax.tree.leaves(outputs.states), jax.tree.leaves(visited.state), strict=True):
            ref[rows, :] = x
        for n, dz in enumerate(visited.dz):
            if dz is not None:
                self._use_gradient(n, dz, visited.kept)

    def _load(self, refs: PyTree) -> PyTree:
        return jax.tree.map(lambda ref: ref[self._rows, :], refs)

    def _given(self) -> PyTree:
        own_columns = columns.apart(self._load(self._inputs.columns), self._blocks.given_columns)
        lists = self._load(self._inputs.lists)
        return jax.tree.map(lambda a, b: b if a is None else a, own_columns, lists, is_leaf=lambda x: x is None)

    def _logits(self) -> list[jax.Array]:
        launch = self._blocks.launch
        is_real = None
        if launch.is_ragged:
            is_real = lax.broadcasted_iota(jnp.int32, (1, launch.width), 1) < self._high - self._first
        if launch.loads:
            return [projection.masked(z, is_real) for z in self._load(self._inputs.saved)]
        return [self._project(n, is_real) for n in range(len(self._plan.heads))]

    def _over_hidden_size(self, n: int, body: Callable[[pl.Slice, T | None], T | None], start: T | None) -> T | None:
        """Folds `body(part, carry)` over a head's hidden size: in equal turns of a loop, and then what is left.

        Where there is no loop, the carry is None instead of `start`.
        """
        size = self._plan.problem.heads[n].size
        turns = self._blocks.tiles.turns
        part = size // turns // _PART_MULTIPLE * _PART_MULTIPLE
        if turns == 1 or not part:
            return body(pl.ds(0, size), None)
        carry = lax.fori_loop(jnp.int32(0), jnp.int32(size // part), lambda i, x: body(tile_slice(i, part), x), start)
        return body(pl.ds(size - size % part, size % part), carry) if size % part else carry

    def _project(self, n: int, is_real: jax.Array | None) -> jax.Array:
        options, head = self._plan.heads[n], self._inputs.heads[n]

        def add_part(part: pl.Slice, earlier: jax.Array | None) -> jax.Array:
            weights = head.kernel[options.kernel_order(slice(None), part)]
            own = projection.product(self._plan, options, head.hidden[self._rows, part], weights)
            return own if earlier is None else earlier + own

        zeros = jnp.zeros((self._rows.size, self._blocks.launch.width), jnp.float32)
        product = self._over_hidden_size(n, add_part, zeros)
        assert product is not None
        return projection.logits(self._plan, options, product, None if head.bias is None else head.bias[...], is_real)

    def _use_gradient(self, n: int, dz: jax.Array, kept: jax.Array | None) -> None:
        outputs, rows = self._outputs, self._rows
        options, sums = self._plan.heads[n], outputs.hidden_sums[n]
        operand = dz.astype(projection.operand_dtype(self._plan))
        if outputs.dz[n] is not None:
            outputs.dz[n][rows, :] = operand
        if outputs.bias_sums[n] is not None:
            outputs.bias_sums[n][...] += dz.sum(0, keepdims=True)

        def add_part(part: pl.Slice, _: None) -> None:
            for offset in range(0, part.size, HIDDEN_PIECE):
                start = part.start + offset
                aligned = pl.multiple_of(start, _PART_MULTIPLE) if isinstance(start, jax.Array) else start
                piece = pl.ds(aligned, min(HIDDEN_PIECE, part.size - offset))
                weights = self._inputs.heads[n].kernel[options.kernel_order(slice(None), piece)]
                own = projection.hidden_gradient(self._plan, options, operand, weights)
                earlier = sums[rows, piece] if kept is None else sums[rows, piece] * kept
                sums[rows, piece] = earlier + own

        if sums is not None:
            self._over_hidden_size(n, add_part, None)


def _fill(ref: Ref, start: Start) -> None:
    def fill(rows: pl.Slice) -> None:
        ref[rows, :] = jnp.full((rows.size, ref.shape[1]), start.value, ref.dtype)

    in_bands(ref, fill)


def _add_piece(number: jax.Array, sums: Ref, piece: Ref) -> None:
    def add(rows: pl.Slice) -> None:
        start = pl.multiple_of(number * piece.shape[0] + rows.start, tiling.SUBLANES)
        sums[pl.ds(start, rows.size), :] += piece[rows, :]

    in_bands(piece, add)


def run(
    plan: Plan, job: Job, batch: Batch, launch: Launch, slab: Slab, totals: Sequence[jax.Array | None] | None
) -> Outputs:
    """The hidden states' sums include the `totals` of earlier slabs. The parts and states are as in `Walked`."""
    blocks = Blocks(plan, job, batch, launch)
    inputs = blocks.inputs(totals)
    shapes = blocks.output_shapes()
    unmasked_blocks = batch.unmasked_tiles(launch.tokens)
    table = Table(batch.unmasked_tiles(blocks.tiles.height), slab.start // launch.width, slab.stop, slab.steps)

    logits = batch.tokens * blocks.cores * launch.most_steps * launch.width
    products = sum(x.shape[-1] for x in jax.tree.leaves(([x.hidden for x in inputs.heads], shapes.hidden_sums)))
    # A block of sums is written after its last step, when its total has been read. The interpreter writes at each step.
    overwritten = 0 if plan.backend.implementation == "interpret" else len(jax.tree.leaves(totals))
    (out,) = launch_kernel(
        functools.partial(_kernel, blocks),
        (inputs,),
        (shapes,),
        name=job.name,
        backend=plan.backend,
        grid=(blocks.cores, unmasked_blocks, slab.steps),
        semantics=("parallel", "arbitrary", "arbitrary"),
        in_specs=(blocks.input_specs(inputs),),
        out_specs=(blocks.output_specs(shapes),),
        tables=Table(*(jnp.reshape(jnp.int32(x), 1) for x in table)),
        aliases={len(table) + i: i for i in range(overwritten)},
        cost=pl.CostEstimate(2 * logits * products, logits * len(plan.heads), tiling.nbytes(inputs, shapes)),
    )

    def over_blocks(sums: jax.Array) -> jax.Array:
        is_written = jnp.arange(len(sums), dtype=jnp.int32)[:, None, None] < unmasked_blocks
        is_in_slab = jnp.arange(sums.shape[2], dtype=jnp.int32) < slab.stop - slab.start
        return jnp.where(is_written & is_in_slab, sums, 0).sum(0)

    parts = blocks.parts_like if out.parts is None else columns.from_rows(out.parts, blocks.parts_like)
    return out._replace(
        bias_sums=jax.tree.map(over_blocks, out.bias_sums),
        parts=jax.tree.map(lambda x: x[: batch.tokens], parts),
        states=jax.tree.map(lambda x: x[:, : batch.tokens], out.states),
    )
