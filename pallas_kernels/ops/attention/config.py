"""Tile sizes of the attention kernels, and how the default ones are picked."""

import dataclasses

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.ops.attention.masks import Window
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES, MIB

_FLOAT32_BYTES = 4
_BUFFERS = 2  # Pallas holds each input and output block twice, so that copies overlap the work.
_LIVE_TILES = 8  # float32 arrays of one tile's size that the backward pass may hold at once.
_SMALL_BLOCKS_BYTES = MIB  # For the statistics, intervals and segment ids.
_SHORTEST_SPAN = 8192  # Each further span reads Q and dO again, and reads and writes dQ in float32.
INVARIANT_TILE_KEYS = 256  # These tiles, which start at key 0, settle the order of a query's sums.


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """The tile sizes of `attention`.

    Each step of a TPU kernel copies a block into VMEM, and works through it in smaller tiles. Sizes are cut down to
    fit the arrays and to divide each other. All but `heads` must be multiples of 128. "xla" uses only the tile,
    `compute_queries` × `compute_keys`, and cuDNN uses nothing.

    Attributes:
      heads: the query heads in a block.
      queries: the queries in a block.
      keys: the keys in a block.
      compute_queries: the queries in a tile.
      compute_keys: the keys in a tile.
      span: the keys whose gradients the backward pass holds in VMEM at once. It runs once for each span.
    """

    heads: int
    queries: int
    keys: int
    compute_queries: int
    compute_keys: int
    span: int

    def __post_init__(self) -> None:
        tiling.check_multiples(
            self, heads=1, queries=LANES, keys=LANES, compute_queries=LANES, compute_keys=LANES, span=LANES
        )

    def fitted(self, query: ShapeAndDtype, key: ShapeAndDtype, heads_per_register: int = 1) -> "AttentionConfig":
        """The sizes that a call really uses.

        Args:
          query: an array, or its shape and dtype, `[B, T, N, H]`.
          key: likewise, `[B, S, K, H]`.
          heads_per_register: how many heads lie side by side in one, so that no block can part them.

        Returns:
          Sizes cut down to the arrays, in which tiles divide blocks and blocks divide spans.
        """
        _, queries, heads, _ = query.shape
        _, keys, kv_heads, _ = key.shape
        group_size = heads // kv_heads

        def splits_evenly(block_heads: int) -> bool:
            """A block holds an equal part of the query heads of one register of key heads, or of several whole ones."""
            sharing = group_size * heads_per_register
            return heads % block_heads == 0 and (sharing % block_heads == 0 or block_heads % sharing == 0)

        candidates = range(heads_per_register, max(min(self.heads, heads), heads_per_register) + 1, heads_per_register)

        tile_queries = tiling.even_tile(queries, self.compute_queries)
        tile_keys = tiling.even_tile(keys, self.compute_keys)
        block_keys = tiling.even_tile(keys, min(self.keys, self.span), multiple=tile_keys)
        return AttentionConfig(
            heads=max(filter(splits_evenly, candidates)),
            queries=tiling.even_tile(queries, self.queries, multiple=tile_queries),
            keys=block_keys,
            compute_queries=tile_queries,
            compute_keys=tile_keys,
            span=tiling.even_tile(keys, self.span, multiple=block_keys),
        )


def invariant(config: AttentionConfig, backend: Backend) -> AttentionConfig:
    """`config` with the tile that `invariant=True` needs. Only a TPU's sums do not depend on the number of queries."""
    queries = config.compute_queries if backend.implementation == "tpu" else LANES
    return dataclasses.replace(config, compute_queries=queries, compute_keys=INVARIANT_TILE_KEYS)


def forward_heads(config: AttentionConfig, query: ShapeAndDtype, value: ShapeAndDtype, backend: Backend) -> int:
    """The heads in a block of the forward kernel, given the default `config`. Several can share a turn of its loop."""
    _, _, heads, head_size = query.shape
    group_size = heads // value.shape[2]
    width = tiling.round_up(head_size, LANES) + tiling.round_up(value.shape[-1], LANES)
    row_bytes = _BUFFERS * width * max(query.dtype.itemsize, value.dtype.itemsize)

    def fits(block_heads: int) -> bool:
        of_queries = block_heads * config.queries * (row_bytes + _FLOAT32_BYTES * value.shape[-1])
        of_keys = max(block_heads // group_size, 2) * config.keys * row_bytes
        leaves_a_core_work = block_heads * backend.chip.info.num_cores <= heads
        return leaves_a_core_work and of_queries + of_keys <= backend.chip.vmem_budget * 7 // 10

    return max([config.heads, *filter(fits, (2, 4, 8))])


def can_pair_heads(key: ShapeAndDtype, value: ShapeAndDtype) -> bool:
    """Whether every register of [B, S, K·H] would hold two whole heads."""
    return key.shape[3] == value.shape[3] == LANES // 2 and key.shape[2] % 2 == 0


def default_for_xla(
    query: ShapeAndDtype,
    key: ShapeAndDtype,
    value: ShapeAndDtype,
    has_bias_or_mask: bool,
    window: Window,
    backend: Backend,
) -> AttentionConfig:
    """A tile small enough for a CPU's caches, or large enough to keep an accelerator busy, whatever the arrays."""
    tile = 256 if backend.platform == "cpu" else 1024
    return AttentionConfig(heads=1, queries=tile, keys=tile, compute_queries=tile, compute_keys=tile, span=tile)


def default_for_tpu(
    query: ShapeAndDtype,
    key: ShapeAndDtype,
    value: ShapeAndDtype,
    has_bias_or_mask: bool,
    window: Window,
    backend: Backend,
) -> AttentionConfig:
    """Picks the tile and the block from the shapes, and then spends the rest of VMEM on heads and on the span.

    The batch size plays no part, so an example gets the same bits in any batch.
    """
    _, queries, heads, head_size = query.shape
    _, keys, kv_heads, _ = key.shape
    group_size = heads // kv_heads
    itemsize = max(x.dtype.itemsize for x in (query, key, value))
    width = tiling.round_up(head_size, LANES) + tiling.round_up(value.shape[-1], LANES)  # H + V, as VMEM pads them.
    least_heads = 2 if can_pair_heads(key, value) else 1
    is_decoding = queries <= LANES
    visible_keys = keys
    if window.left is not None and window.right is not None:
        visible_keys = min(keys, window.left + 1 + window.right)

    # Along a mask's edge half of each tile is wasted, so large tiles pay only where the edge is a small part.
    tile = 512 if min(queries, visible_keys) >= 4096 else 256
    if has_bias_or_mask:
        block_queries = 512  # Their blocks are [queries, keys], and grow with the square of this.
    elif itemsize * width <= 1024:
        block_queries = 2048
    else:
        block_queries = 1024
    # Keys beyond a window would be copied for nothing, but a step with under 512 keys is mostly overhead.
    block_keys = min(block_queries, max(tiling.floor_power_of_two(visible_keys), 512))

    def longest_span(block_heads: int) -> int:
        """The keys whose dK and dV fit in VMEM beside the rest of the backward kernel, which needs the most."""
        block_heads = max(block_heads, least_heads)
        block_kv_heads = max(block_heads // group_size, least_heads)
        query_rows = block_heads * tiling.round_up(min(block_queries, queries), LANES)
        key_rows = block_kv_heads * min(block_keys, keys)

        q_and_d_out = _BUFFERS * query_rows * width * itemsize
        k_and_v = _BUFFERS * key_rows * width * itemsize
        # The earlier spans' dQ, the new dQ and its accumulator. H is taken to be half of the width.
        dq = (_BUFFERS + _BUFFERS + 1) * query_rows * (width // 2) * _FLOAT32_BYTES
        # A float32 bias and an int8 mask.
        bias_and_mask = _BUFFERS * query_rows * block_keys * (_FLOAT32_BYTES + 1) if has_bias_or_mask else 0
        tiles = _LIVE_TILES * tile * tile * _FLOAT32_BYTES
        free = backend.chip.vmem_budget - (q_and_d_out + k_and_v + dq + bias_and_mask + tiles + _SMALL_BLOCKS_BYTES)

        accumulators_per_key = block_kv_heads * width * _FLOAT32_BYTES
        outputs_per_key = _BUFFERS * block_kv_heads * width * itemsize
        return free // (accumulators_per_key + outputs_per_key)

    def can_share_a_block(block_heads: int) -> bool:
        if block_heads <= group_size:  # They share one copy of the keys, which is worth a shorter span.
            return longest_span(block_heads) >= min(keys, _SHORTEST_SPAN)
        # More key heads only save steps. That is worth neither a second span nor an idle core.
        padded_keys = tiling.round_up(keys, min(block_keys, tiling.round_up(keys, tile)))
        return longest_span(block_heads) >= padded_keys and block_heads * backend.chip.info.num_cores <= heads

    # With few queries there is little work for each head, so a step takes more heads and a tile more keys.
    most_heads = min(heads, 32 if is_decoding else 8)
    block_heads = max(filter(can_share_a_block, range(2, most_heads + 1)), default=1)
    return AttentionConfig(
        heads=block_heads,
        queries=block_queries,
        keys=block_keys,
        compute_queries=tile,
        compute_keys=512 if is_decoding else tile,
        span=max(longest_span(block_heads) // block_keys, 1) * block_keys,
    )
