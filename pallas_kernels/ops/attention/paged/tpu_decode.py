"""The TPU kernel for a few queries. It is bound by HBM, if it gives the matrix unit little enough to do.

Training's tiles are [keys, queries], whose lanes a few queries would leave nearly empty. These are [queries, keys]. The
matrix unit's time then goes into loading the keys and values, so two heads share each product, to fill its width:

    scores = ⎡q₀  0⎤ · [K₀ K₁]ᵀ        acc = P · [V₀ V₁]        The output is the two blocks on acc's diagonal.
             ⎣ 0 q₁⎦

At head size 64, a key and its value share a register, and the whole row stands for both K and V. The query has zeros
where the value lies, and the output is the second half.

`tpu_pages.py` has the grid. The softmax's state is small, and is the loop's carry.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.core.types import Ref
from pallas_kernels.numerics import mxu
from pallas_kernels.ops.attention import math as tile_math
from pallas_kernels.ops.attention.math import Softmax
from pallas_kernels.ops.attention.paged import tpu_pages
from pallas_kernels.ops.attention.paged.cache import KEY, VALUE
from pallas_kernels.ops.attention.paged.plan import Queries
from pallas_kernels.ops.attention.paged.tpu_pages import Block, Stream, Walk
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES


class _Inputs(NamedTuple):
    """A pack is the heads of one product. Its rows are their queries, head after head."""

    query: Ref  # [sequences, packs, rows, width]
    intervals: Ref  # [sequences, 2, rows, 1]
    sinks: Ref | None  # [packs, rows, 1]


def _heads_per_pack(walk: Walk) -> int:
    return 1 if walk.plan.config.heads % 2 else 2


def _sequences_per_group(walk: Walk) -> int:
    """A step of the grid takes as long as reading a few hundred keys."""
    if walk.plan.config.heads < walk.sizes.kv_heads:
        return 1
    per_core = max(walk.sizes.batch // walk.plan.backend.chip.info.num_cores, 1)
    return tiling.dividing_tile(math.gcd(walk.sizes.batch, per_core), 8, multiple=1)


def _head_width(walk: Walk) -> int:
    return max(walk.sizes.lanes // 2, LANES)


def _kernel(walk: Walk, stream: Stream, refs: _Inputs, out_ref: Ref) -> None:
    plan, pack_size, head_width = walk.plan, _heads_per_pack(walk), _head_width(walk)
    _, packs, rows, width = refs.query.shape
    shape = (rows, plan.config.keys)

    def side_by_side(block: Block, pack: int, first_lane: int) -> Float[Array, "keys width"]:
        lanes = slice(first_lane, first_lane + head_width)
        return jnp.concatenate([block.rows[pack * pack_size + i, :, lanes] for i in range(pack_size)], axis=1)

    def scaled(x: Float[Array, "rows keys"], block: Block, pack: int, which: int) -> Float[Array, "rows keys"]:
        """A key's scale is applied to its scores, and a value's to its probabilities, which are far fewer numbers."""
        if block.scales is None:
            return x
        first, last = (block.scales[pack * pack_size + i, which : which + 1, :] for i in (0, pack_size - 1))
        return x * jnp.where(lax.broadcasted_iota(jnp.int32, shape, 0) < walk.sizes.rows, first, last)

    def add_block(block: Block, first_key: jax.Array, states: list[Softmax]) -> list[Softmax]:
        key = lax.broadcasted_iota(jnp.int32, shape, 1)
        start, stop = (refs.intervals[stream.member, i] - first_key for i in range(2))
        mask = (key >= start) & (key < stop)
        dtype = block.rows.dtype if block.scales is None else jnp.bfloat16  # That holds any 8-bit value.

        def add_pack(pack: int, state: Softmax) -> Softmax:
            keys = side_by_side(block, pack, 0)
            keys = keys if block.scales is None else keys.astype(jnp.float32).astype(dtype)
            products = mxu.dot(refs.query[stream.member, pack], keys, plan.policy, mxu.NT)
            scores, _ = tile_math.scores_of(plan, scaled(products, block, pack, KEY), None, mask)
            m, l, alpha, p = tile_math.exponentials(plan, state, scores, axis=1)
            if block.scales is not None:
                p = jnp.where(mask, scaled(p, block, pack, VALUE), 0)
            values = side_by_side(block, pack, walk.sizes.lanes - head_width)
            values = stream.values_in_sight(values, first_key).astype(dtype)
            return Softmax(m, l, alpha * state.acc + mxu.dot(p, values, plan.policy))

        return [add_pack(pack, state) for pack, state in enumerate(states)]

    def initial(pack: int) -> Softmax:
        m, l = tile_math.initial_m_and_l(plan, None if refs.sinks is None else refs.sinks[pack], (rows, 1))
        return Softmax(m, l, jnp.zeros((rows, width), jnp.float32))

    for pack, (_, l, acc) in enumerate(stream.fold(add_block, [initial(pack) for pack in range(packs)])):
        out_ref[stream.member, pack] = tile_math.normalized(l, acc).astype(out_ref.dtype)


def attend(walk: Walk, queries: Queries, pages: jax.Array, scales: jax.Array | None) -> Float[Array, "B T N H"]:
    plan, sizes = walk.plan, walk.sizes
    walk = dataclasses.replace(walk, together=_sequences_per_group(walk))
    pack_size, head_width = _heads_per_pack(walk), _head_width(walk)
    all_packs, packs = sizes.kv_heads // pack_size, plan.config.heads // pack_size
    rows, width = tiling.round_up(pack_size * sizes.rows, tiling.SUBLANES), pack_size * head_width

    by_head = tiling.padded(tpu_pages.folded(queries.query, sizes.kv_heads), head_width)
    by_head = by_head.reshape(sizes.batch, all_packs, pack_size, sizes.rows, 1, head_width)
    diagonal = jnp.where(jnp.eye(pack_size, dtype=bool)[:, None, :, None], by_head, 0)
    query = tiling.padded(diagonal.reshape(sizes.batch, all_packs, -1, width), rows, width)
    intervals = tiling.padded(jnp.tile(tpu_pages.folded_intervals(walk, queries.sequences), pack_size), rows)
    sinks = None
    if queries.sinks is not None:
        sinks = tiling.padded(tpu_pages.folded_sinks(walk, queries.sinks).reshape(all_packs, -1), rows)[..., None]

    query_spec = walk.spec((walk.together, packs, rows, width), "sequence", "heads")
    specs = _Inputs(
        query=query_spec,
        intervals=walk.spec((walk.together, 2, rows, 1), "sequence"),
        sinks=None if sinks is None else walk.spec((packs, rows, 1), "heads"),
    )
    out = tpu_pages.run(
        functools.partial(_kernel, walk),
        "paged_decode",
        walk,
        queries,
        Block(pages, scales),
        inputs=_Inputs(query, intervals[..., None], sinks),
        in_specs=specs,
        out_shape=jax.ShapeDtypeStruct(query.shape, jnp.float32),
        out_spec=query_spec,
    )

    def own_block(i: int) -> jax.Array:
        first_lane = (i + 1) * head_width - sizes.lanes // 2
        return out[:, :, i * sizes.rows : (i + 1) * sizes.rows, first_lane : first_lane + plan.head_size]

    by_head = jnp.stack([own_block(i) for i in range(pack_size)], axis=2)
    return tpu_pages.unfolded(by_head.reshape(sizes.batch, sizes.kv_heads, sizes.rows, -1), sizes.tokens)
