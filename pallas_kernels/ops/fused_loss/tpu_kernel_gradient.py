"""One slab's columns of a kernel's gradient on a TPU: hiddenᵀ · dz.

The grid is (blocks of the gradient, blocks of tokens). A block's float32 sum stays in VMEM while the unmasked tokens
stream past. It is written straight into the whole gradient, which is the kernel's aliased output.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.fused_loss import projection, tpu_config
from pallas_kernels.ops.fused_loss.plan import Plan
from pallas_kernels.ops.fused_loss.tpu_walk import Slab
from pallas_kernels.ops.fused_loss.walk import Batch
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.launch import launch
from pallas_kernels.pallas.loops import loop, tile_slice


class _Table(NamedTuple):
    """In SMEM, each as an array of one."""

    tiles_of_tokens: Ref
    first_block: Ref  # The slab's, among the gradient's blocks of classes.


def run(plan: Plan, n: int, batch: Batch, dz: jax.Array, slab: Slab, into: jax.Array) -> jax.Array:
    """`into`, with the slab's columns written, for head number `n`."""
    options, hidden = plan.heads[n], batch.heads[n].hidden
    height = plan.config.compute_tokens
    width = tpu_config.kernel_gradient_width(plan.problem, plan.config)
    tiles = tpu_config.kernel_gradient_tiles(plan.problem, plan.problem.heads[n], width, height)
    tiles_per_block = tiles.tokens // height
    across = pl.cdiv(hidden.shape[1], tiles.size)
    block_shape = options.kernel_order(tiles.classes, tiles.size)

    def place(i: Index) -> tuple[jax.Array, jax.Array]:
        """Among the slab's blocks of classes, and among those of the hidden size."""
        return lax.div(i, jnp.int32(across)), lax.rem(i, jnp.int32(across))

    def kernel(table: _Table, _: Ref, hidden_ref: Ref, dz_ref: Ref, out_ref: Ref, sum_ref: Ref) -> None:
        step = pl.program_id(1)
        first_class = (table.first_block[0] + place(pl.program_id(0))[0]) * tiles.classes

        def add(rows: pl.Slice, is_first: jax.Array) -> None:
            """With no branch for the first and the last tokens, all of this overlaps the product."""

            def add_part(i: jax.Array) -> None:
                part = tile_slice(i, tiles.part)
                own = projection.kernel_gradient(plan, options, hidden_ref[rows, :], dz_ref[rows, part])
                where = options.kernel_order(part, slice(None))
                total = jnp.where(is_first, 0, sum_ref[where]) + own
                sum_ref[where] = total
                if plan.classes % tiles.classes:  # No `dz` may have been written for the padding.
                    index = lax.broadcasted_iota(jnp.int32, total.shape, options.class_dimension)
                    total = jnp.where(index < plan.classes - first_class - part.start, total, 0)
                out_ref[where] = total.astype(out_ref.dtype)

            loop(tiles.classes // tiles.part, add_part)

        unmasked_tiles = table.tiles_of_tokens[0] - step * tiles_per_block
        if tiles_per_block == 1:
            add(pl.ds(0, height), step == 0)
            return

        @pl.when(unmasked_tiles >= tiles_per_block)
        def whole_block() -> None:
            add(pl.ds(0, tiles.tokens), step == 0)

        @pl.when(unmasked_tiles < tiles_per_block)
        def last_tiles() -> None:
            loop(unmasked_tiles, lambda i: add(tile_slice(i, height), (step == 0) & (i == 0)))

    def out_index(i: Index, _: Index, table: _Table) -> tuple[jax.Array, jax.Array]:
        of_classes, of_size = place(i)
        return options.kernel_order(table.first_block[0] + of_classes, of_size)

    out_spec = pl.BlockSpec(block_shape, out_index)
    # `into` is never read. The interpreter pads each array to its blocks, and must pad both ends of an alias alike.
    into_spec = out_spec if plan.backend.implementation == "interpret" else pl.BlockSpec(memory_space=pl.ANY)
    table = _Table(pl.cdiv(batch.count, height), slab.start // tiles.classes)
    (gradient,) = launch(
        kernel,
        (into, hidden, dz),
        (into,),
        name="fused_loss_dkernel",
        backend=plan.backend,
        grid=(pl.cdiv(slab.stop - slab.start, tiles.classes) * across, pl.cdiv(batch.count, tiles.tokens)),
        semantics=("parallel", "arbitrary"),
        in_specs=(
            into_spec,
            pl.BlockSpec((tiles.tokens, tiles.size), lambda i, j, _: (j, place(i)[1])),
            pl.BlockSpec((tiles.tokens, tiles.classes), lambda i, j, _: (j, place(i)[0])),
        ),
        out_specs=(out_spec,),
        scratch=(pltpu.VMEM(block_shape, jnp.float32),),
        tables=_Table(*(jnp.reshape(jnp.int32(x), 1) for x in table)),
        aliases={len(table): 0},
        cost=pl.CostEstimate(2 * dz.size * hidden.shape[1], 0, tiling.nbytes(hidden, dz)),
    )
    return gradient
