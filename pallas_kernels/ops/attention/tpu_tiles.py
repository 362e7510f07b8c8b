"""The loop over the tiles of a block in VMEM, which is the inner loop of all three TPU kernels.

A tile is one head's `config.compute_queries` queries against `config.compute_keys` keys. By the queries' intervals
(see `masks.py`) it is one of three kinds:

- outside them all, or hidden by a dense mask: skipped;
- inside them all: computed with no mask;
- on an edge: masked, and with its padding zeroed. This has a branch of its own, so that only these tiles pay for it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Shaped

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.attention import masks
from pallas_kernels.ops.attention.math import Tile, score_tile
from pallas_kernels.ops.attention.plan import Plan
from pallas_kernels.ops.attention.tpu_blocks import BlockIndex, Blocks, Inputs, KeyRanges
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.loops import fold, loop, tile_slice
from pallas_kernels.pallas.tiling import LANES


class TileIndex(NamedTuple):
    """Which tile of a block. The last two fields count tiles."""

    head: Index
    queries: Index
    keys: Index


class TileView:
    """Where a tile lies in a block's refs, and how to load it.

    Attributes:
      head: its query head, within the block.
      kv_head: its key head, within the block.
      queries: its queries, within the block.
      keys: its keys, within the block.
      first_key: the position of its first key in the whole sequence.
    """

    def __init__(
        self, blocks: Blocks, ranges: KeyRanges, refs: Inputs[Ref], block: BlockIndex, tile: TileIndex, is_edge: bool
    ) -> None:
        config = blocks.config
        self.head = tile.head
        self.kv_head = blocks.kv_head(block, tile.head)
        self.queries = tile_slice(tile.queries, config.compute_queries)
        self.keys = tile_slice(tile.keys, config.compute_keys)
        self.first_key = block.keys * config.keys + tile.keys * config.compute_keys

        self._blocks = blocks
        self._refs = refs
        self._is_edge = is_edge
        self._first_query = block.queries * config.queries + tile.queries * config.compute_queries
        example = blocks.example_entry(block.example)
        self._query_stop = ranges.tiles.query_stop[example]
        self._key_stop = ranges.tiles.key_stop[example]

    def load(self, is_forward: bool = False) -> Tile:
        """The tile's operands, and their scores. In the forward pass, the mask alone keeps out padding in Q and K."""
        plan, refs = self._blocks.plan, self._refs
        if is_forward:
            query = self._blocks.load_head(refs.query, self.head, self.queries, plan.head_size)
            key = self._blocks.load_head(refs.key, self.kv_head, self.keys, plan.head_size)
        else:
            query = self.load_query_rows(refs.query, plan.head_size)
            key = self._load_key_rows(refs.key, plan.head_size)
        value = self._load_key_rows(refs.value, plan.value_size)
        mask = self._load_mask()
        bias = None if refs.bias is None else self._load_like_scores(refs.bias, jnp.float32)
        return score_tile(plan, query, key, value, bias, mask)

    def load_query_rows(self, ref: Ref, size: int) -> Float[Array, "q size"]:
        """The tile's part of Q or dO."""
        rows = self._blocks.load_head(ref, self.head, self.queries, size)
        return masks.zero_tile_padding(rows, self._first_query, self._query_stop) if self._is_edge else rows

    def _load_key_rows(self, ref: Ref, size: int) -> Float[Array, "k size"]:
        rows = self._blocks.load_head(ref, self.kv_head, self.keys, size)
        return masks.zero_tile_padding(rows, self.first_key, self._key_stop) if self._is_edge else rows

    def _load_mask(self) -> Bool[Array, "k q"] | None:
        """On an edge, the intervals' mask and the caller's."""
        if not self._is_edge:
            return None
        refs = self._refs
        given = None if refs.mask is None else self._load_like_scores(refs.mask, jnp.int32) != 0
        key_ids = None if refs.key_segment_ids is None else transposed(refs.key_segment_ids[:, self.keys])
        intervals = refs.intervals[:, self.queries]
        inside = masks.tile_mask(intervals, self.first_key, self._blocks.config.compute_keys, key_ids)
        return inside if given is None else inside & given

    def _load_like_scores(self, ref: Ref, dtype: DTypeLike) -> Shaped[Array, "k q"]:
        """The tile's part of a bias or a mask, whose block is [heads, queries, keys] or has size 1 on some axes."""
        heads, queries, keys = ref.shape
        part = ref[
            0 if heads == 1 else self.head,
            slice(None) if queries == 1 else self.queries,
            slice(None) if keys == 1 else self.keys,
        ]
        return jnp.broadcast_to(transposed(part.astype(dtype)), (self.keys.size, self.queries.size))


def _heads_per_turn(blocks: Blocks, refs: Inputs[Ref], is_forward: bool) -> int:
    """A turn of a loop must fill and drain the units, which takes as long as a small tile does.

    Heads are independent, so several share a turn, as far as the size of the code allows.
    """
    plan, config = blocks.plan, blocks.config
    if plan.backend.implementation == "interpret":  # It would only take longer to compile.
        return 1
    if plan.policy.dot != "bf16" or refs.bias is not None or max(plan.head_size, plan.value_size) > 2 * LANES:
        most_scores = 512 * 256
    else:
        most_scores = 4 * 512 * 512
        if not is_forward:  # It has five products, not two.
            most_scores //= 2
        if plan.soft_cap is not None or refs.mask is not None:
            most_scores //= 2
        if plan.head_size > LANES and not (is_forward and config.compute_keys >= 512):
            most_scores //= 2
    most_heads = tiling.floor_power_of_two(most_scores // (config.compute_queries * config.compute_keys))
    return math.gcd(config.heads, min(most_heads, 8))


def for_each_tile(
    blocks: Blocks,
    ranges: KeyRanges,
    refs: Inputs[Ref],
    block: BlockIndex,
    body: Callable[[TileView], None],
    is_forward: bool = False,
) -> None:
    """Runs `body` on each tile that is not skipped. From the outside in, the loops are over queries, keys and heads."""
    config = blocks.config
    bounds = ranges.tiles
    tile_keys = config.compute_keys
    block_first_key = block.keys * config.keys
    first_tile = block.keys * (config.keys // tile_keys)
    heads_per_turn = _heads_per_turn(blocks, refs, is_forward)

    def over_key_tiles(query_tile: Index) -> None:
        entry = blocks.query_block_entry(block.example, block.queries) * blocks.query_tiles_per_block + query_tile

        def over_heads(key_tile: Index, is_edge: bool) -> None:
            def one_head(head: Index, _: None) -> None:
                body(TileView(blocks, ranges, refs, block, TileIndex(head, query_tile, key_tile), is_edge))

            fold(config.heads, one_head, None, unroll=heads_per_turn)

        def one_key_tile(key_tile: Index) -> None:
            first_key = block_first_key + key_tile * tile_keys
            if blocks.plan.always_masks:
                return over_heads(key_tile, is_edge=True)
            is_inside = (first_key >= bounds.all_start[entry]) & (first_key + tile_keys <= bounds.all_stop[entry])
            lax.cond(
                is_inside,
                functools.partial(over_heads, key_tile, is_edge=False),
                functools.partial(over_heads, key_tile, is_edge=True),
            )

        def key_tile_if_shown(key_tile: Index) -> None:
            tiles = block.queries * blocks.query_tiles_per_block + query_tile, first_tile + key_tile
            pl.when(blocks.is_shown(ranges, block.example, *tiles))(lambda: one_key_tile(key_tile))

        # The keys that any of these queries sees, counted from the block's first.
        start = jnp.clip(bounds.any_start[entry] - block_first_key, 0, config.keys)
        stop = jnp.clip(bounds.any_stop[entry] - block_first_key, 0, config.keys)
        start_tile = lax.div(start, jnp.int32(tile_keys))
        stop_tile = pl.cdiv(stop, jnp.int32(tile_keys))
        loop(stop_tile, one_key_tile if refs.mask is None else key_tile_if_shown, start=start_tile)

    loop(blocks.query_tiles_per_block, over_key_tiles)


def _for_each_head_and_tile(plan: Plan, heads: int, tiles: int, body: Callable[[Index, Index], None]) -> None:
    """Runs `body(head, tile)` for all of them. Working on a block in tiles keeps code and temporaries small."""
    unroll = 1 if plan.backend.implementation == "interpret" else math.gcd(tiles, 2)

    def one_head(head: Index) -> None:
        fold(tiles, lambda tile, _: body(head, tile), None, unroll)

    loop(heads, one_head)


def store_by_tiles(
    blocks: Blocks,
    ref: Ref,
    shape: tuple[int, int, int],
    tile: int,
    value: Callable[[Index, pl.Slice], Float[Array, "tile size"]],
    added: Ref | None = None,
) -> None:
    """Fills an output block of `shape` (heads, rows, size) with each `value(head, rows)`, plus the block `added`."""
    heads, length, size = shape
    together = blocks.plan.heads_per_register

    def store(index: Index, number: Index) -> None:
        rows = tile_slice(number, tile)
        place = blocks.register_rows(index, rows, size)
        total = jnp.concatenate([value(index * together + i, rows) for i in range(together)], axis=1)
        ref[place] = (total if added is None else total + added[place]).astype(ref.dtype)

    _for_each_head_and_tile(blocks.plan, heads // together, length // tile, store)


def zero_by_tiles(plan: Plan, ref: Ref, axis: int, tile: int) -> None:
    """Zeroes a float32 accumulator [heads, ., .]. One store of it all would unroll into thousands of operations."""
    heads, rows, columns = ref.shape
    tile *= math.gcd(ref.shape[axis] // tile, 2)

    def zero_tile(head: Index, index: Index) -> None:
        part = tile_slice(index, tile)
        if axis == 1:
            ref[head, part, :] = jnp.zeros((tile, columns), jnp.float32)
        else:
            ref[head, :, part] = jnp.zeros((rows, tile), jnp.float32)

    _for_each_head_and_tile(plan, heads, ref.shape[axis] // tile, zero_tile)


def transposed(x: jax.Array) -> jax.Array:
    """xᵀ. Mosaic transposes only whole registers, so an axis of size 1 is widened first."""
    rows, columns = x.shape
    whole = jnp.broadcast_to(x, (max(rows, tiling.SUBLANES), max(columns, LANES)))
    return whole.T[:columns, :rows]
