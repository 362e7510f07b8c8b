"""The arrays of the TPU kernel in `tpu_walk.py`, and the block of each that a step holds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.fused_loss import projection, tpu_config
from pallas_kernels.ops.fused_loss.plan import Head, Plan
from pallas_kernels.ops.fused_loss.walk import Batch, Job
from pallas_kernels.pallas import columns


class Slab(NamedTuple):
    """The classes from `start` up to `stop`, over which each core takes `steps` tiles."""

    start: Index
    stop: Index
    steps: Index

    def blocks(self, width: int) -> Index:
        """How many blocks of this many classes cover it."""
        return (self.stop - self.start + width - 1) // width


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
    """As arrays, shapes, block specs or refs. The first three have an entry for each head, None if unwanted."""

    hidden_sums: Sequence[Any]
    dz: Sequence[Any]
    bias_sums: Sequence[Any]
    parts: Any
    states: PyTree
    saved: tuple[Any, ...]


class Inputs(NamedTuple):
    """As arrays, block specs or refs."""

    totals: Sequence[Any]  # The hidden states' gradient from earlier slabs, which the new sums overwrite.
    heads: Sequence[Head]
    columns: Any  # Those of the job's `given` that are float32 columns, side by side.
    lists: PyTree  # The rest of it.
    saved: tuple[Any, ...]


class Table(NamedTuple):
    """In SMEM, each as an array of one."""

    tiles_of_tokens: Ref  # Those that hold unmasked ones.
    first_tile: Ref  # The slab's, among all the tiles of classes.
    stop: Ref
    steps: Ref


class Step(NamedTuple):
    """A place in the grid."""

    core: jax.Array
    block: jax.Array  # Of tokens.
    number: jax.Array  # Among this core's steps over the slab.
    table: Table

    @property
    def slot(self) -> jax.Array:
        """The tile's number within the slab."""
        return self.core * self.table.steps[0] + self.number

    @property
    def tile(self) -> jax.Array:
        """Its number among all. This may lie beyond the slab or the last class, and is then masked."""
        return self.table.first_tile[0] + self.slot


def _is_column(x: jax.Array) -> bool:
    return x.shape[1] == 1 and x.dtype == jnp.float32


def _spec(shape: tuple[int | None, ...], index: Callable[[Step], tuple[Any, ...]], buffers: int = 2) -> pl.BlockSpec:
    mode = None if buffers == 2 else pl.Buffered(buffers)
    return pl.BlockSpec(shape, lambda *step: tuple(map(jnp.int32, index(Step(*step)))), pipeline_mode=mode)


class Blocks:
    """Of one launch.

    Attributes:
      wanted: for each head, which of the hidden states' sums, `dz` and the bias's sums are made. `dz` is in the
        place of the kernel.
      tiles: the sizes, and how VMEM is used.
      count: the blocks of tokens.
    """

    def __init__(self, plan: Plan, job: Job, batch: Batch, launch: Launch) -> None:
        self.plan = plan
        self.job = job
        self.batch = batch
        self.launch = launch
        self.cores = plan.backend.chip.info.num_cores
        self.wanted = list(job.wanted) or [Head()] * len(plan.heads)
        if not launch.pulls:  # A later product needs `dz` for either gradient.
            self.wanted = [Head(None, x.hidden if x.kernel is None else x.kernel, x.bias) for x in self.wanted]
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
        self.count = pl.cdiv(batch.tokens, launch.tokens)
        self.tiles_per_block = launch.tokens // self.tiles.height
        self.last_tile = (plan.classes - 1) // launch.width

    def inputs(self, totals: Sequence[jax.Array | None] | None) -> Inputs:
        def used(head: Head, wanted: Head) -> Head:
            return Head(kernel=None if wanted.hidden is None else head.kernel) if self.launch.loads else head

        return Inputs(
            totals=totals or [None] * len(self.wanted),
            heads=list(map(used, self.batch.heads, self.wanted)),
            columns=columns.side_by_side(self.given_columns),
            lists=jax.tree.map(lambda x: None if _is_column(x) else x, self.job.given),
            saved=self.job.saved if self.launch.loads else (),
        )

    def output_shapes(self) -> Outputs:
        height = self.tiles.height
        rows = self.count * self.launch.tokens
        slots = self.cores * self.launch.most_steps
        classes = slots * self.launch.width

        def shape(*sizes: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(sizes, dtype)

        each = zip(self.wanted, self.plan.problem.heads, strict=True)
        dz = shape(rows, classes, dtype=projection.operand_dtype(self.plan))
        parts = shape(rows // height, slots, columns.height(self.parts_like), height)
        return Outputs(
            hidden_sums=[None if x.hidden is None else shape(self.cores, rows, head.size) for x, head in each],
            dz=[None if x.kernel is None else dz for x in self.wanted],
            bias_sums=[None if x.bias is None else shape(self.count, 1, classes) for x in self.wanted],
            parts=parts if parts.size else None,
            states=jax.tree.map(lambda x: shape(self.cores, rows, x.width, dtype=x.dtype), self.job.start),
            saved=(shape(self.batch.tokens, classes),) * len(self.wanted) if self.launch.saves else (),
        )

    def input_specs(self, inputs: Inputs) -> Inputs:
        tokens, width, pieces = self.launch.tokens, self.launch.width, self.launch.pieces

        def by_tokens(x: jax.Array, buffers: int = 2) -> pl.BlockSpec:
            return _spec((tokens, x.shape[1]), lambda step: (step.block, 0), buffers)

        def piece_of_total(x: jax.Array) -> pl.BlockSpec:
            def index(step: Step) -> tuple[Index, ...]:
                return step.core, step.block * pieces + jnp.minimum(step.number, pieces - 1), 0

            return _spec((None, tokens // pieces, x.shape[2]), index)

        def tile(step: Step) -> jax.Array:
            return jnp.minimum(step.tile, self.last_tile)

        def of_head(n: int, head: Head) -> Head:
            order = self.plan.heads[n].kernel_order
            size = self.plan.problem.heads[n].size
            kernel = _spec(order(width, size), lambda step: order(tile(step), 0), self.tiles.weight_buffers)
            return Head(
                hidden=None if head.hidden is None else by_tokens(head.hidden, self.tiles.token_buffers),
                kernel=None if head.kernel is None else kernel,
                bias=None if head.bias is None else _spec((1, width), lambda step: (0, tile(step))),
            )

        def of_saved(x: jax.Array) -> pl.BlockSpec:
            last = (x.shape[1] - 1) // width
            return _spec((tokens, width), lambda step: (step.block, jnp.minimum(step.tile, last)))

        return Inputs(
            totals=jax.tree.map(piece_of_total, inputs.totals),
            heads=[of_head(n, head) for n, head in enumerate(inputs.heads)],
            columns=jax.tree.map(by_tokens, inputs.columns),
            lists=jax.tree.map(by_tokens, inputs.lists),
            saved=jax.tree.map(of_saved, inputs.saved),
        )

    def output_specs(self, outputs: Outputs) -> Outputs:
        tokens, width = self.launch.tokens, self.launch.width

        def of_each_core(x: jax.Array, buffers: int = 2) -> pl.BlockSpec:
            return _spec((None, tokens, x.shape[2]), lambda step: (step.core, step.block, 0), buffers)

        def of_parts(x: jax.Array) -> pl.BlockSpec:
            return _spec((self.tiles_per_block, None, *x.shape[2:]), lambda step: (step.block, step.slot, 0, 0))

        of_logits = _spec((tokens, width), lambda step: (step.block, step.slot))
        of_bias_sums = _spec((None, 1, width), lambda step: (step.block, 0, step.slot))
        return Outputs(
            hidden_sums=jax.tree.map(
                functools.partial(of_each_core, buffers=self.tiles.token_buffers), outputs.hidden_sums
            ),
            dz=jax.tree.map(lambda _: of_logits, outputs.dz),
            bias_sums=jax.tree.map(lambda _: of_bias_sums, outputs.bias_sums),
            parts=jax.tree.map(of_parts, outputs.parts),
            states=jax.tree.map(of_each_core, outputs.states),
            saved=jax.tree.map(lambda _: of_logits, outputs.saved),
        )
