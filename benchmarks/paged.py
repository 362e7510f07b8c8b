"""Paged attention beside the ragged paged attention of tokamax and of JAX, and plain JAX on a dense cache."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

import pallas_kernels as pk
from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.attention.paged import spec as paged
from pallas_kernels.ops.attention.paged.cache import halves
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.pallas.tiling import LANES

from . import tokamax_kernels
from .cases import Case, Contender, Variants, ours
from .models import Model

SPEC = KERNELS["paged_attention"]
MAIN = (64, 1, 4096, 32, 8, 128)


def _interleaved(inputs: Keywords) -> Keywords:
    """The peers' cache is [pages, page_size, 2·K, H], with each head's key before its value."""
    cache = inputs["cache"]
    pairs = jnp.stack(halves(cache.pages.swapaxes(1, 2), cache.head_size), axis=3)
    return inputs | {"cache": pairs.reshape(*pairs.shape[:2], -1, cache.head_size)}


def _jax_ragged(pages_per_block: int, vmem_limit: int, **inputs: jax.Array) -> jax.Array:
    """It does not write the new tokens, and is not charged for that."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    batch, length, heads, size = inputs["query"].shape
    return ragged_paged_attention(
        inputs["query"].reshape(-1, heads, size),
        inputs["cache"],
        inputs["start"] + length,
        inputs["page_table"],
        np.arange(batch + 1, dtype=np.int32) * length,
        np.int32([batch]),
        sm_scale=size**-0.5,
        num_kv_pages_per_block=min(pages_per_block, inputs["page_table"].shape[1]),
        num_queries_per_block=8 if length == 1 else 128,
        vmem_limit_bytes=vmem_limit,
    )


def _jax_variants(chip: Chip) -> Variants:
    return {f"{pages} pages": functools.partial(_jax_ragged, pages, chip.vmem_budget) for pages in (8, 16, 32)}


def _tokamax_variants(shape: Shape, chip: Chip) -> Variants:
    return {"default": functools.partial(tokamax_kernels.paged_attention, chip, SPEC.abstract_inputs(shape))}


def _with_packed_pairs(inputs: Keywords) -> Keywords:
    pages = _interleaved(inputs)["cache"]
    return inputs | {"cache": pages.reshape(*pages.shape[:2], -1, 2, pages.shape[3])}


def _dense(inputs: Keywords) -> Keywords:
    batch, _, kv_heads, size = inputs["key"].shape
    keys, values = halves(inputs["cache"].pages.swapaxes(1, 2), size)
    return inputs | {"cache": tuple(x.reshape(batch, -1, kv_heads, size) for x in (keys, values))}


def _plain_jax(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: tuple[jax.Array, jax.Array],
    start: jax.Array,
    **_: object,
) -> object:
    write = jax.vmap(functools.partial(lax.dynamic_update_slice_in_dim, axis=0))
    keys, values = (write(old, new, start) for old, new in zip(cache, (key, value), strict=True))
    mask = jnp.arange(keys.shape[1]) <= start[:, None, None, None] + jnp.arange(query.shape[1])[:, None]
    return jax.nn.dot_product_attention(query, keys, values, mask=mask), (keys, values)


def case(shape: Shape, note: str, cpu_sized: bool = False) -> Case:
    """The other kernels take only head sizes that fill registers."""
    kernels = [Contender("JAX's ragged", _jax_variants, _interleaved, ("tpu",))]
    if tokamax_kernels.is_installed():
        kernels.append(Contender("tokamax", functools.partial(_tokamax_variants, shape), _with_packed_pairs, ("tpu",)))
    contenders = (
        ours(SPEC),
        *(kernels if shape[-1] % LANES == 0 else ()),
        Contender("jax.nn", {"": _plain_jax}, _dense),
        ours(SPEC, "ours, invariant", invariant=True),
    )
    return Case(SPEC, shape, "bfloat16", contenders, note, cpu_sized=cpu_sized, passes=("forward",))


def with_cache(shape: Shape, note: str, page_size: int = 128, dtype: DTypeLike = jnp.bfloat16) -> Case:
    """Ours alone, on another kind of cache."""

    def edit(inputs: Keywords) -> Keywords:
        table = paged.scattered_pages(shape[0], -(-shape[2] // page_size))
        zeros = functools.partial(pk.KVCache.zeros, table.size, page_size, shape[-2], shape[-1], dtype)
        is_abstract = isinstance(inputs["query"], jax.ShapeDtypeStruct)
        return inputs | {"page_table": table, "cache": jax.eval_shape(zeros) if is_abstract else zeros()}

    return dataclasses.replace(case(shape, note), contenders=(ours(SPEC),), edit=edit)


def for_model(model: Model) -> Iterator[Case]:
    """Decoding 16 sequences of the model's tokens."""
    yield case((16, 1, model.tokens, model.heads, model.kv_heads, model.head_size), f"{model.name}, decoding")


def other_cases() -> Iterator[Case]:
    yield case(MAIN, "decoding")
    yield case((64, 1, 4096, 32, 8, 64), "decoding, small heads")
    yield case((64, 1, 4096, 32, 2, 128), "decoding, two key heads")
    yield case((256, 1, 256, 32, 8, 128), "decoding, short sequences")
    yield case((1, 1, 32768, 32, 8, 128), "decoding, one long sequence")
    yield case((1, 4096, 4096, 32, 8, 128), "prefill")
    yield case((4, 512, 8192, 32, 8, 128), "chunked prefill")
    yield with_cache(MAIN, "decoding, pages of 16", page_size=16)
    yield with_cache(MAIN, "decoding, int8", dtype=jnp.int8)
    yield with_cache(MAIN, "decoding, fp8", dtype=jnp.float8_e4m3fn)
    yield case((8, 1, 2048, 8, 2, 64), "decoding", cpu_sized=True)
    yield case((4, 1, 4096, 32, 8, 128), "decoding", cpu_sized=True)
