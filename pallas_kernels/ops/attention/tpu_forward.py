"""The forward kernel on a TPU: FlashAttention's online softmax.

The grid is (example, block of heads, block of queries, key step). The first three axes are independent. The key steps
go through the blocks of keys that the block of queries sees. There are as many as the neediest block of queries takes,
and the others idle for their first steps (see `Blocks.key_block`).

Over the key steps, VMEM keeps the block of queries and its `Softmax` state, so the output is written once:

    m_l_ref    [heads, 2, queries]    m and l. This is the block of the second output, updated in place.
    acc_ref    [heads, V, queries]    Scratch: the output, transposed and not yet divided by l.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.attention import math as tile_math
from pallas_kernels.ops.attention.plan import ForwardOutputs, Operands, Plan
from pallas_kernels.ops.attention.tpu_blocks import BlockIndex, Blocks, Inputs, KeyRanges
from pallas_kernels.ops.attention.tpu_tiles import TileView, for_each_tile, store_by_tiles, zero_by_tiles
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.launch import launch

# The rows of `m_l_ref`.
_M = slice(0, 1)
_L = slice(1, 2)


class _Tables(NamedTuple):
    """What the kernel and its index maps read from SMEM."""

    ranges: KeyRanges
    key_steps: Int[Array, " 1"]


class _Step(NamedTuple):
    block: BlockIndex
    has_work: jax.Array  # False while it idles.


def _locate(
    blocks: Blocks, example: Index, head_block: Index, query_block: Index, key_step: Index, tables: _Tables
) -> _Step:
    """What the grid step with these indices holds and does."""
    steps_left = tables.key_steps[0] - 1 - key_step
    key_block, has_work = blocks.key_block(tables.ranges, example, query_block, steps_left)
    return _Step(BlockIndex(example, head_block, query_block, key_block), has_work)


def _kernel(
    blocks: Blocks, tables: _Tables, refs: Inputs[Ref], sinks_ref: Ref | None, out_ref: Ref, m_l_ref: Ref, acc_ref: Ref
) -> None:
    plan, config = blocks.plan, blocks.config
    example, head_block, query_block, key_step = map(pl.program_id, range(4))
    step = _locate(blocks, example, head_block, query_block, key_step, tables)

    @pl.when(key_step == 0)
    def start_softmax() -> None:
        sinks = None if sinks_ref is None else sinks_ref[...]
        m, l = tile_math.initial_m_and_l(plan, sinks, (config.heads, 1, config.queries))
        m_l_ref[:, _M, :] = m
        m_l_ref[:, _L, :] = l
        zero_by_tiles(plan, acc_ref, axis=2, tile=config.compute_queries)

    def add_tile(view: TileView) -> None:
        tile = view.load(is_forward=True)
        head, queries = view.head, view.queries
        state = tile_math.Softmax(
            m=m_l_ref[head, _M, queries], l=m_l_ref[head, _L, queries], acc=acc_ref[head, :, queries]
        )
        state = tile_math.update_softmax(plan, state, tile)
        m_l_ref[head, _M, queries] = state.m
        m_l_ref[head, _L, queries] = state.l
        acc_ref[head, :, queries] = state.acc

    @pl.when(step.has_work)
    def add_block() -> None:
        for_each_tile(blocks, tables.ranges, refs, step.block, add_tile, is_forward=True)

    def output(head: Index, queries: pl.Slice) -> jax.Array:
        return tile_math.output(l=m_l_ref[head, _L, queries], acc=acc_ref[head, :, queries])

    @pl.when(key_step == tables.key_steps[0] - 1)
    def store_output() -> None:
        store_by_tiles(blocks, out_ref, (config.heads, config.queries, plan.value_size), config.compute_queries, output)


def forward(plan: Plan, operands: Operands, out_dtype: DTypeLike) -> ForwardOutputs:
    """The forward pass, as `vjp.Passes` describes it."""
    config = dataclasses.replace(plan.config, heads=plan.forward_heads)
    blocks = Blocks(dataclasses.replace(plan, config=config), operands)
    inputs = blocks.inputs()
    sinks = None if operands.sinks is None else tiling.padded(operands.sinks[:, None], blocks.padded_queries)
    ranges, _ = blocks.key_ranges()
    tables = _Tables(ranges, key_steps=ranges.most_key_blocks())

    def block_of(*indices_and_tables: Any) -> BlockIndex:
        return _locate(blocks, *indices_and_tables).block

    *leading_axes, query_width = operands.query.shape  # H or N·H, by the layout.
    out_width = query_width // plan.head_size * plan.value_size
    out_shape = jax.ShapeDtypeStruct((*leading_axes, out_width), out_dtype)
    m_l_shape = jax.ShapeDtypeStruct((blocks.batch, plan.heads, 2, blocks.padded_queries), jnp.float32)
    out, m_l = launch(
        functools.partial(_kernel, blocks),
        (inputs, sinks),
        (out_shape, m_l_shape),
        name="attention_forward",
        backend=plan.backend,
        grid=(blocks.batch, plan.heads // config.heads, blocks.query_blocks, tables.key_steps[0]),
        semantics=("parallel", "parallel", "parallel", "arbitrary"),
        in_specs=(blocks.input_specs(block_of, inputs), blocks.spec(block_of, sinks, "heads", None, "queries")),
        out_specs=(
            blocks.query_spec(block_of, plan.value_size),
            blocks.spec(block_of, m_l_shape, "example", "heads", None, "queries"),
        ),
        tables=tables,
        scratch=[pltpu.VMEM((config.heads, plan.value_size, config.queries), jnp.float32)],
        cost=blocks.cost(matmuls=2),
    )
    m, l = jnp.unstack(m_l[..., : plan.length(out)], axis=2)
    return ForwardOutputs(out, m, l)
