"""The public function, and the path from its arguments to an implementation."""

import functools
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from pallas_kernels.core import arguments, backend
from pallas_kernels.core.backend import Backend, Implementation
from pallas_kernels.core.op import declares, resolve_policy
from pallas_kernels.core.precision import BF16, PrecisionPolicy
from pallas_kernels.ops.attention import api, checks, masks
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.paged import sequences as places
from pallas_kernels.ops.attention.paged.cache import KVCache
from pallas_kernels.ops.attention.paged.implementations import IMPLEMENTATIONS
from pallas_kernels.ops.attention.paged.plan import Heads, Queries, Split
from pallas_kernels.ops.attention.paged.sequences import Limits, Sequences
from pallas_kernels.ops.attention.plan import Options


class Arrays(NamedTuple):
    """A call's arrays, each in one form."""

    query: Float[Array, "B T N H"]
    key: Float[Array, "B T K H"]
    value: Float[Array, "B T K H"]
    sinks: Float[Array, " N"] | None
    cache: KVCache
    sequences: Sequences


@declares(BF16)
def paged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cache: KVCache,
    page_table: ArrayLike,
    start: ArrayLike,
    *,
    query_seq_lengths: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    invariant: bool = False,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: AttentionConfig | None = None,
) -> tuple[jax.Array, KVCache]:
    """Writes new tokens' keys and values to a paged cache, and runs causal attention over it. It has no gradient.

    It serves prefill, chunked prefill and decoding. The cache is updated in place if `jit` is given it as a donated
    argument or a loop's carry. A sequence raises if it overflows its page table, uses a page that does not exist, or
    writes to the same page as another. If that is traced, its output is NaN and it writes nothing.

    Args:
      query: the new tokens', `[B, T, N, H]`.
      key: `[B, T, K, H]`, where K divides N.
      value: `[B, T, K, H]`.
      cache: keys and values are rounded to its dtype, the new ones too.
      page_table: `[B, P]`, each sequence's pages in order. Sequences may share those that they do not write to. An
        entry that no new token sees may hold anything.
      start: `[B]`, how many tokens each sequence has cached already.
      query_seq_lengths: `[B]`, how many of the T are real. The others are not written, and give 0.
      scale: as in `attention`.
      local_window_size: how many earlier keys a query sees.
      logits_soft_cap: scores become cap·tanh(score/cap).
      sinks: `[N]` scores that join each softmax and have no value.
      invariant: whether a query's output has the same bits however the sequence is cut into calls, and in `attention`.
      policy: how to round the products. None narrows nothing. That of an 8-bit cache means `pk.BF16`.
      implementation: "auto" (or None), "tpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The output `[B, T, N, H]`, in the dtype of the inputs or an explicit policy's output dtype; and the new cache.
    """
    return paged_shard(**locals(), split=Split())


def paged_shard(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cache: KVCache,
    page_table: ArrayLike,
    start: ArrayLike,
    *,
    split: Split,
    query_seq_lengths: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    invariant: bool = False,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: AttentionConfig | None = None,
) -> tuple[jax.Array, KVCache]:
    """`paged_attention` on one device's shards of a call that is `split`."""
    q, k, v = _checked_tokens(query, key, value, cache, split)
    batch, tokens, heads, head_size = q.shape
    resolved_policy = _resolved_policy(policy, cache, invariant, q, k, v)
    if sinks is not None:
        sinks = arguments.shaped("sinks", arguments.floats("sinks", sinks), (heads,))
    sequences = _checked_sequences(page_table, start, query_seq_lengths, batch, tokens)
    window = checks.window(local_window_size, is_causal=True)
    places.check(sequences, Limits(len(cache.pages), cache.page_size, tokens, window))
    checks.scale_is_static_if_invariant(scale, invariant)
    if isinstance(scale, jax.core.Tracer):
        q, scale = api.scaled_query(q, scale, lengths=None), 1.0
    options = checks.options(resolved_policy, config, head_size, scale, logits_soft_cap, window, invariant)
    return _compiled(options, backend.resolve(implementation), split, Arrays(q, k, v, sinks, cache, sequences))


def _checked_tokens(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, cache: KVCache, split: Split
) -> tuple[jax.Array, jax.Array, jax.Array]:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache: expected a pk.KVCache, got {type(cache).__name__}")
    kv_heads, head_size = cache.pages.shape[1], cache.head_size
    q = arguments.floats("query", query)
    heads = q.shape[2] * jax.lax.axis_size(split.shared_heads) if q.ndim == 4 else 0
    if not heads or heads % kv_heads or q.shape[3] != head_size:
        expected = f"[batch, length, a multiple of the cache's {kv_heads} heads, its size {head_size}]"
        raise ValueError(f"query: expected shape {expected}, got {q.shape}")
    shape = (*q.shape[:2], kv_heads, head_size)
    k, v = (arguments.shaped(name, arguments.floats(name, x), shape) for name, x in (("key", key), ("value", value)))
    return q, k, v


def _resolved_policy(
    policy: PrecisionPolicy | None, cache: KVCache, invariant: bool, *operands: jax.Array
) -> PrecisionPolicy:
    dtypes = [x.dtype for x in operands]
    if cache.scales is not None and getattr(policy, "operand_dtype", None) == cache.pages.dtype:
        policy = BF16.with_output(policy.output_dtype)  # type: ignore[union-attr]
    # Earlier calls may have written all 24 bits. But to match `attention`, only the operands may count.
    if policy is None and cache.pages.dtype == jnp.float32 and invariant is not True:
        return resolve_policy(paged_attention, None, jnp.float32).with_output(jnp.result_type(*dtypes))
    return resolve_policy(paged_attention, policy, *dtypes)


def _checked_sequences(
    page_table: ArrayLike, start: ArrayLike, lengths: ArrayLike | None, batch: int, tokens: int
) -> Sequences:
    table = arguments.integers("page_table", page_table)
    if table.ndim != 2 or len(table) != batch or not table.shape[1]:
        raise ValueError(f"page_table: expected shape [{batch}, at least one page], got {table.shape}")
    length = checks.lengths("query_seq_lengths", np.full(batch, tokens) if lengths is None else lengths, batch, tokens)
    start = checks.int32("start", start, [(batch,)])
    return Sequences(checks.int32("page_table", table, [table.shape]), start, length)  # type: ignore[arg-type]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _write_and_attend(options: Options, chosen: Backend, split: Split, arrays: Arrays) -> tuple[jax.Array, KVCache]:
    query, key, value, sinks, cache, sequences = arrays
    if not query.size:
        return jnp.zeros_like(query, options.policy.output_dtype), cache
    implementation = IMPLEMENTATIONS[chosen.implementation]
    tokens = query.shape[1]
    sequences = sequences._replace(page_table=split.own_page_numbers(sequences.page_table, len(cache.pages)))
    limits = Limits(len(cache.pages), cache.page_size, tokens, options.window)
    sequences, is_bad = places.without_mistakes(sequences, limits, split.from_all_writers)

    cache = implementation.write(chosen, cache, *split.from_all_writers((key, value, sequences)))
    heads = Heads.of(query.shape[2], key.shape[2], split)
    out = implementation.attend(options, chosen, Queries(query, sinks, sequences, heads), cache)
    out = masks.zero_padding(out, sequences.length).astype(options.policy.output_dtype)
    return jnp.where(is_bad[:, None, None, None], jnp.nan, out), cache


@_write_and_attend.defjvp
def _no_gradient(*_: PyTree) -> NoReturn:
    raise NotImplementedError(
        "paged_attention has no gradient. Train with pk.attention, which gives the same bits if both have "
        "invariant=True. To sample inside a differentiated function, pass it lax.stop_gradient of its arguments."
    )


_compiled = jax.jit(_write_and_attend, static_argnums=(0, 1, 2))
