"""The loop over the tiles of a block in VMEM, which is the inner loop of all three TPU kernels.

A tile is one head's `config.compute_queries` queries against `config.compute_keys` keys. By the queries' intervals
(see `masks.py`) it is one of three kinds:

- outside them all: skipped;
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
from pallas_kernels.ops.attention.tpu_blocks import BlockIndex, Blocks, Inputs, KeyRanges
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.loops import fold, loop, tile_slice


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
        self.kv_head = lax.div(tile.head, jnp.int32(blocks.plan.group_size))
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

    def load(self) -> Tile:
        """The tile's operands, and their scores."""
        plan, refs = self._blocks.plan, self._refs
        query = self.load_query_rows(refs.query, plan.head_size)
        key = self._load_key_rows(refs.key, plan.head_size)
        value = self._load_key_rows(refs.value, plan.value_size)
        mask = self._load_mask()
        bias = None if refs.bias is None else self._load_like_scores(refs.bias, jnp.float32)
        return score_tile(plan, query, key, value, bias, mask)

    def load_query_rows(self, ref: Ref, size: int) -> Float[Array, "q size"]:
        """The tile's part of Q or dO."""
        rows = ref[self._blocks.head_rows(self.head, self.queries, size)]
        return masks.zero_tile_padding(rows, self._first_query, self._query_stop) if self._is_edge else rows

    def _load_key_rows(self, ref: Ref, size: int) -> Float[Array, "k size"]:
        rows = ref[self._blocks.head_rows(self.kv_head, self.keys, size)]
        return masks.zero_tile_padding(rows, self.first_key, self._key_stop) if self._is_edge else rows

    def _load_mask(self) -> Bool[Array, "k q"] | None:
        """The caller's `mask`, and on an edge the intervals' too."""
        refs = self._refs
        given = None if refs.mask is None else self._load_like_scores(refs.mask, jnp.int32) != 0
        if not self._is_edge:
            return given
        key_ids = None if refs.key_segment_ids is None else _transposed(refs.key_segment_ids[:, self.keys])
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
        return jnp.broadcast_to(_transposed(part.astype(dtype)), (self.keys.size, self.queries.size))


def _heads_per_turn(blocks: Blocks, refs: Inputs[Ref]) -> int:
    """A turn of a loop must fill and drain the units, which takes as long as a small tile does.

    Heads are independent, so several share a turn, as far as the size of the code allows.
    """
    plan, config = blocks.plan, blocks.config
    if plan.backend.implementation == "interpret":  # It would only take longer to compile.
        return 1
    is_plain = plan.policy.dot == "bf16" and refs.bias is None and refs.mask is None and plan.head_size <= tiling.LANES
    most_scores = 2 * 512 * 512 if is_plain else 512 * 256
    most_heads = tiling.floor_power_of_two(most_scores // (config.compute_queries * config.compute_keys))
    return math.gcd(config.heads, min(most_heads, 4))


def for_each_tile(
    blocks: Blocks, ranges: KeyRanges, refs: Inputs[Ref], block: BlockIndex, body: Callable[[TileView], None]
) -> None:
    """Runs `body` on each tile that is not skipped. From the outside in, the loops are over queries, keys and heads."""
    config = blocks.config
    bounds = ranges.tiles
    tile_keys = config.compute_keys
    block_first_key = block.keys * config.keys
    heads_per_turn = _heads_per_turn(blocks, refs)

    def over_key_tiles(query_tile: Index) -> None:
        entry = blocks.query_block_entry(block.example, block.queries) * blocks.query_tiles_per_block + query_tile

        def over_heads(key_tile: Index, is_edge: bool) -> None:
            def one_head(head: Index, _: None) -> None:
                body(TileView(blocks, ranges, refs, block, TileIndex(head, query_tile, key_tile), is_edge))

            fold(config.heads, one_head, None, unroll=heads_per_turn)

        def one_key_tile(key_tile: Index) -> None:
            first_key = block_first_key + key_tile * tile_keys
            is_inside = (first_key >= bounds.all_start[entry]) & (first_key + tile_keys <= bounds.all_stop[entry])
            lax.cond(
                is_inside,
                functools.partial(over_heads, key_tile, is_edge=False),
                functools.partial(over_heads, key_tile, is_edge=True),
            )

        # The keys that any of these queries sees, counted from the block's first.
        start = jnp.clip(bounds.any_start[entry] - block_first_key, 0, config.keys)
        stop = jnp.clip(bounds.any_stop[entry] - block_first_key, 0, config.keys)
        start_tile = lax.div(start, jnp.int32(tile_keys))
        stop_tile = pl.cdiv(stop, jnp.int32(tile_keys))
        loop(stop_tile, one_key_tile, start=start_tile)

    loop(blocks.query_tiles_per_block, over_key_tiles)


def for_each_head_and_tile(heads: int, tiles: int, body: Callable[[Index, Index], None]) -> None:
    """Runs `body(head, tile)` for all of them. Storing a block in tiles keeps code and temporaries small."""

    def one_head(head: Index) -> None:
        loop(tiles, functools.partial(body, head))

    loop(heads, one_head)


def zero_by_tiles(ref: Ref, axis: int, tile: int) -> None:
    """Zeroes a float32 accumulator [heads, ., .]. One store of it all would unroll into thousands of operations."""
    heads, rows, columns = ref.shape

    def zero_tile(head: Index, index: Index) -> None:
        part = tile_slice(index, tile)
        if axis == 1:
            ref[head, part, :] = jnp.zeros((tile, columns), jnp.float32)
        else:
            ref[head, :, part] = jnp.zeros((rows, tile), jnp.float32)

    for_each_head_and_tile(heads, ref.shape[axis] // tile, zero_tile)


def _transposed(x: jax.Array) -> jax.Array:
    """xᵀ. Mosaic transposes only whole registers, so an axis of size 1 is widened first."""
    rows, columns = x.shape
    whole = jnp.broadcast_to(x, (max(rows, tiling.SUBLANES), max(columns, tiling.LANES)))
    return whole.T[:columns, :rows]
