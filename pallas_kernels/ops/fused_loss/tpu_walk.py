"""The TPU kernel that does a job on a slab of classes.

The grid is (cores, blocks of tokens, tiles of classes), and the cores split the classes. A block of tokens stays in VMEM,
with its state and its hidden states' gradient, while the weights stream past. So the weights are read once for each block,
and the logits reach HBM only if they are to be saved. A step loops over the block's tiles of tokens. Both that loop and
the grid end with the unmasked tokens.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import PyTree

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.fused_loss import projection, tpu_config
from pallas_kernels.ops.fused_loss.plan import Head, Plan
from pallas_kernels.ops.fused_loss.walk import Batch, Job, Start, Tile, Visited
from pallas_kernels.pallas import columns, tiling
from pallas_kernels.pallas.launch import launch as launch_kernel
from pallas_kernels.pallas.loops import clear_from, in_bands, loop, tile_slice


class Slab(NamedTuple):
    """The classes from `start` up to `stop`, over which each core takes `steps` tiles."""

    start: Any
    stop: Any
    steps: Any


class Launch(NamedTuple):
    """What is static in the kernel.

    Attributes:
      tokens: of a block.
      width: the classes of a tile.
      most_steps: what the outputs have room for.
      is_ragged: whether any tile reaches beyond its slab.
      pulls: whether it makes the hidden states' gradient, if that is wanted, or leaves it to a later product.
      loads: whether the logits come from the job's saved ones.
      saves: whether they are saved.
      pieces: in how many steps the gradient of earlier slabs is read and added, so that it needs little VMEM.
    """

    tokens: int
    width: int
    most_steps: int
    is_ragged: bool
    pulls: bool = True
    loads: bool = False
    saves: bool = False
    pieces: int = 0


class Outputs(NamedTuple):
    """As arrays, shapes, block specs or refs. The last three have an entry for each head, which is None if unwanted."""

    hidden_sums: Sequence[Any]
    dz: Sequence[Any]
    bias_sums: Sequence[Any]
    parts: Any
    states: PyTree
    saved: tuple[Any, ...]


class _Inputs(NamedTuple):
    """As arrays, block specs or refs."""

    totals: Sequence[Any]  # The hidden states' gradient from earlier slabs, which the new sums overwrite.
    heads: Sequence[Head]
    columns: Any  # Those of the job's `given` that are float32 columns, side by side.
    lists: PyTree  # The rest of it.
    saved: tuple[Any, ...]


class _Table(NamedTuple):
    """In SMEM, each as an array of one."""

    tiles_of_tokens: Any
    first_tile: Any
    stop: Any
    steps: Any

    def slot(self, core: Index, step: Index) -> jax.Array:
        """The tile's number within the slab."""
        return core * self.steps[0] + step


def _is_column(x: jax.Array) -> bool:
    return x.shape[1] == 1 and x.dtype == jnp.float32


class _Kernel:
    def __init__(self, plan: Plan, job: Job, batch: Batch, launch: Launch) -> None:
        self.plan = plan
        self.job = job
        self.batch = batch
        self.launch = launch
        self.cores = plan.backend.chip.info.num_cores
        # Here a head's `kernel` stands for its `dz`, which whatever product comes later needs.
        self.wanted = [
            x if launch.pulls else Head(None, x.hidden if x.kernel is None else x.kernel, x.bias)
            for x in job.wanted or (Head(),) * len(plan.heads)
        ]
        self.given_columns = jax.tree.map(lambda x: x if _is_column(x) else None, job.given)
        self.parts_like = job.parts_like(len(plan.heads))

        shapes = plan.problem.heads
        dz_bytes = sum(tpu_config.dz_itemsize(plan.problem) for x in self.wanted if x.kernel is not None)
        work = tpu_config.Pass(
            projected=() if launch.loads else shapes,
            pulled=tuple(shape for shape, x in zip(shapes, self.wanted, strict=True) if x.hidden is not None),
            logit_bytes=dz_bytes + 4 * len(shapes) * (launch.loads or launch.saves),
            adds_to_total=launch.pieces > 0,
        )
        self.tiles = tpu_config.tiles_for(plan.problem, work, launch.tokens, plan.config.compute_tokens, launch.width)
        self.blocks = pl.cdiv(batch.tokens, launch.tokens)
        self.tiles_per_block = launch.tokens // self.tiles.height
        self.last_tile = (plan.classes - 1) // launch.width

    # The arrays, and their blocks.

    def inputs(self, totals: Sequence[jax.Array | None] | None) -> _Inputs:
        def used(head: Head, wanted: Head) -> Head:
            return Head(kernel=None if wanted.hidden is None else head.kernel) if self.launch.loads else head

        return _Inputs(
            totals=totals or [None] * len(self.wanted),
            heads=list(map(used, self.batch.heads, self.wanted)),
            columns=columns.side_by_side(self.given_columns),
            lists=jax.tree.map(lambda x: None if _is_column(x) else x, self.job.given),
            saved=self.job.saved if self.launch.loads else (),
        )

    def output_shapes(self) -> Outputs:
        rows = self.blocks * self.launch.tokens
        slots = self.cores * self.launch.most_steps
        classes = slots * self.launch.width

        def shape(is_wanted: object, *sizes: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct | None:
            return None if is_wanted is None else jax.ShapeDtypeStruct(sizes, dtype)

        has_parts = jax.tree.leaves(self.parts_like) or None
        each = list(zip(self.wanted, self.batch.heads, strict=True))
        return Outputs(
            hidden_sums=[shape(x.hidden, self.cores, rows, head.hidden.shape[1]) for x, head in each],
            dz=[shape(x.kernel, rows, classes, dtype=projection.operand_dtype(self.plan)) for x in self.wanted],
            bias_sums=[shape(x.bias, self.blocks, 1, classes) for x in self.wanted],
            parts=shape(
                has_parts, rows // self.tiles.height, slots, columns.height(self.parts_like), self.tiles.height
            ),
            states=jax.tree.map(lambda x: shape(x, self.cores, rows, x.width, dtype=x.dtype), self.job.start),
            saved=tuple(shape(x, self.batch.tokens, classes) for x in self.wanted) if self.launch.saves else (),
        )

    def _tile_number(self, core: Index, step: Index, table: _Table) -> jax.Array:
        """A step beyond the last class stays on the last tile, and is masked."""
        return jnp.minimum(table.first_tile[0] + table.slot(core, step), self.last_tile)

    def specs(self, inputs: _Inputs, outputs: Outputs) -> tuple[_Inputs, Outputs]:
        tokens, width = self.launch.tokens, self.launch.width
        for_tokens = None if self.tiles.token_buffers == 2 else pl.Buffered(1)
        for_weights = None if self.tiles.weight_buffers == 2 else pl.Buffered(1)

        def spec(
            shape: tuple[int | None, ...], index: Callable[..., tuple[Index, ...]], mode: Any = None
        ) -> pl.BlockSpec:
            return pl.BlockSpec(shape, lambda *step: tuple(map(jnp.int32, index(*step))), pipeline_mode=mode)

        def by_tokens(x: jax.Array, mode: Any = None) -> pl.BlockSpec:
            return spec((tokens, x.shape[1]), lambda core, i, j, table: (i, 0), mode)

        def by_core_and_tokens(x: jax.Array, mode: Any = None) -> pl.BlockSpec:
            return spec((None, tokens, x.shape[2]), lambda core, i, j, table: (core, i, 0), mode)

        def in_pieces(x: jax.Array) -> pl.BlockSpec:
            pieces = self.launch.pieces
            shape = None, tokens // pieces, x.shape[2]
            return spec(shape, lambda core, i, j, table: (core, i * pieces + jnp.minimum(j, pieces - 1), 0))

        def of_head(n: int, head: Head) -> Head:
            order = self.plan.heads[n].kernel_order
            size = self.batch.heads[n].hidden.shape[1]
            kernel = spec(
                order(width, size), lambda core, i, j, table: order(self._tile_number(core, j, table), 0), for_weights
            )
            bias = spec((1, width), lambda core, i, j, table: (0, self._tile_number(core, j, table)))
            hidden = None if head.hidden is None else by_tokens(head.hidden, for_tokens)
            return Head(hidden, None if head.kernel is None else kernel, None if head.bias is None else bias)

        def of_saved(x: jax.Array) -> pl.BlockSpec:
            last = (x.shape[1] - 1) // width
            return spec(
                (tokens, width), lambda core, i, j, table: (i, jnp.minimum(self._tile_number(core, j, table), last))
            )

        def of_slab(_: object) -> pl.BlockSpec:
            return spec((tokens, width), lambda core, i, j, table: (i, table.slot(core, j)))

        def of_bias_sums(_: object) -> pl.BlockSpec:
            return spec((None, 1, width), lambda core, i, j, table: (i, 0, table.slot(core, j)))

        def of_parts(x: jax.Array) -> pl.BlockSpec:
            shape = self.tiles_per_block, None, *x.shape[2:]
            return spec(shape, lambda core, i, j, table: (i, table.slot(core, j), 0, 0))

        in_specs = _Inputs(
            totals=jax.tree.map(in_pieces, inputs.totals),
            heads=[of_head(n, head) for n, head in enumerate(inputs.heads)],
            columns=jax.tree.map(by_tokens, inputs.columns),
            lists=jax.tree.map(by_tokens, inputs.lists),
            saved=jax.tree.map(of_saved, inputs.saved),
        )
        out_specs = Outputs(
            hidden_sums=jax.tree.map(functools.partial(by_core_and_tokens, mode=for_tokens), outputs.hidden_sums),
            dz=jax.tree.map(of_slab, outputs.dz),
            bias_sums=jax.tree.map(of_bias_sums, outputs.bias_sums),
            parts=jax.tree.map(of_parts, outputs.parts),
            states=jax.tree.map(by_core_and_tokens, outputs.states),
            saved=jax.tree.map(of_slab, outputs.saved),
        )
        return in_specs, out_specs

    # The body.

    def body(self, table: _Table, inputs: _Inputs, outputs: Outputs) -> None:
        core, block, step = pl.program_id(0), pl.program_id(1), pl.program_id(2)
        first = (table.first_tile[0] + table.slot(core, step)) * self.launch.width
        high = jnp.minimum(first + self.launch.width, table.stop[0])

        @pl.when(step == 0)
        def begin_block() -> None:
            jax.tree.map(_fill, outputs.states, self.job.start)
            jax.tree.map(lambda ref: _fill(ref, Start(0)), outputs.hidden_sums)

        for total, sums in zip(inputs.totals, outputs.hidden_sums, strict=True):
            if total is not None:
                has_earlier_slabs = table.first_tile[0] > 0
                pl.when(has_earlier_slabs & (step < self.launch.pieces))(
                    functools.partial(_add_piece, sums, total, step)
                )
        if self.plan.classes % self.launch.width and jax.tree.leaves(outputs.hidden_sums):
            pl.when(self._tile_number(core, step, table) == self.last_tile)(lambda: self._clear_padding(inputs.heads))
        for ref in jax.tree.leaves(outputs.bias_sums):
            ref[...] = jnp.zeros(ref.shape, jnp.float32)

        unmasked_tiles = jnp.minimum(table.tiles_of_tokens[0] - block * self.tiles_per_block, self.tiles_per_block)
        one_tile = functools.partial(self._one_tile, inputs, outputs, first, high)
        loop(1 if self.tiles_per_block == 1 else unmasked_tiles, one_tile)

    def _clear_padding(self, heads: Sequence[Head]) -> None:
        """The weights beyond the last class may hold NaN, which a `dz` of 0 would not keep out of a sum over classes."""
        real = self.plan.classes % self.launch.width
        for options, head, wanted in zip(self.plan.heads, heads, self.wanted, strict=True):
            if wanted.hidden is not None:
                clear_from(head.kernel, real, options.class_dimension)

    def _one_tile(self, inputs: _Inputs, outputs: Outputs, first: jax.Array, high: jax.Array, i: jax.Array) -> None:
        rows = tile_slice(i, self.tiles.height)
        is_real = None
        if self.launch.is_ragged:
            is_real = lax.broadcasted_iota(jnp.int32, (1, self.launch.width), 1) < high - first
        if self.launch.loads:
            logits = [projection.masked(ref[rows, :], is_real) for ref in inputs.saved]
        else:
            logits = [self._project(n, head, rows, is_real) for n, head in enumerate(inputs.heads)]
        for ref, z in zip(outputs.saved, logits, strict=False):
            ref[rows, :] = z

        packed = None if inputs.columns is None else inputs.columns[rows, :]
        lists, state = jax.tree.map(lambda ref: ref[rows, :], (inputs.lists, outputs.states))
        own_columns = columns.apart(packed, self.given_columns)
        given = jax.tree.map(lambda a, b: b if a is None else a, own_columns, lists, is_leaf=lambda x: x is None)
        visited = self.job.visit(Tile(logits, first, first, high), given, state)

        if outputs.parts is not None:
            outputs.parts[i] = columns.as_rows(visited.parts)
        for ref, x in zip(jax.tree.leaves(outputs.states), jax.tree.leaves(visited.state), strict=True):
            ref[rows, :] = x
        for n, dz in enumerate(visited.dz):
            if dz is not None:
                self._use_gradient(n, inputs.heads[n].kernel, outputs, rows, visited)

    def _over_hidden_size(self, n: int, body: Callable[[pl.Slice, Any], Any], carry: Any) -> Any:
        """Folds `body(part, carry)` over the hidden size: in equal turns of a loop, and then what is left."""
        size = self.batch.heads[n].hidden.shape[1]
        turns = self.tiles.turns
        part = size // turns // 256 * 256
        if turns == 1 or not part:
            return body(pl.ds(0, size), None)
        carry = lax.fori_loop(jnp.int32(0), jnp.int32(size // part), lambda i, x: body(tile_slice(i, part), x), carry)
        return body(pl.ds(size - size % part, size % part), carry) if size % part else carry

    def _project(self, n: int, head: Head, rows: pl.Slice, is_real: jax.Array | None) -> jax.Array:
        options = self.plan.heads[n]

        def add_part(part: pl.Slice, earlier: jax.Array | None) -> jax.Array:
            weights = head.kernel[options.kernel_order(slice(None), part)]
            own = projection.product(self.plan, options, head.hidden[rows, part], weights)
            return own if earlier is None else earlier + own

        product = self._over_hidden_size(n, add_part, jnp.zeros((self.tiles.height, self.launch.width), jnp.float32))
        return projection.logits(self.plan, options, product, None if head.bias is None else head.bias[...], is_real)

    def _use_gradient(self, n: int, kernel: Ref, outputs: Outputs, rows: pl.Slice, visited: Visited) -> None:
        options, dz, sums = self.plan.heads[n], visited.dz[n], outputs.hidden_sums[n]
        assert dz is not None
        operand = dz.astype(projection.operand_dtype(self.plan))
        if outputs.dz[n] is not None:
            outputs.dz[n][rows, :] = operand
        if outputs.bias_sums[n] is not None:
            outputs.bias_sums[n][...] += dz.sum(0, keepdims=True)

        def add_part(part: pl.Slice, _: None) -> None:
            for offset in range(0, part.size, tpu_config.HIDDEN_PIECE):
                start = part.start + offset
                piece = pl.ds(
                    pl.multiple_of(start, 256) if isinstance(start, jax.Array) else start,
                    min(tpu_config.HIDDEN_PIECE, part.size - offset),
                )
                own = projection.hidden_gradient(
                    self.plan, options, operand, kernel[options.kernel_order(slice(None), piece)]
                )
                earlier = sums[rows, piece]
                sums[rows, piece] = (earlier if visited.kept is None else earlier * visited.kept) + own

        if sums is not None:
            self._over_hidden_size(n, add_part, None)


def _fill(ref: Ref, start: Start) -> None:
    def fill(rows: pl.Slice) -> None:
        ref[rows, :] = jnp.full((rows.size, ref.shape[1]), start.value, ref.dtype)

    in_bands(ref, fill)


def _add_piece(sums: Ref, piece: Ref, number: jax.Array) -> None:
    def add(rows: pl.Slice) -> None:
        start = pl.multiple_of(number * piece.shape[0] + rows.start, tiling.SUBLANES)
        sums[pl.ds(start, rows.size), :] += piece[rows, :]

    in_bands(piece, add)


def run(
    plan: Plan, job: Job, batch: Batch, launch: Launch, slab: Slab, totals: Sequence[jax.Array | None] | None
) -> Outputs:
    """The hidden states' sums include the `totals` of earlier slabs. The parts and states are as in `Walked`."""
    kernel = _Kernel(plan, job, batch, launch)
    inputs = kernel.inputs(totals)
    shapes = kernel.output_shapes()
    in_specs, out_specs = kernel.specs(inputs, shapes)
    blocks = pl.cdiv(batch.count, launch.tokens)
    table = _Table(pl.cdiv(batch.count, kernel.tiles.height), slab.start // launch.width, slab.stop, slab.steps)

    logits = batch.tokens * kernel.cores * launch.most_steps * launch.width
    products = sum(x.shape[-1] for x in jax.tree.leaves(([x.hidden for x in inputs.heads], shapes.hidden_sums)))
    # A block of sums is written after its last step, when its total has been read. The interpreter writes at each step.
    overwritten = 0 if plan.backend.implementation == "interpret" else len(jax.tree.leaves(totals))
    (out,) = launch_kernel(
        kernel.body,
        (inputs,),
        (shapes,),
        name=job.name,
        backend=plan.backend,
        grid=(kernel.cores, blocks, slab.steps),
        semantics=("parallel", "arbitrary", "arbitrary"),
        in_specs=(in_specs,),
        out_specs=(out_specs,),
        tables=_Table(*(jnp.reshape(jnp.int32(x), 1) for x in table)),
        aliases={len(table) + i: i for i in range(overwritten)},
        cost=pl.CostEstimate(2 * logits * products, logits * len(plan.heads), tiling.nbytes(inputs, shapes)),
    )

    def over_blocks(sums: jax.Array) -> jax.Array:
        is_written = jnp.arange(len(sums), dtype=jnp.int32)[:, None, None] < blocks
        is_in_slab = jnp.arange(sums.shape[2], dtype=jnp.int32) < slab.stop - slab.start
        return jnp.where(is_written & is_in_slab, sums, 0).sum(0)

    parts = kernel.parts_like if out.parts is None else columns.from_rows(out.parts, kernel.parts_like)
    return out._replace(
        bias_sums=jax.tree.map(over_blocks, out.bias_sums),
        parts=jax.tree.map(lambda x: x[: batch.tokens], parts),
        states=jax.tree.map(lambda x: x[:, : batch.tokens], out.states),
    )
