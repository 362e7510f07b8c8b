"""Paged attention's entry in the registry."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.core import backend, calls
from pallas_kernels.core.signature import FLAG, SCALAR, STATIC, Argument, Kind, MeshKeyword, Signature
from pallas_kernels.core.spec import Control, Draw, KernelSpec, Work, gain_control, rounded_inputs_control
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.attention import checks
from pallas_kernels.ops.attention.api import attention
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.paged import api, config, oracle, reference, sharded
from pallas_kernels.ops.attention.paged.cache import KVCache, encoded
from pallas_kernels.ops.attention.paged.implementations import IMPLEMENTATIONS
from pallas_kernels.ops.attention.paged.sequences import Sequences
from pallas_kernels.pallas.tiling import nbytes

_SIGNATURE = Signature(
    arguments={
        "query": Argument(Kind.OPERAND, "batch length heads size"),
        "key": Argument(Kind.OPERAND, "batch length #kv_heads size"),
        "value": Argument(Kind.OPERAND, "batch length #kv_heads size"),
        # Like a weight, it may be split over an axis of the batch.
        "cache": Argument(Kind.FLOATS, "pages #kv_heads slots lanes", is_weight=True),
        "page_table": Argument(Kind.INTEGERS, "batch context"),
        "start": Argument(Kind.INTEGERS, "batch"),
        "query_seq_lengths": Argument(Kind.INTEGERS, "batch"),
        "scale": SCALAR,
        "local_window_size": STATIC,
        "logits_soft_cap": STATIC,
        "sinks": Argument(Kind.FLOATS, "heads"),
        "invariant": FLAG,
    },
    output_axes="batch length heads pages",  # Those of both outputs.
    mesh_keywords={
        "batch_axis": MeshKeyword(("batch",), "batch_axis", usual="data"),
        "head_axis": MeshKeyword(("heads", "kv_heads"), "head_axis", usual="model"),
        "page_axis": MeshKeyword(("pages",), shares_batch_axes=True),
    },
)


def scattered_pages(batch: int, entries: int) -> np.ndarray:
    """A page table that uses every page once."""
    return np.random.default_rng(0).permutation(batch * entries).reshape(batch, entries).astype(np.int32)


def _make(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    """Sequences of nearly `context` tokens, the new ones included, whose pages are scattered."""
    batch, length, context, heads, kv_heads, size = shape
    page_size = 128 if context >= 1024 else 32
    entries = pl.cdiv(max(context, length), page_size)
    empty = jax.eval_shape(functools.partial(KVCache.zeros, batch * entries, page_size, kv_heads, size, dtype))
    old_keys, old_values = (draw((batch * entries, page_size, kv_heads, size)).astype(dtype) for _ in range(2))
    return {
        "query": draw((batch, length, heads, size)).astype(dtype),
        "key": draw((batch, length, kv_heads, size)).astype(dtype),
        "value": draw((batch, length, kv_heads, size)).astype(dtype),
        "cache": dataclasses.replace(empty, pages=encoded(empty, old_keys, old_values)[0].swapaxes(1, 2)),
        "page_table": scattered_pages(batch, entries),
        "start": np.maximum(context - length - np.arange(batch) % 4 * 13, 0).astype(np.int32),
    }


def _config(inputs: Keywords) -> AttentionConfig:
    query, pages = inputs["query"], inputs["cache"].pages
    sizes = config.Sizes.of(query, pages, inputs["page_table"], pages.shape[1])
    is_one_pass = SPECS[0].resolved_policy(inputs).dot == "bf16"
    return config.default(sizes, inputs.get("invariant", False), is_one_pass, backend.resolve("auto"))


def _minimum(inputs: Keywords, backward: bool) -> Work:
    """Each key and value in sight is read once, in the cache's dtype. There is no backward pass."""
    query, key, start = inputs["query"], inputs["key"], inputs["start"]
    batch, length, heads, size = query.shape
    window = checks.window(inputs.get("local_window_size"), is_causal=True)
    first, stop = Sequences(inputs["page_table"], start, np.full(batch, length)).seen(window)  # type: ignore[arg-type]
    cached_bytes = int((stop - first).sum()) * 2 * key.shape[2] * size * inputs["cache"].pages.dtype.itemsize
    position = start[:, None] + np.arange(length)
    keys_seen = 1 + (position if window.left is None else np.minimum(position, window.left))
    return Work(cached_bytes + 2 * nbytes(query, key), 4 * heads * size * int(keys_seen.sum()))


def _last_token_three_ways(op: Callable[..., PyTree], inputs: Keywords, options: Keywords) -> list[jax.Array]:
    """Each sequence's last output: with its chunk, decoded alone, and from `attention` over the whole sequence."""
    query, page_table, start = inputs["query"], inputs["page_table"], inputs["start"]
    length = query.shape[1]

    def run(function: Callable[..., PyTree], **given: Any) -> PyTree:
        call, arrays = calls.bind(function, given, invariant=True, **options)
        return jax.jit(call)(arrays)

    chunk, cache = run(op, **inputs)
    last = {name: inputs[name][:, -1:] for name in ("query", "key", "value")}
    decoded, _ = run(op, **inputs | last | {"cache": cache, "start": start + length - 1})
    keys, values = (x.astype(query.dtype) for x in cache.read(page_table))
    shared = {"is_causal": True, "q_offset": start, "policy": inputs.get("policy")}
    whole = run(attention, query=query, key=keys, value=values, **shared)
    return [x[:, -1] for x in (chunk, decoded, whole)]


def _with_its_own_tiles(**inputs: Any) -> PyTree:
    inputs["invariant"] = False
    return api.paged_attention(**inputs)


SPECS: tuple[KernelSpec, ...] = (
    KernelSpec(
        function=api.paged_attention,
        signature=_SIGNATURE,
        implementations=IMPLEMENTATIONS.keys(),
        reference=reference.paged_attention,
        oracle=oracle.paged_attention,
        axes=("batch", "length", "context", "heads", "kv_heads", "size"),
        make=_make,
        small_shape=(3, 5, 300, 4, 2, 64),
        small_config=AttentionConfig(heads=4, queries=128, keys=128, compute_queries=128, compute_keys=128, span=128),
        real_shapes=((16, 1, 4096, 32, 8, 128), (2, 1024, 4096, 16, 2, 64), (4, 512, 2048, 16, 8, 256)),
        config=_config,
        minimum=_minimum,
        controls=(
            rounded_inputs_control(api.paged_attention),
            Control("tiles that depend on the call", _with_its_own_tiles, fails="invariance", dtype="float32"),
            gain_control(api.paged_attention),
        ),
        on_mesh=sharded.paged_attention,
        output_dtypes=lambda inputs, policy: (policy.output_dtype, inputs["cache"].pages.dtype),
        same_bits=_last_token_three_ways,
    ),
)
