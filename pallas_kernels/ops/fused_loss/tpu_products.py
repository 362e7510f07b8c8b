"""The ordinary products that turn one slab's `dz` into gradients on a TPU.

In both, the grid is (blocks of the hidden size, blocks of the result's other axis, blocks of the axis that is summed),
and the cores split the first. A block's float32 sum stays in VMEM. The result overwrites the gradient so far, and
masked tokens are skipped. Neither branches for its first or last step, so the work on the sum overlaps the product.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.fused_loss import projection, tpu_product_config
from pallas_kernels.ops.fused_loss.plan import Plan
from pallas_kernels.ops.fused_loss.tpu_blocks import Slab
from pallas_kernels.ops.fused_loss.walk import Batch
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.launch import for_aliasing, launch
from pallas_kernels.pallas.loops import clear_from, loop, tile_slice


class _Table(NamedTuple):
    """In SMEM, each as an array of one."""

    tokens: Ref  # The unmasked ones.
    first_block: Ref  # The slab's, among all the blocks of classes.

    @classmethod
    def of(cls, batch: Batch, slab: Slab, classes: int) -> "_Table":
        return cls(*(jnp.reshape(jnp.int32(x), 1) for x in (batch.unmasked, slab.start // classes)))


def kernel_gradient(
    plan: Plan, n: int, batch: Batch, dz: jax.Array, slab: Slab, classes: int, into: jax.Array
) -> jax.Array:
    """`into`, with hiddenᵀ · dz for the slab's classes, of which a block has `classes`. `n` is the head's number."""
    options, hidden = plan.heads[n], batch.heads[n].hidden
    height = plan.config.compute_tokens
    tiles = tpu_product_config.for_kernel(plan.problem, hidden.shape[1], classes, height, options.tied)
    across = pl.cdiv(hidden.shape[1], tiles.size)
    block_shape = options.kernel_order(classes, tiles.size)

    def kernel(table: _Table, _: Ref, hidden_ref: Ref, dz_ref: Ref, out_ref: Ref, sum_ref: Ref) -> None:
        of_classes, step = pl.program_id(1), pl.program_id(2)
        real_classes = plan.classes - (table.first_block[0] + of_classes) * classes

        def add(tokens: pl.Slice, is_first: jax.Array, rows: int) -> None:
            def add_rows(i: jax.Array) -> None:
                part = tile_slice(i, rows)
                own_classes, own_size = options.kernel_order(part, slice(None))
                own = projection.kernel_gradient(
                    plan, options, hidden_ref[tokens, own_size], dz_ref[tokens, own_classes]
                )
                total = jnp.where(is_first, 0, sum_ref[part, :]) + own
                sum_ref[part, :] = total
                if plan.classes % classes:  # No `dz` may have been written for the padding.
                    index = lax.broadcasted_iota(jnp.int32, total.shape, options.class_dimension)
                    total = jnp.where(index < real_classes - part.start * options.tied, total, 0)
                out_ref[part, :] = total.astype(out_ref.dtype)

            loop(block_shape[0] // rows, add_rows)

        # The unmasked tokens are taken in as few products as will do, since each loads and stores the sum.
        unmasked = jnp.minimum(table.tokens[0] - step * tiles.tokens, tiles.tokens)
        unmasked = pl.cdiv(unmasked, jnp.int32(height)) * height
        done = jnp.int32(0)
        for depth, rows in tiles.products(height):

            def add_run(i: jax.Array, depth: int = depth, rows: int = rows) -> None:
                add(tile_slice(i, depth), (step == 0) & (i == 0), rows)

            runs = lax.div(unmasked, jnp.int32(depth))
            loop(runs, add_run, start=lax.div(done, jnp.int32(depth)))
            done = runs * depth

    def out_index(of_size: Index, of_classes: Index, _: Index, table: _Table) -> tuple[Index, Index]:
        return options.kernel_order(table.first_block[0] + of_classes, of_size)

    overwritten = for_aliasing(into, block_shape, plan.backend)
    (gradient,) = launch(
        kernel,
        (overwritten, hidden, dz),
        (overwritten,),
        name="fused_loss_dkernel",
        backend=plan.backend,
        grid=(across, slab.blocks(classes), batch.unmasked_tiles(tiles.tokens)),
        semantics=("parallel", "arbitrary", "arbitrary"),
        in_specs=(
            pl.BlockSpec(memory_space=pl.ANY),  # It is never read.
            pl.BlockSpec((tiles.tokens, tiles.size), lambda size, _, tokens, table: (tokens, size)),
            pl.BlockSpec((tiles.tokens, classes), lambda _, classes, tokens, table: (tokens, classes)),
        ),
        out_specs=(pl.BlockSpec(block_shape, out_index),),
        scratch=(pltpu.VMEM(block_shape, jnp.float32),),
        tables=_Table.of(batch, slab, classes),
        aliases={len(_Table._fields): 0},
        cost=pl.CostEstimate(2 * dz.size * hidden.shape[1], 0, tiling.nbytes(hidden, dz)),
    )
    return gradient[: into.shape[0], : into.shape[1]]


def hidden_gradient(
    plan: Plan, n: int, batch: Batch, dz: jax.Array, slab: Slab, classes: int, total: jax.Array
) -> jax.Array:
    """`total`, with dz · kernelᵀ added to its first share. Before the very first slab it may hold anything."""
    options, weights, shape = plan.heads[n], batch.heads[n].kernel, plan.problem.heads[n]
    tiles = tpu_product_config.for_hidden(
        plan.problem, shape.size, shape.kernel_itemsize, classes, plan.config.compute_tokens
    )
    across = pl.cdiv(shape.size, tiles.size)

    def kernel(table: _Table, total_ref: Ref, dz_ref: Ref, weights_ref: Ref, sum_ref: Ref) -> None:
        of_tokens, step = pl.program_id(1), pl.program_id(2)

        if real := plan.classes % classes:  # Either operand may hold NaN beyond the last class.

            @pl.when(table.first_block[0] + step == plan.classes // classes)
            def clear_padding() -> None:
                clear_from(dz_ref, real, axis=1)
                clear_from(weights_ref, real, axis=options.class_dimension)

        def add_rows(i: jax.Array) -> None:
            rows = tile_slice(i, tiles.rows)
            of_earlier_slabs = jnp.where(table.first_block[0] == 0, 0, total_ref[rows, :])
            earlier = jnp.where(step == 0, of_earlier_slabs, sum_ref[rows, :])
            sum_ref[rows, :] = earlier + projection.hidden_gradient(plan, options, dz_ref[rows, :], weights_ref[...])

        unmasked = jnp.minimum(table.tokens[0] - of_tokens * tiles.tokens, tiles.tokens)
        loop(pl.cdiv(unmasked, jnp.int32(tiles.rows)), add_rows)

    def weights_index(of_size: Index, _: Index, of_classes: Index, table: _Table) -> tuple[Index, Index]:
        return options.kernel_order(table.first_block[0] + of_classes, of_size)

    sum_spec = pl.BlockSpec((None, tiles.tokens, tiles.size), lambda size, tokens, *_: (jnp.int32(0), tokens, size))
    overwritten = for_aliasing(total, (1, tiles.tokens, tiles.size), plan.backend)
    (gradient,) = launch(
        kernel,
        (overwritten, dz, weights),
        (overwritten,),
        name="fused_loss_dhidden",
        backend=plan.backend,
        grid=(across, batch.unmasked_tiles(tiles.tokens), slab.blocks(classes)),
        semantics=("parallel", "arbitrary", "arbitrary"),
        in_specs=(
            sum_spec,
            pl.BlockSpec((tiles.tokens, classes), lambda _, tokens, classes, table: (tokens, classes)),
            pl.BlockSpec(options.kernel_order(classes, tiles.size), weights_index),
        ),
        out_specs=(sum_spec,),
        tables=_Table.of(batch, slab, classes),
        aliases={len(_Table._fields): 0},
        cost=pl.CostEstimate(2 * dz.size * shape.size, 0, tiling.nbytes(total, total, dz)),
    )
    return gradient[:, : total.shape[1], : shape.size]
