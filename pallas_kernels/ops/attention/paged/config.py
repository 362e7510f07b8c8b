"""Which TPU kernel serves a call, and its tiles.

`AttentionConfig` means what it does in `attention`, but that the query heads of a key head count as further queries.
"""

import dataclasses
from typing import NamedTuple

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.ops.attention import config as attention_config
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.plan import Options
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES, MIB

_MOST_DECODED_ROWS = 64
_BLOCK_ELEMENTS = 2 * MIB  # Of the cache. A block takes far longer to copy than a turn of a loop takes to start.
_MOST_DECODED_SCORES = 2**17  # In a block, which is one stretch of code.
_QUERY_BLOCK_BYTES = 16 * MIB


class Sizes(NamedTuple):
    """Of a call.

    Attributes:
      batch: the sequences.
      kv_heads: the key heads that are read.
      group_size: the query heads for each.
      tokens: the new ones.
      capacity: the slots in a sequence's page table.
      lanes: in a row of the cache.
    """

    batch: int
    kv_heads: int
    group_size: int
    tokens: int
    capacity: int
    lanes: int

    @classmethod
    def of(cls, query: ShapeAndDtype, pages: ShapeAndDtype, page_table: ShapeAndDtype, kv_heads: int) -> "Sizes":
        batch, tokens, heads, _ = query.shape
        _, _, page_size, lanes = pages.shape
        return cls(batch, kv_heads, heads // kv_heads, tokens, page_table.shape[1] * page_size, lanes)

    @property
    def rows(self) -> int:
        """The queries of one key head."""
        return self.tokens * self.group_size


def decodes(sizes: Sizes, is_invariant: bool) -> bool:
    """Whether `tpu_decode.py` serves the call, and not `tpu_prefill.py`."""
    return sizes.rows <= _MOST_DECODED_ROWS and not is_invariant


def default(sizes: Sizes, is_invariant: bool, is_one_pass: bool, backend: Backend) -> AttentionConfig:
    """`is_one_pass` is False if a product takes several, and so more code."""
    elements = _BLOCK_ELEMENTS if is_one_pass else _BLOCK_ELEMENTS // 4
    block_rows = min(tiling.round_up(sizes.rows, LANES), 2048)
    most_heads = min(max(elements // (256 * sizes.lanes), 1), 8)
    # A float32 query is half a row of the cache. It has two buffers, as its output has, and an accumulator.
    query_bytes = 5 * 4 * (sizes.lanes // 2)
    most_heads = min(most_heads, max(_QUERY_BLOCK_BYTES // (block_rows * query_bytes), 1))
    if sizes.batch % backend.chip.info.num_cores and sizes.kv_heads > 1:  # The cores then share the heads.
        most_heads = min(most_heads, sizes.kv_heads // 2)
    heads = tiling.dividing_tile(sizes.kv_heads, most_heads, multiple=1)

    keys = tiling.floor_power_of_two(elements // (heads * sizes.lanes))
    if decodes(sizes, is_invariant):
        keys = min(keys, tiling.floor_power_of_two(_MOST_DECODED_SCORES // (heads * max(sizes.rows, 8))))
    keys = max(keys, LANES)
    tile = 512 if is_one_pass and sizes.lanes <= 4 * LANES else 256
    return AttentionConfig(heads * sizes.group_size, block_rows, keys, tile, tile, span=keys)


def fitted(sizes: Sizes, options: Options, backend: Backend) -> AttentionConfig:
    """The sizes that a call uses. Here `heads` counts key heads."""
    is_one_pass = options.policy.dot == "bf16"
    config = options.config or default(sizes, options.is_invariant, is_one_pass, backend)
    tile_keys = min(config.compute_keys, config.keys, tiling.round_up(sizes.capacity, LANES))
    config = dataclasses.replace(config, compute_keys=tile_keys)
    if options.is_invariant:
        config = attention_config.invariant(config, backend)
    tile_queries = tiling.even_tile(sizes.rows, config.compute_queries)
    return dataclasses.replace(
        config,
        heads=tiling.dividing_tile(sizes.kv_heads, max(config.heads // sizes.group_size, 1), multiple=1),
        queries=tiling.even_tile(sizes.rows, config.queries, multiple=tile_queries),
        keys=tiling.round_up(min(config.keys, sizes.capacity), config.compute_keys),
        compute_queries=tile_queries,
    )
