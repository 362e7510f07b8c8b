"""Paged attention split by heads and by batch. Along the batch's axes the pages may be split too, or be copies."""

import dataclasses

import jax

from pallas_kernels.core import dry_run
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.types import Keywords
from pallas_kernels.ops.attention.paged import api
from pallas_kernels.ops.attention.paged.cache import KVCache
from pallas_kernels.ops.attention.paged.plan import Split


def paged_attention(partition: Partition, given: Keywords) -> tuple[jax.Array, KVCache]:
    dry_run.check(api.paged_attention.on_one_device, partition.signature, given)
    batch_axes, page_axes = partition.axes("batch"), partition.axes("pages")
    if batch_axes[: len(page_axes)] != page_axes:
        raise ValueError(
            f"cache: expected its pages split over the first of the batch's axes {batch_axes}, or over none; got "
            f"{page_axes}. A sequence's pages must be on its own device."
        )

    heads, kv_heads = (given[name].shape[2] for name in ("query", "key"))
    own_heads, group_size = heads // partition.devices("heads"), heads // kv_heads
    if own_heads % group_size and group_size % own_heads:  # A device would have parts of two groups.
        partition = dataclasses.replace(partition, split={**partition.split, "heads": partition.axes("kv_heads")})

    split = Split(
        pages=page_axes,
        shared_pages=batch_axes[len(page_axes) :],
        shared_heads=partition.axes("heads")[len(partition.axes("kv_heads")) :],
    )
    return partition.map(api.paged_shard, given | {"split": split}, ("batch length heads", "pages kv_heads"))
