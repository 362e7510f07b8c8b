"""The backward kernel on a TPU: dQ, dK and dV from one pass over the scores.

dQ is a sum over keys, while dK and dV are sums over queries and over the heads of a group, so no order of the grid
finishes all three block by block. The kernel goes through the blocks as the forward kernel does, keys innermost, which
finishes dQ. Meanwhile it keeps dK and dV in VMEM for all of its keys.

Spans. The keys whose dK and dV fit in VMEM are a span (`config.span`, a whole number of blocks). Longer inputs take
one call of the kernel for each span. Each call gives its own keys' dK and dV, and adds to a float32 dQ in place.

The grid, from the outside in:

    0  example      independent
    1  kv_block     independent: a block of key heads
    2  head_block   the blocks of query heads that read those key heads       summed into dK and dV
    3  query_step   the example's blocks of queries that see the span         summed into dK and dV
    4  key_step     the span's blocks of keys that those queries see          summed into dQ

The float32 scratch buffers:

    acc.dq   [heads, H, queries]    one block of dQ, transposed    zeroed before axis 4, and stored after it
    acc.dk   [kv_heads, span, H]    the whole span's dK            zeroed before axes 2 to 4, and stored after them
    acc.dv   [kv_heads, span, V]    the whole span's dV            likewise

Idle steps. A grid is a box, so axes 3 and 4 are as long as the neediest example and the neediest block of queries make
them. The others have steps to spare, in which they compute nothing and repeat a block's index, so nothing is copied.
A block of queries idles before its work, holding its first block of keys. An example idles after its work, holding its
last blocks. Take a causal call of several spans, whose first has three blocks of keys, and two examples whose lengths
are three blocks and two. Its steps hold these (queries, keys), where * marks an idle step:

                   first example               second example
    key_step       0       1       2           0       1       2
    query_step 0   (0,0)*  (0,0)*  (0,0)       (0,0)*  (0,0)*  (0,0)
    query_step 1   (1,0)*  (1,0)   (1,1)       (1,0)*  (1,0)   (1,1)
    query_step 2   (2,0)   (2,1)   (2,2)       (1,1)*  (1,1)*  (1,1)*

With only one span no example finishes early: every block of queries is visited, because
nothing else would write its dQ.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.core.types import Index, Ref, Shape
from pallas_kernels.ops.attention import math as tile_math
from pallas_kernels.ops.attention import tpu_bias
from pallas_kernels.ops.attention.math import Statistics
from pallas_kernels.ops.attention.plan import Gradients, Operands, Plan
from pallas_kernels.ops.attention.tpu_blocks import BlockIndex, Blocks, Inputs, KeyRanges
from pallas_kernels.ops.attention.tpu_tiles import TileView, for_each_tile, store_by_tiles, zero_by_tiles
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.launch import launch


class _Tables(NamedTuple):
    """What the kernel and its index maps read from SMEM, for one span."""

    ranges: KeyRanges
    first_query_block: Int[Array, "#B"]  # Of those that each example visits. One entry serves all, if they agree.
    last_query_block: Int[Array, "#B"]
    key_steps: Int[Array, " 1"]
    span_start: Int[Array, " 1"]  # The position of the span's first key.


class _GridIndex(NamedTuple):
    example: Index
    kv_block: Index
    head_block: Index  # Among the query heads that share `kv_block`.
    query_step: Index
    key_step: Index


class _Step(NamedTuple):
    block: BlockIndex
    has_queries: jax.Array  # False once the example has finished its last block of queries.
    has_work: jax.Array  # False in both kinds of idle step.


def _locate(blocks: Blocks, tables: _Tables, at: _GridIndex) -> _Step:
    """What a grid step holds and does."""
    example = blocks.example_entry(at.example)
    last_query_block = tables.last_query_block[example]
    next_query_block = tables.first_query_block[example] + at.query_step
    has_queries = next_query_block <= last_query_block
    query_block = jnp.minimum(next_query_block, last_query_block)

    # A finished example stays on its last key step.
    steps_left = jnp.where(has_queries, tables.key_steps[0] - 1 - at.key_step, jnp.int32(0))
    key_block, has_keys = blocks.key_block(tables.ranges, at.example, query_block, steps_left)

    among_all_heads = at.kv_block * blocks.head_blocks_per_kv_block + at.head_block
    return _Step(BlockIndex(at.example, among_all_heads, query_block, key_block), has_queries, has_queries & has_keys)


def _kernel(
    blocks: Blocks,
    tables: _Tables,
    refs: Inputs[Ref],
    statistics_ref: Ref,
    d_out_ref: Ref,
    earlier_dq_ref: Ref | None,
    out: Gradients[Ref],
    acc: Gradients[Ref],
) -> None:
    plan, config = blocks.plan, blocks.config
    at = _GridIndex(*map(pl.program_id, range(5)))
    grid = _GridIndex(*map(pl.num_programs, range(5)))
    step = _locate(blocks, tables, at)

    starts_dq = at.key_step == 0
    ends_dq = at.key_step == grid.key_step - 1
    starts_dk_dv = (at.head_block == 0) & (at.query_step == 0) & starts_dq
    ends_dk_dv = (at.head_block == grid.head_block - 1) & (at.query_step == grid.query_step - 1) & ends_dq

    @pl.when(starts_dk_dv)
    def zero_dk_dv() -> None:
        zero_by_tiles(plan, acc.dk, axis=1, tile=config.compute_keys)
        zero_by_tiles(plan, acc.dv, axis=1, tile=config.compute_keys)

    @pl.when(starts_dq)
    def zero_dq() -> None:
        zero_by_tiles(plan, acc.dq, axis=2, tile=config.compute_queries)

    def add_tile(view: TileView) -> None:
        tile = view.load()
        d_out = view.load_query_rows(d_out_ref, plan.value_size)
        statistics = Statistics.unpack(statistics_ref[view.head, :, view.queries])
        p, ds = tile_math.score_gradient(plan, tile, statistics, d_out)
        share = tile_math.gradients(plan, tile, p, ds, d_out)

        first_key_in_span = pl.multiple_of(view.first_key - tables.span_start[0], config.compute_keys)
        keys_in_span = pl.ds(first_key_in_span, config.compute_keys)
        acc.dq[view.head, :, view.queries] += share.dq
        acc.dk[view.kv_head, keys_in_span, :] += share.dk
        acc.dv[view.kv_head, keys_in_span, :] += share.dv

    @pl.when(step.has_work)
    def add_block() -> None:
        for_each_tile(blocks, tables.ranges, refs, step.block, add_tile)

    # The scores are scale·Q·K, so dQ and dK lack that factor, which is applied once as they are stored.
    def dq(head: Index, queries: pl.Slice) -> jax.Array:
        return (acc.dq[head, :, queries] * plan.scale).T

    # A finished example still holds its last block of dQ, which the zeroed accumulator must not overwrite.
    @pl.when(ends_dq & step.has_queries)
    def store_dq() -> None:
        shape = (config.heads, config.queries, plan.head_size)
        store_by_tiles(blocks, out.dq, shape, config.compute_queries, dq, added=earlier_dq_ref)

    @pl.when(ends_dk_dv)
    def store_dk_dv() -> None:
        tile = config.compute_keys
        store_by_tiles(blocks, out.dk, acc.dk.shape, tile, lambda head, keys: acc.dk[head, keys, :] * plan.scale)
        store_by_tiles(blocks, out.dv, acc.dv.shape, tile, lambda head, keys: acc.dv[head, keys, :])


def backward(
    plan: Plan, operands: Operands, statistics: Statistics, d_out: jax.Array, dtypes: Gradients[DTypeLike | None]
) -> Gradients[jax.Array | None]:
    """The backward pass, as `vjp.Passes` describes it."""
    packed = statistics.packed()
    dq = dk = dv = d_bias = None
    if dtypes.dq is not None or dtypes.dk is not None or dtypes.dv is not None:
        # The kernel always gives all three.
        out_dtypes = Gradients(
            dq=operands.query.dtype if dtypes.dq is None else dtypes.dq,
            dk=operands.key.dtype if dtypes.dk is None else dtypes.dk,
            dv=operands.value.dtype if dtypes.dv is None else dtypes.dv,
        )
        found = _all_spans(plan, out_dtypes, operands, packed, d_out)
        dq, dk, dv = found.dq, found.dk, found.dv
    if dtypes.d_bias is not None:
        d_bias = tpu_bias.bias_gradient(plan, operands, packed, d_out)
    return Gradients(dq, dk, dv, d_bias)


def _all_spans(
    plan: Plan, dtypes: Gradients[DTypeLike], operands: Operands, statistics: Float[Array, "B N 3 T"], d_out: jax.Array
) -> Gradients[jax.Array]:
    """dQ, dK and dV in `dtypes`, except that dQ is float32 if there are several spans."""
    queries = plan.length(operands.query)
    keys = plan.length(operands.key)
    if keys <= plan.config.span:
        return _one_span(plan, dtypes, operands, statistics, d_out, earlier_dq=None, span_start=jnp.int32(0))

    # dQ is padded to whole blocks, because the strict interpreter cannot alias a ragged array.
    dq_shape = _with_length(plan, operands.query.shape, tiling.round_up(queries, plan.config.queries))
    dq = jnp.zeros_like(operands.query, jnp.float32, dq_shape)
    dk_spans = []
    dv_spans = []
    for start in range(0, keys, plan.config.span):
        dq, dk, dv, _ = _one_span(plan, dtypes, operands, statistics, d_out, earlier_dq=dq, span_start=jnp.int32(start))
        dk_spans.append(dk)
        dv_spans.append(dv)

    axis = plan.sequence_axis
    return Gradients(
        dq=lax.slice_in_dim(dq, 0, queries, axis=axis),
        dk=lax.slice_in_dim(jnp.concatenate(dk_spans, axis), 0, keys, axis=axis),
        dv=lax.slice_in_dim(jnp.concatenate(dv_spans, axis), 0, keys, axis=axis),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))  # `span_start` is traced, so that all spans share one kernel.
def _one_span(
    plan: Plan,
    dtypes: Gradients[DTypeLike],
    operands: Operands,
    statistics: Float[Array, "B N 3 T"],
    d_out: jax.Array,
    earlier_dq: jax.Array | None,
    span_start: Int[Array, ""],
) -> Gradients[jax.Array]:
    """One call of the kernel: the span's dK and dV, and its share of dQ added to `earlier_dq`, if there is one."""
    blocks = Blocks(plan, operands)
    config = plan.config
    tables = _tables(blocks, span_start, visits_all_queries=earlier_dq is None)
    query_steps = jnp.max(tables.last_query_block - tables.first_query_block) + 1
    grid = _GridIndex(
        example=blocks.batch,
        kv_block=plan.kv_heads // blocks.kv_heads_per_block,
        head_block=blocks.head_blocks_per_kv_block,
        query_step=query_steps,
        key_step=tables.key_steps[0],
    )

    def block_of(*indices_and_tables: Any) -> BlockIndex:
        *indices, tables = indices_and_tables
        return _locate(blocks, tables, _GridIndex(*indices)).block

    def whole_span_of(*indices_and_tables: Any) -> BlockIndex:
        """This call's dK and dV are one block long, so they stay in VMEM until the key heads change."""
        return block_of(*indices_and_tables)._replace(keys=jnp.int32(0))

    dq_spec = blocks.query_spec(block_of, plan.head_size)
    shared_inputs = blocks.inputs()
    statistics = tiling.padded(statistics, blocks.padded_queries)
    inputs = (shared_inputs, statistics, d_out, earlier_dq)
    in_specs = (
        blocks.input_specs(block_of, shared_inputs),
        blocks.spec(block_of, statistics, "example", "heads", None, "queries"),
        blocks.query_spec(block_of, plan.value_size),
        None if earlier_dq is None else dq_spec,
    )

    span_keys = min(plan.length(operands.key), config.span)
    outputs = Gradients(
        dq=jax.ShapeDtypeStruct(operands.query.shape, dtypes.dq) if earlier_dq is None else earlier_dq,
        dk=jax.ShapeDtypeStruct(_with_length(plan, operands.key.shape, span_keys), dtypes.dk),
        dv=jax.ShapeDtypeStruct(_with_length(plan, operands.value.shape, span_keys), dtypes.dv),
    )
    out_specs = Gradients(
        dq=dq_spec,
        dk=blocks.key_spec(whole_span_of, plan.head_size, config.span),
        dv=blocks.key_spec(whole_span_of, plan.value_size, config.span),
    )
    accumulators = Gradients(
        dq=pltpu.VMEM((config.heads, plan.head_size, config.queries), jnp.float32),
        dk=pltpu.VMEM((blocks.kv_heads_per_block, config.span, plan.head_size), jnp.float32),
        dv=pltpu.VMEM((blocks.kv_heads_per_block, config.span, plan.value_size), jnp.float32),
    )
    # dQ, the first output, overwrites `earlier_dq`, the last input. So the blocks that are not visited keep their sums.
    last_input = len(jax.tree.leaves((tables, inputs))) - 1
    (gradients,) = launch(
        functools.partial(_kernel, blocks),
        inputs,
        [outputs],
        name="attention_backward",
        backend=plan.backend,
        grid=tuple(grid),
        semantics=("parallel", "parallel", "arbitrary", "arbitrary", "arbitrary"),
        in_specs=in_specs,
        out_specs=[out_specs],
        tables=tables,
        scratch=[accumulators],
        aliases={} if earlier_dq is None else {last_input: 0},
        cost=blocks.cost(matmuls=5),
    )
    return gradients


def _tables(blocks: Blocks, span_start: Int[Array, ""], visits_all_queries: bool) -> _Tables:
    """An example visits its blocks of queries from the first to the last that sees the span; block 0 if none does."""
    ranges, sees_span = blocks.key_ranges(span_start, span_start + blocks.config.span)
    is_visited = sees_span | visits_all_queries
    query_block = jnp.arange(blocks.query_blocks, dtype=jnp.int32)
    return _Tables(
        ranges,
        first_query_block=jnp.argmax(is_visited, axis=1).astype(jnp.int32),
        last_query_block=jnp.where(is_visited, query_block, 0).max(axis=1),
        key_steps=ranges.most_key_blocks(),
        span_start=span_start[None],
    )


def _with_length(plan: Plan, shape: Shape, length: int) -> Shape:
    """A shape in the plan's layout, with another number of tokens."""
    return tuple(length if axis == plan.sequence_axis else size for axis, size in enumerate(shape))
