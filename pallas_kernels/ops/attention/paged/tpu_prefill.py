"""The TPU kernel for many queries, and for `invariant=True`: training's tiles and maths, on a stream of pages.

`tpu_pages.py` has the grid. VMEM keeps a step's queries, and their `Softmax` state:

    m_ref, l_ref    [heads, 1, queries]
    acc_ref         [heads, V, queries]
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.attention import masks
from pallas_kernels.ops.attention import math as tile_math
from pallas_kernels.ops.attention.paged import tpu_pages
from pallas_kernels.ops.attention.paged.cache import KEY, VALUE, halves
from pallas_kernels.ops.attention.paged.plan import Queries
from pallas_kernels.ops.attention.paged.tpu_pages import Block, Stream, Walk
from pallas_kernels.ops.attention.plan import Plan
from pallas_kernels.ops.attention.tpu_tiles import transposed
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.loops import fold, loop, tile_slice


class _Inputs(NamedTuple):
    query: Ref  # [heads, queries, H]
    intervals: Ref  # [2, queries]
    sinks: Ref | None  # [heads, 1, queries]


def _heads_per_turn(plan: Plan) -> int:
    """As in training, several share the cost of filling and draining the units."""
    config = plan.config
    if plan.backend.implementation == "interpret" or plan.policy.dot != "bf16":
        return 1
    registers = config.compute_keys * (config.compute_queries * (2 if plan.soft_cap else 1) + 2 * plan.head_size)
    return math.gcd(config.heads, tiling.floor_power_of_two(2**21 // registers))


def _keys_and_values(plan: Plan, block: Block, head: Index, keys: pl.Slice) -> tuple[jax.Array, jax.Array]:
    key, value = halves(block.rows[head, keys, :], plan.head_size)
    if block.scales is None:
        return key, value
    key_scale, value_scale = (transposed(block.scales[head, i : i + 1, keys]) for i in (KEY, VALUE))
    return key.astype(jnp.float32) * key_scale, value.astype(jnp.float32) * value_scale


def _kernel(plan: Plan, stream: Stream, refs: _Inputs, out_ref: Ref, m_ref: Ref, l_ref: Ref, acc_ref: Ref) -> None:
    config = plan.config
    tile_keys, query_tiles = config.compute_keys, config.queries // config.compute_queries

    def for_each_head(body: Callable[[Index], None]) -> None:
        fold(config.heads, lambda head, _: body(head), None, unroll=_heads_per_turn(plan))

    def start_softmax(query_tile: Index, head: Index) -> None:
        queries = tile_slice(query_tile, config.compute_queries)
        sinks = None if refs.sinks is None else refs.sinks[head, :, queries]
        m, l = tile_math.initial_m_and_l(plan, sinks, (1, config.compute_queries))
        m_ref[head, :, queries] = m
        l_ref[head, :, queries] = l
        acc_ref[head, :, queries] = jnp.zeros((plan.value_size, config.compute_queries), jnp.float32)

    def add_block(block: Block, first_key: jax.Array, query_tile: Index) -> None:
        queries = tile_slice(query_tile, config.compute_queries)
        sight = stream.sight(stream.step.queries * config.queries + queries.start, config.compute_queries)

        def add_tile(key_tile: Index, is_edge: bool, head: Index) -> None:
            keys = tile_slice(key_tile, tile_keys)
            key, value = _keys_and_values(plan, block, head, keys)
            mask = None
            if is_edge:
                mask = masks.tile_mask(refs.intervals[:, queries], first_key + keys.start, tile_keys, None)
                value = stream.values_in_sight(value, first_key + keys.start).astype(value.dtype)
            tile = tile_math.score_tile(plan, refs.query[head, queries, :], key, value, None, mask)
            own = head, slice(None), queries
            state = tile_math.update_softmax(plan, tile_math.Softmax(m_ref[own], l_ref[own], acc_ref[own]), tile)
            m_ref[own], l_ref[own], acc_ref[own] = state

        def one_key_tile(key_tile: Index) -> None:
            def over_heads(is_edge: bool) -> None:
                for_each_head(functools.partial(add_tile, key_tile, is_edge))

            if plan.always_masks or block.scales is not None:  # The scales' code is too large to have twice.
                return over_heads(is_edge=True)
            first = first_key + key_tile * tile_keys
            is_inside = (first >= sight.all_start) & (first + tile_keys <= sight.all_stop)
            lax.cond(is_inside, lambda: over_heads(is_edge=False), lambda: over_heads(is_edge=True))

        start, stop = (jnp.clip(x - first_key, 0, config.keys) for x in (sight.any_start, sight.any_stop))
        loop(pl.cdiv(stop, jnp.int32(tile_keys)), one_key_tile, start=lax.div(start, jnp.int32(tile_keys)))

    def store(query_tile: Index, head: Index) -> None:
        queries = tile_slice(query_tile, config.compute_queries)
        out = tile_math.output(l_ref[head, :, queries], acc_ref[head, :, queries])
        out_ref[head, queries, :] = out.astype(out_ref.dtype)

    loop(query_tiles, lambda i: for_each_head(functools.partial(start_softmax, i)))
    stream.fold(lambda block, first_key, _: loop(query_tiles, functools.partial(add_block, block, first_key)), None)
    loop(query_tiles, lambda i: for_each_head(functools.partial(store, i)))


def attend(walk: Walk, queries: Queries, pages: jax.Array, scales: jax.Array | None) -> Float[Array, "B T N H"]:
    plan, config, sizes = walk.plan, walk.plan.config, walk.sizes
    rows = walk.query_blocks * config.queries
    query = tpu_pages.folded(queries.query, sizes.kv_heads)
    sinks = None if queries.sinks is None else tiling.padded(tpu_pages.folded_sinks(walk, queries.sinks), rows)[:, None]
    inputs = _Inputs(query, tiling.padded(tpu_pages.folded_intervals(walk, queries.sequences), rows), sinks)
    query_spec = walk.spec((None, config.heads, config.queries, plan.head_size), "sequence", "heads", "queries")
    specs = _Inputs(
        query=query_spec,
        intervals=walk.spec((None, 2, config.queries), "sequence", None, "queries"),
        sinks=None if sinks is None else walk.spec((config.heads, 1, config.queries), "heads", None, "queries"),
    )
    out = tpu_pages.run(
        functools.partial(_kernel, plan),
        "paged_prefill",
        walk,
        queries,
        Block(pages, scales),
        inputs=inputs,
        in_specs=specs,
        out_shape=jax.ShapeDtypeStruct(query.shape, plan.stored_dtype),
        out_spec=query_spec,
        scratch=[pltpu.VMEM((config.heads, size, config.queries), jnp.float32) for size in (1, 1, plan.value_size)],
    )
    return tpu_pages.unfolded(out, sizes.tokens)
