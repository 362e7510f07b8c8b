"""The blocks that the three TPU kernels copy into VMEM, and the tables that say which ones they need.

A block is `config.heads` heads of `config.queries` queries, against `config.keys` keys. Each kernel has a function
that turns a grid step into a `BlockIndex`, and `Blocks` makes every operand's block spec from that one function.
"""

from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.core.types import Index, Ref, ShapeAndDtype
from pallas_kernels.ops.attention import masks
from pallas_kernels.ops.attention.config import AttentionConfig, can_pair_heads
from pallas_kernels.ops.attention.plan import Operands, Plan
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.loops import tile_slice

_MOST_TILES = 2**14  # Of queries, over all examples that have masks of their own. The tables must fit in SMEM.
_WORD_BITS = 32

Leaf = TypeVar("Leaf")


class BlockIndex(NamedTuple):
    """Which block a grid step holds. Each field counts blocks, and a block has one example."""

    example: Index
    heads: Index
    queries: Index
    keys: Index


Axis = Literal["example", "heads", "queries", "keys"]  # A field of `BlockIndex`.
BlockOfStep = Callable[..., BlockIndex]  # Takes what an index map takes: the grid indices, then the kernel's tables.


class Inputs(NamedTuple, Generic[Leaf]):
    """What every kernel reads: the arrays, their block specs, or their refs."""

    query: Leaf
    key: Leaf
    value: Leaf
    bias: Leaf | None
    mask: Leaf | None
    intervals: Leaf  # `masks.packed_intervals`
    key_segment_ids: Leaf | None  # [B, 1, S]


class KeyRanges(NamedTuple):
    """Which keys each tile and each block of queries needs. These tables live in SMEM, so each is flattened."""

    tiles: masks.TileBounds
    first_key_block: Int[Array, " B*query_blocks"]
    last_key_block: Int[Array, " B*query_blocks"]
    shown: Int[Array, " words"] | None  # With a dense mask, a bit for each of `masks.shown_tiles`.

    def most_key_blocks(self) -> Int[Array, " 1"]:
        """The most that any block of queries needs, which is how many steps the grid takes over keys."""
        return jnp.max(self.last_key_block - self.first_key_block, keepdims=True) + 1


def can_merge_heads(operands: Operands) -> bool:
    """A block can take some of the heads of [B, T, N·H] only in whole registers. The bias's kernel takes one head."""
    fills_registers = operands.key.shape[3] % tiling.LANES == 0 and operands.value.shape[3] % tiling.LANES == 0
    return fills_registers or (can_pair_heads(operands.key, operands.value) and operands.bias is None)


def most_examples(config: AttentionConfig, queries: int) -> int:
    """How many examples with masks of their own one launch can take."""
    most = _MOST_TILES // (tiling.round_up(queries, config.queries) // config.compute_queries)
    if not most:
        limit = _MOST_TILES * config.compute_queries
        raise ValueError(f"query: expected at most {limit} positions in an example with these tiles, got {queries}")
    return most


def loadable(operands: Operands) -> Operands:
    """The operands without float16, which a kernel cannot load, or booleans, which Pallas would widen to int32."""
    return operands._replace(
        query=tiling.loadable(operands.query),
        key=tiling.loadable(operands.key),
        value=tiling.loadable(operands.value),
        bias=None if operands.bias is None else tiling.loadable(operands.bias),
        mask=None if operands.mask is None else operands.mask.astype(jnp.int8),
    )


class Blocks:
    """How a plan cuts a call's operands into blocks.

    Attributes:
      plan: the call's plan.
      config: its tile sizes.
      operands: the call's operands.
      batch: the examples.
      query_blocks: the blocks of queries in an example.
      padded_queries: the queries in those blocks, with the last one's padding.
      query_tiles_per_block: the tiles of queries in a block.
      kv_heads_per_block: the key heads that a block of query heads reads.
      head_blocks_per_kv_block: the blocks of query heads that read the same block of key heads. It is more than 1 only
        if that block is as small as it can be: one head, or one register of two.
    """

    def __init__(self, plan: Plan, operands: Operands) -> None:
        config = plan.config
        self.plan = plan
        self.config = config
        self.operands = operands
        self.batch = len(operands.query)
        self.query_blocks = pl.cdiv(plan.length(operands.query), config.queries)
        self.padded_queries = self.query_blocks * config.queries
        self.query_tiles_per_block = config.queries // config.compute_queries
        self.kv_heads_per_block = max(config.heads // plan.group_size, plan.heads_per_register)
        self.head_blocks_per_kv_block = self.kv_heads_per_block * plan.group_size // config.heads
        self._examples_in_tables = len(operands.intervals.start)

    def inputs(self) -> Inputs[jax.Array]:
        query, key, value, bias, _, mask, intervals = self.operands
        key_segment_ids = None
        if intervals.segment_ids is not None:
            # Padded, since `spec` would take the ids of a single key for a broadcast.
            ids = intervals.segment_ids.key
            key_segment_ids = tiling.padded(ids[:, None], max(ids.shape[1], tiling.LANES))
        packed = masks.packed_intervals(intervals, self.padded_queries)
        return Inputs(query, key, value, bias, mask, packed, key_segment_ids)

    def cost(self, matmuls: int) -> pl.CostEstimate:
        """A rough hint for XLA's scheduler, for a kernel with that many matrix products in each tile."""
        plan, operands = self.plan, self.operands
        scores = self.batch * plan.heads * self.padded_queries * plan.length(operands.key)
        return pl.CostEstimate(
            flops=matmuls * scores * (plan.head_size + plan.value_size),  # 2·H or 2·V for each score of a product.
            transcendentals=scores,
            bytes_accessed=matmuls * tiling.nbytes(operands.query, operands.key, operands.value),
        )

    # The tables.

    def key_ranges(
        self, key_start: Index = 0, key_stop: Index = masks.FAR
    ) -> tuple[KeyRanges, Bool[Array, "B query_blocks"]]:
        """The tables for the keys in `range(key_start, key_stop)`, and which blocks of queries see any of those.

        A block that sees none is given the first block of those keys, in which it finds no tile to work on.
        """
        tiles = masks.tile_bounds(self.operands.intervals, self.padded_queries, self.config.compute_queries)
        by_block = (-1, self.query_blocks, self.query_tiles_per_block)
        start = jnp.maximum(tiles.any_start, key_start).reshape(by_block)
        stop = jnp.minimum(tiles.any_stop, key_stop).reshape(by_block)
        sees_keys = start < stop
        first_key = jnp.where(sees_keys, start, key_stop).min(axis=2)
        last_key = jnp.where(sees_keys, stop, key_start + 1).max(axis=2) - 1
        last_block = last_key // self.config.keys
        first_block = jnp.minimum(first_key // self.config.keys, last_block)
        ranges = KeyRanges(tiles, first_block, last_block, self._shown_bits())
        return jax.tree.map(jnp.ravel, ranges), sees_keys.any(axis=2)

    def _shown_bits(self) -> Int[Array, " words"] | None:
        if self.operands.mask is None:
            return None
        shown = masks.shown_tiles(self.operands.mask, self.config.compute_queries, self.config.compute_keys).ravel()
        bits = tiling.padded(shown, tiling.round_up(len(shown), _WORD_BITS)).astype(jnp.int32).reshape(-1, _WORD_BITS)
        return (bits << jnp.arange(_WORD_BITS, dtype=jnp.int32)).sum(axis=1, dtype=jnp.int32)

    def is_shown(self, ranges: KeyRanges, example: Index, query_tile: Index, key_tile: Index) -> jax.Array:
        """Whether the dense mask shows anything in a tile. Tiles count from the start of the sequence."""
        assert self.operands.mask is not None and ranges.shown is not None
        batch, _, queries, keys = self.operands.mask.shape
        counts = batch, pl.cdiv(queries, self.config.compute_queries), pl.cdiv(keys, self.config.compute_keys)
        bit = jnp.int32(0)
        for index, count in zip((example, query_tile, key_tile), counts, strict=True):
            bit = bit * count + jnp.minimum(index, count - 1)
        word = ranges.shown[lax.div(bit, jnp.int32(_WORD_BITS))]
        return (word >> lax.rem(bit, jnp.int32(_WORD_BITS))) & 1 == 1

    def example_entry(self, example: Index) -> Index:
        """An example's entry in a table. If all examples have the same masks, they share one."""
        return example if self._examples_in_tables > 1 else jnp.int32(0)

    def query_block_entry(self, example: Index, query_block: Index) -> Index:
        """A block of queries' entry in a flattened table."""
        return self.example_entry(example) * self.query_blocks + query_block

    def key_block(
        self, ranges: KeyRanges, example: Index, query_block: Index, steps_left: Index
    ) -> tuple[jax.Array, jax.Array]:
        """The block of keys that some queries hold `steps_left` steps before their last, and whether to work on it.

        Queries that need fewer blocks than there are steps idle first and work last, so that the next queries' copies
        overlap that work. While idle they hold their first block, and Pallas copies a repeated block only once.
        """
        entry = self.query_block_entry(example, query_block)
        first = ranges.first_key_block[entry]
        block = ranges.last_key_block[entry] - steps_left
        return jnp.maximum(block, first), block >= first

    # The block specs.

    def input_specs(self, block_of: BlockOfStep, inputs: Inputs[jax.Array]) -> Inputs[pl.BlockSpec | None]:
        return Inputs(
            query=self.query_spec(block_of, self.plan.head_size),
            key=self.key_spec(block_of, self.plan.head_size, self.config.keys),
            value=self.key_spec(block_of, self.plan.value_size, self.config.keys),
            bias=self.spec(block_of, inputs.bias, "example", "heads", "queries", "keys"),
            mask=self.spec(block_of, inputs.mask, "example", "heads", "queries", "keys"),
            intervals=self.spec(block_of, inputs.intervals, "example", None, "queries"),
            key_segment_ids=self.spec(block_of, inputs.key_segment_ids, "example", None, "keys"),
        )

    def query_spec(self, block_of: BlockOfStep, size: int) -> pl.BlockSpec:
        """For an array in the plan's layout with `size` numbers for each query and head: Q, O, dO or dQ."""

        def index_map(*step: Index) -> tuple[Index, ...]:
            block = block_of(*step)
            return self._index_in_layout(block.example, block.heads, block.queries)

        return pl.BlockSpec(self._shape_in_layout(self.config.heads, self.config.queries, size), index_map)

    def key_spec(self, block_of: BlockOfStep, size: int, keys: int) -> pl.BlockSpec:
        """Likewise for K, V, dK or dV, in blocks of that many `keys`."""

        def index_map(*step: Index) -> tuple[Index, ...]:
            block = block_of(*step)
            kv_block = lax.div(block.heads, jnp.int32(self.head_blocks_per_kv_block))
            return self._index_in_layout(block.example, kv_block, block.keys)

        return pl.BlockSpec(self._shape_in_layout(self.kv_heads_per_block, keys, size), index_map)

    def spec(self, block_of: BlockOfStep, x: ShapeAndDtype | None, *axes: Axis | None) -> pl.BlockSpec | None:
        """For any other array, given what each of its axes counts. One that is None or has size 1 is taken whole."""
        if x is None:
            return None
        block_sizes = {"heads": self.config.heads, "queries": self.config.queries, "keys": self.config.keys}
        block_shape: list[int | None] = []
        cut_axes: list[Axis | None] = []
        for axis, size in zip(axes, x.shape, strict=True):
            cut_axis = None if size == 1 else axis
            cut_axes.append(cut_axis)
            if axis == "example":
                block_shape.append(None)  # Squeezed out of the ref.
            else:
                block_shape.append(size if cut_axis is None else block_sizes[cut_axis])

        def index_map(*step: Index) -> tuple[Index, ...]:
            block = block_of(*step)
            return tuple(jnp.int32(0) if axis is None else getattr(block, axis) for axis in cut_axes)

        return pl.BlockSpec(block_shape, index_map)

    def kv_head(self, block: BlockIndex, head: Index) -> jax.Array:
        """The key head, within its block, that a query head of `block` reads."""
        if self.kv_heads_per_block > 1 and self.head_blocks_per_kv_block > 1:
            head += lax.rem(block.heads, jnp.int32(self.head_blocks_per_kv_block)) * self.config.heads
        return lax.div(head, jnp.int32(self.plan.group_size))

    def register_rows(self, index: Index, rows: pl.Slice, size: int) -> tuple[Index | pl.Slice | slice, ...]:
        """Where some rows of head number `index`, or of that pair of heads, lie in a `query_spec` or a `key_spec`."""
        width = size * self.plan.heads_per_register
        return (rows, tile_slice(index, width)) if self.plan.merged_heads else (index, rows, slice(None))

    def load_head(self, ref: Ref, head: Index, rows: pl.Slice, size: int) -> Float[Array, "rows size"]:
        """One head's rows, from such a ref."""
        if self.plan.heads_per_register == 1:
            return ref[self.register_rows(head, rows, size)]
        pair = ref[self.register_rows(lax.div(head, jnp.int32(2)), rows, size)]
        return jnp.where(lax.rem(head, jnp.int32(2)) == 0, pair[:, :size], pair[:, size:])

    def _shape_in_layout(self, heads: int, tokens: int, size: int) -> tuple[int | None, ...]:
        return (None, tokens, heads * size) if self.plan.merged_heads else (None, heads, tokens, size)

    def _index_in_layout(self, example: Index, heads: Index, tokens: Index) -> tuple[Index, ...]:
        return (example, tokens, heads) if self.plan.merged_heads else (example, heads, tokens, jnp.int32(0))
