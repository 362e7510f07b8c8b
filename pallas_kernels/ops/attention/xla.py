"""Attention as XLA loops over tiles, which keep its memory linear in the length. Arrays are [B, N, T, H].

The outer loop is over examples and their tiles of queries, and the inner one over the tiles of keys that those queries
see. Each step works on all heads at once, by `vmap` of `math.py`. Each example runs by itself, so its bits do not
depend on the batch.

No array is padded. Instead, a last tile that would pass the end moves back, and masks what its neighbour has had.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels.core import vma
from pallas_kernels.core.types import Index
from pallas_kernels.ops.attention import masks
from pallas_kernels.ops.attention import math as tile_math
from pallas_kernels.ops.attention.math import Softmax, Statistics, Tangents, TangentSums, Tile
from pallas_kernels.ops.attention.plan import ForwardOutputs, Gradients, Operands, Plan
from pallas_kernels.pallas import tiling

Carry = TypeVar("Carry")
# From an example, the position of a tile's first key and its number of keys, to its keys and values, [K, k, H] each.
ReadKeys = Callable[[Index, Index, int], tuple[jax.Array, jax.Array]]


class _Slice(NamedTuple):
    """Part of one axis."""

    start: Index
    size: int


_ALL = None  # In place of a `_Slice`: the whole axis.
_Region = tuple[_Slice | None, ...]  # For the leading axes of an array. The others are whole.


def _starts_and_sizes(x: jax.Array, region: _Region) -> tuple[list[jax.Array], list[int]]:
    """An axis of size 1 is broadcast, so it is whole in any region."""
    parts = [
        _Slice(0, size) if part is None or size == 1 else part for size, part in itertools.zip_longest(x.shape, region)
    ]
    return [jnp.int32(part.start) for part in parts], [part.size for part in parts]


def _take(x: jax.Array, region: _Region) -> jax.Array:
    starts, sizes = _starts_and_sizes(x, region)
    return lax.dynamic_slice(x, starts, sizes)


def _add_at(total: jax.Array, region: _Region, x: jax.Array) -> jax.Array:
    starts, sizes = _starts_and_sizes(total, region)
    return lax.dynamic_update_slice(total, lax.dynamic_slice(total, starts, sizes) + x, starts)


class _QueryTile(NamedTuple):
    """One step of the outer loop."""

    example: _Slice  # Of size 1.
    number: jax.Array  # Among the example's tiles.
    queries: _Slice
    is_new: Bool[Array, " q"]  # False for the queries that the previous tile has had.

    @property
    def region(self) -> _Region:
        """Its part of an array [B, N, T, ...]."""
        return self.example, _ALL, self.queries


class _Loops:
    """The two loops over a call's tiles, and the loading of a tile's part of an array."""

    def __init__(self, plan: Plan, operands: Operands, read_keys: ReadKeys | None = None) -> None:
        self._read_keys = read_keys
        # On a CPU, JAX 0.10 and 0.11 cannot run the batched bfloat16 dots that a `vmap` with shared keys makes.
        lacks_bf16_dots = jax.__version_info__ < (0, 12, 1) and plan.backend.platform == "cpu"
        self.plan = dataclasses.replace(plan, float32_dots=lacks_bf16_dots and plan.policy.dot == "bf16")
        self.operands = operands
        self.batch = len(operands.query)
        self.queries = plan.length(operands.query)
        self.keys = plan.length(operands.key)
        self.tile_queries = _tile_size(self.queries, plan.config.compute_queries)
        self.tile_keys = _tile_size(self.keys, plan.config.compute_keys)
        self.query_tiles = pl.cdiv(self.queries, self.tile_queries)
        # If all examples have the same masks, these have one row, to which JAX clamps any example's index.
        self.bounds = masks.tile_bounds(operands.intervals, self.query_tiles * self.tile_queries, self.tile_queries)
        self.intervals = masks.packed_intervals(operands.intervals, self.queries)
        self.shown = None
        if operands.mask is not None:  # JAX clamps an index to an axis of size 1 here too.
            self.shown = masks.shown_tiles(operands.mask, self.tile_queries, self.tile_keys)

    def each_head(self, function: Callable[..., Carry]) -> Callable[..., Carry]:
        """A function of `math.py`, given the plan and mapped over a leading axis of heads."""
        return jax.vmap(functools.partial(function, self.plan))

    def over_queries(self, body: Callable[[Carry, _QueryTile], Carry], carry: Carry) -> Carry:
        """Folds `body` over every example's tiles of queries."""

        def step(index: jax.Array, carry: Carry) -> Carry:
            example, number = jnp.divmod(index, self.query_tiles)
            first_new_query = number * self.tile_queries
            first_query = jnp.minimum(first_new_query, self.queries - self.tile_queries)
            is_new = first_query + jnp.arange(self.tile_queries) >= first_new_query
            return body(carry, _QueryTile(_Slice(example, 1), number, _Slice(first_query, self.tile_queries), is_new))

        return self._loop(0, self.batch * self.query_tiles, step, carry)

    def over_keys(self, body: Callable[[Carry, _Slice, Tile], Carry], carry: Carry, at: _QueryTile) -> Carry:
        """Folds `body(carry, keys, tile)` over the tiles of keys that the queries `at` see."""
        operands = self.operands
        query = self.query_rows(operands.query, at)
        (intervals,) = _take(self.intervals, at.region)

        def step(number: jax.Array, carry: Carry) -> Carry:
            first_new_key = number * self.tile_keys
            keys = _Slice(jnp.minimum(first_new_key, self.keys - self.tile_keys), self.tile_keys)
            if self._read_keys is None:
                key, value = (self.key_rows(x, at, keys) for x in (operands.key, operands.value))
            else:
                key, value = (self._for_each_head(x, at, keys) for x in self._read_keys(at.example.start, *keys))
            mask = self._mask(intervals, at, keys, first_new_key)
            bias = None if operands.bias is None else self.like_scores(operands.bias, at, keys)
            return body(carry, keys, self.each_head(tile_math.score_tile)(query, key, value, bias, mask))

        def step_if_shown(number: jax.Array, carry: Carry) -> Carry:
            if self.shown is None:
                return step(number, carry)
            return lax.cond(self.shown[at.example.start, at.number, number], step, lambda _, x: x, number, carry)

        start = self.bounds.any_start[at.example.start, at.number]
        stop = self.bounds.any_stop[at.example.start, at.number]
        return self._loop(start // self.tile_keys, pl.cdiv(stop, jnp.int32(self.tile_keys)), step_if_shown, carry)

    def query_rows(self, x: Float[Array, "B N T H"], at: _QueryTile) -> Float[Array, "N q H"]:
        """A tile's part of Q or dO, with its padding zeroed."""
        (rows,) = _take(x, at.region)
        return _zero_padding(rows, at.queries.start, self.bounds.query_stop[at.example.start])

    def key_rows(self, x: Float[Array, "B K S H"], at: _QueryTile, keys: _Slice) -> Float[Array, "N k H"]:
        """A tile's part of K or V, with its padding zeroed, and repeated for each query head."""
        (rows,) = _take(x, (at.example, _ALL, keys))
        return self._for_each_head(rows, at, keys)

    def _for_each_head(self, rows: Float[Array, "K k H"], at: _QueryTile, keys: _Slice) -> Float[Array, "N k H"]:
        rows = _zero_padding(rows, keys.start, self.bounds.key_stop[at.example.start])
        return jnp.repeat(rows, self.plan.group_size, axis=0)

    def like_scores(self, x: Shaped[Array, "#B #N #T #S"], at: _QueryTile, keys: _Slice) -> Shaped[Array, "N k q"]:
        """A tile's part of a bias or a mask."""
        (part,) = _take(x, (at.example, _ALL, at.queries, keys))
        return jnp.broadcast_to(part.swapaxes(1, 2), (self.plan.heads, self.tile_keys, self.tile_queries))

    def _mask(
        self, intervals: Int[Array, "rows q"], at: _QueryTile, keys: _Slice, first_new_key: Index
    ) -> Bool[Array, "N k q"]:
        # A new query's interval starts no sooner than the first new key. Any other query's is made empty.
        start = jnp.where(at.is_new, jnp.maximum(intervals[masks.START_ROW], first_new_key), self.keys)
        intervals = intervals.at[masks.START_ROW].set(start)
        ids = self.operands.intervals.segment_ids
        key_ids = None if ids is None else _take(ids.key, (at.example, keys)).T
        mask = masks.tile_mask(intervals, keys.start, keys.size, key_ids)
        mask = jnp.broadcast_to(mask, (self.plan.heads, *mask.shape))
        if self.operands.mask is not None:
            mask &= self.like_scores(self.operands.mask, at, keys) != 0
        return mask

    def _loop(self, start: Index, stop: Index, step: Callable[[jax.Array, Carry], Carry], carry: Carry) -> Carry:
        carry = vma.vary_over(carry, vma.varying_axes(self.operands))
        return lax.fori_loop(jnp.int32(start), jnp.int32(stop), step, carry)


def _tile_size(length: int, most: int) -> int:
    return min(tiling.even_tile(length, most, multiple=tiling.SUBLANES), length)


_zero_padding = jax.vmap(masks.zero_tile_padding, in_axes=(0, None, None))  # Of every head.


def forward(plan: Plan, operands: Operands, out_dtype: DTypeLike, read_keys: ReadKeys | None = None) -> ForwardOutputs:
    """The forward pass, as `vjp.Passes` describes it. With `read_keys`, only the length of `operands.key` counts."""
    loops = _Loops(plan, operands, read_keys)

    def add_tile(state: Softmax, keys: _Slice, tile: Tile) -> Softmax:
        return loops.each_head(tile_math.update_softmax)(state, tile)

    def add_queries(totals: ForwardOutputs, at: _QueryTile) -> ForwardOutputs:
        sinks = None if operands.sinks is None else _take(operands.sinks, (_ALL, at.queries))[:, None]
        m, l = tile_math.initial_m_and_l(plan, sinks, (plan.heads, 1, loops.tile_queries))
        acc = jnp.zeros((plan.heads, plan.value_size, loops.tile_queries), jnp.float32)
        m, l, acc = loops.over_keys(add_tile, Softmax(m, l, acc), at)
        out = jax.vmap(tile_math.output)(l, acc)
        return ForwardOutputs(
            out=_add_at(totals.out, at.region, jnp.where(at.is_new[:, None], out, 0)[None]),
            m=_add_at(totals.m, at.region, jnp.where(at.is_new, m, 0).swapaxes(0, 1)),
            l=_add_at(totals.l, at.region, jnp.where(at.is_new, l, 0).swapaxes(0, 1)),
        )

    per_query = jnp.zeros((loops.batch, plan.heads, loops.queries), jnp.float32)
    out = jnp.zeros((*per_query.shape, plan.value_size), jnp.float32)
    totals = loops.over_queries(add_queries, ForwardOutputs(out, m=per_query, l=per_query))
    return totals._replace(out=totals.out.astype(out_dtype))


def backward(
    plan: Plan, operands: Operands, statistics: Statistics, d_out: jax.Array, dtypes: Gradients[DTypeLike | None]
) -> Gradients[jax.Array | None]:
    """The backward pass, as `vjp.Passes` describes it. It gives float32, and always dQ, dK and dV."""
    loops = _Loops(plan, operands)
    packed = statistics.packed()

    def summed_over_group(x: Float[Array, "N k H"]) -> Float[Array, "1 K k H"]:
        return x.reshape(1, plan.kv_heads, plan.group_size, *x.shape[1:]).sum(axis=2)

    def add_queries(totals: Gradients[jax.Array], at: _QueryTile) -> Gradients[jax.Array]:
        d_out_rows = loops.query_rows(d_out, at)
        (packed_rows,) = _take(packed, (at.example, _ALL, _ALL, at.queries))
        tile_statistics = jax.vmap(Statistics.unpack)(packed_rows)

        def add_tile(sums: Gradients[jax.Array], keys: _Slice, tile: Tile) -> Gradients[jax.Array]:
            """`sums` has the whole of dK, dV and the bias's gradient, but only these queries' dQ, transposed."""
            p, ds = loops.each_head(tile_math.score_gradient)(tile, tile_statistics, d_out_rows)
            share = loops.each_head(tile_math.gradients)(tile, p, ds, d_out_rows)
            dk = _add_at(sums.dk, (at.example, _ALL, keys), summed_over_group(share.dk))
            dv = _add_at(sums.dv, (at.example, _ALL, keys), summed_over_group(share.dv))
            d_bias = sums.d_bias
            if d_bias is not None:
                broadcast_axes = tuple(axis for axis, size in enumerate(d_bias.shape) if size == 1)
                bias_share = ds.swapaxes(1, 2)[None].sum(broadcast_axes, keepdims=True)
                d_bias = _add_at(d_bias, (at.example, _ALL, at.queries, keys), bias_share)
            return Gradients(sums.dq + share.dq, dk, dv, d_bias)

        tile_dq = jnp.zeros((plan.heads, plan.head_size, loops.tile_queries), jnp.float32)
        sums = loops.over_keys(add_tile, totals._replace(dq=tile_dq), at)
        return sums._replace(dq=_add_at(totals.dq, at.region, sums.dq.swapaxes(1, 2)[None]))

    trained_bias = None if dtypes.d_bias is None else operands.bias
    trained = Gradients(operands.query, operands.key, operands.value, trained_bias)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), trained)
    totals = loops.over_queries(add_queries, zeros)
    return Gradients(totals.dq * plan.scale, totals.dk * plan.scale, totals.dv, totals.d_bias)


def tangent(
    plan: Plan, operands: Operands, m: Float[Array, "B N T"], log2_l: Float[Array, "B N T"], tangents: Operands
) -> TangentSums:
    """The sums over all keys, as [B, N, T, V] and [B, N, T]. `m` and `log2_l` are as in `Statistics`."""
    loops = _Loops(plan, operands)

    def add_queries(totals: TangentSums, at: _QueryTile) -> TangentSums:
        d_query = loops.query_rows(tangents.query, at)
        tile_m = _take(m, at.region).swapaxes(0, 1)
        tile_log2_l = _take(log2_l, at.region).swapaxes(0, 1)

        def add_tile(sums: TangentSums, keys: _Slice, tile: Tile) -> TangentSums:
            tile_tangents = Tangents(
                query=d_query,
                key=loops.key_rows(tangents.key, at, keys),
                value=loops.key_rows(tangents.value, at, keys),
                bias=None if tangents.bias is None else loops.like_scores(tangents.bias, at, keys),
            )
            share = loops.each_head(tile_math.tangent_sums)(tile, tile_m, tile_log2_l, tile_tangents)
            return jax.tree.map(jnp.add, sums, share)

        zeros = TangentSums(
            acc=jnp.zeros((plan.heads, plan.value_size, loops.tile_queries), jnp.float32),
            d_log_l=jnp.zeros((plan.heads, 1, loops.tile_queries), jnp.float32),
        )
        sums = loops.over_keys(add_tile, zeros, at)
        return TangentSums(
            acc=_add_at(totals.acc, at.region, sums.acc.swapaxes(1, 2)[None]),
            d_log_l=_add_at(totals.d_log_l, at.region, sums.d_log_l.swapaxes(0, 1)),
        )

    per_query = jnp.zeros((loops.batch, plan.heads, loops.queries), jnp.float32)
    acc = jnp.zeros((*per_query.shape, plan.value_size), jnp.float32)
    return loops.over_queries(add_queries, TangentSums(acc, d_log_l=per_query))
