"""The values that paged attention's modules hand each other."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.core.meshes import AxisNames
from pallas_kernels.ops.attention.paged.sequences import Sequences

T = TypeVar("T")


class Split(NamedTuple):
    """Inside `shard_map`, the mesh axes that matter to a device.

    Attributes:
      pages: those that split both the batch and the pages.
      shared_pages: those that split the batch further. Their devices each hold a copy of the same pages.
      shared_heads: those that split the query heads further than the key heads.
    """

    pages: AxisNames = ()
    shared_pages: AxisNames = ()
    shared_heads: AxisNames = ()

    def own_page_numbers(self, page_table: jax.Array, own_pages: int) -> jax.Array:
        """Counted from this device's first. Another device's page is then out of range."""
        return page_table - lax.axis_index(self.pages) * own_pages if self.pages else page_table

    def from_all_writers(self, tree: T) -> T:
        """Arrays with a row for each sequence, from all the devices whose copies of the pages must stay the same."""
        if not self.shared_pages:
            return tree
        return jax.tree.map(lambda x: lax.all_gather(x, self.shared_pages, tiled=True, to="invarying"), tree)


class Heads(NamedTuple):
    """The cache's heads that this device's queries read."""

    first: Int[Array, ""]
    size: int

    @classmethod
    def of(cls, query_heads: int, cache_heads: int, split: Split) -> "Heads":
        if not split.shared_heads:
            return cls(jnp.int32(0), cache_heads)
        group_size = query_heads * lax.axis_size(split.shared_heads) // cache_heads
        return cls(lax.axis_index(split.shared_heads) * query_heads // group_size, max(query_heads // group_size, 1))


class Queries(NamedTuple):
    """All that attends to a cache, once the new tokens are in it."""

    query: Float[Array, "B T N H"]
    sinks: Float[Array, " N"] | None
    sequences: Sequences
    heads: Heads
