"""The public attention function, and the path from its arguments to an implementation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from pallas_kernels.core import arguments, backend
from pallas_kernels.core.backend import Backend, Implementation
from pallas_kernels.core.op import declares, resolve_policy
from pallas_kernels.core.precision import BF16, PrecisionPolicy
from pallas_kernels.core.types import HostOrDeviceArray, ShapeAndDtype
from pallas_kernels.ops.attention import checks, gpu_cudnn, masks
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.implementations import IMPLEMENTATIONS
from pallas_kernels.ops.attention.plan import Arrays, Call, Results


@declares(BF16)
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    q_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    invariant: bool = False,
    checkpoint_name: str | None = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: AttentionConfig | None = None,
) -> Any:
    """Flash attention, with the layout and meanings of `jax.nn.dot_product_attention`.

    float32 inputs get true float32 unless you pass `policy=pk.BF16`. Scores are scaled, capped, biased and masked, in
    that order. A query that sees no key gives 0.

    Args:
      query: `[B, T, N, H]`.
      key: `[B, S, K, H]`, where K divides N.
      value: `[B, S, K, V]`.
      bias: floats that broadcast to `[B, N, T, S]`.
      mask: booleans that broadcast likewise; True lets a query see a key.
      scale: by default 1/√H. A traced one is multiplied into the query, which `BF16` then rounds.
      is_causal: a query sees no key after its position.
      q_offset: the first query's position among the keys, a scalar or `[B]`. Causality and windows need it if T ≠ S.
      segment_ids: `[B, T]` integers, or a tuple of the queries' and the keys'. A query sees its own segment only.
      query_seq_lengths: `[B]`. Later queries give 0.
      key_value_seq_lengths: `[B]`. Later keys and values are ignored, whatever they hold.
      local_window_size: how many keys a query sees on each side of its position, or a (left, right) pair.
      logits_soft_cap: scores become cap·tanh(score/cap).
      sinks: `[N]` scores that join each softmax and have no value.
      return_residual: also return the differentiable float32 log-sum-exp, `[B, T, N]`.
      invariant: whether a query's output has the same bits however the sequence is cut into calls, and in
        `paged_attention`.
      checkpoint_name: names the output and the softmax's statistics, so that a remat policy can keep them.
      policy: how to round. None narrows nothing.
      implementation: "auto" (or None), "tpu", "gpu" (cuDNN), "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The output `[B, T, N, V]`, in the dtype of the inputs or an explicit policy's output dtype. With
      `return_residual`, a pair of that and the log-sum-exp. Both lack any leading axis that `query` lacks.
    """
    checks.mesh_is_seen_if_balanced()
    call = checked_call(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        q_offset=q_offset,
        segment_ids=segment_ids,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        return_residual=return_residual,
        invariant=invariant,
        checkpoint_name=checkpoint_name,
        policy=policy,
        config=config,
    )
    return public_results(attend(call, implementation), jnp.ndim(query), return_residual)


def checked_call(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    *,
    scale: ArrayLike | None,
    is_causal: bool,
    q_offset: ArrayLike | None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None,
    query_seq_lengths: ArrayLike | None,
    key_value_seq_lengths: ArrayLike | None,
    local_window_size: int | tuple[int, int] | None,
    logits_soft_cap: float | None,
    sinks: ArrayLike | None,
    return_residual: bool,
    invariant: bool,
    checkpoint_name: str | None,
    policy: PrecisionPolicy | None,
    config: AttentionConfig | None,
) -> Call:
    """The arguments of `attention`, each in one form."""
    q, k, v = checks.query_key_value(query, key, value)
    batch, queries, heads, head_size = q.shape
    keys = k.shape[1]
    resolved_policy = resolve_policy(attention, policy, q.dtype, k.dtype, v.dtype)

    scores_shape = (batch, heads, queries, keys)
    if bias is not None:
        bias = checks.broadcasts_to_scores("bias", arguments.floats("bias", bias), scores_shape)
    if mask is not None:
        mask = checks.broadcasts_to_scores("mask", arguments.mask("mask", mask), scores_shape)
    if sinks is not None:
        sinks = arguments.shaped("sinks", arguments.floats("sinks", sinks), (heads,))

    window = checks.window(local_window_size, is_causal)
    checks.offset_is_given_if_needed(q_offset, window, queries, keys)
    positions = masks.Positions(
        q_offset=checks.offset(q_offset, batch),
        query_lengths=checks.lengths("query_seq_lengths", query_seq_lengths, batch, queries),
        key_lengths=checks.lengths("key_value_seq_lengths", key_value_seq_lengths, batch, keys),
        segment_ids=checks.segment_ids(segment_ids, batch, queries, keys),
    )

    checks.scale_is_static_if_invariant(scale, invariant)
    if isinstance(scale, jax.core.Tracer):
        q = scaled_query(q, scale, positions.query_lengths)
        scale = 1.0
    if not isinstance(checkpoint_name, str | None):
        raise TypeError(f"checkpoint_name: expected a string or None, got {checkpoint_name!r}")

    options = checks.options(resolved_policy, config, head_size, scale, logits_soft_cap, window, invariant)
    return Call(
        Arrays(q, k, v, bias, sinks, mask, positions),
        options._replace(checkpoint_name=checkpoint_name),
        explicit_policy=policy,
        return_residual=arguments.flag("return_residual", return_residual),
    )


def attend(call: Call, implementation: Implementation | None) -> Results:
    """Runs a call on one device. The log-sum-exp's terms may be None unless the call asks for them."""
    chosen = backend.resolve(implementation, gpu_cudnn.offer(call))
    if not call.arrays.query.size:
        return _empty_results(call.options.policy, call.arrays.query, call.arrays.value)
    return IMPLEMENTATIONS[chosen.implementation].attend(call, chosen)


def public_results(results: Results, query_ndim: int, return_residual: bool) -> Any:
    """What `attention` returns."""
    without_added_axes = (0,) * (4 - query_ndim)
    out = results.out[without_added_axes]
    if return_residual:
        return out, (results.m + results.log_l)[without_added_axes]
    return out


def scaled_query(
    query: Float[Array, "B T N H"], scale: jax.Array, lengths: HostOrDeviceArray | None
) -> Float[Array, "B T N H"]:
    """The query times a traced scale. Padding is zeroed first, or a NaN in it would reach the scale's gradient."""
    scale = arguments.shaped("scale", scale, ())
    return masks.zero_padding(query, lengths).astype(jnp.float32) * scale.astype(jnp.float32)


def default_config(
    query: ShapeAndDtype,
    key: ShapeAndDtype,
    value: ShapeAndDtype,
    has_bias_or_mask: bool,
    window: masks.Window,
    chosen: Backend,
) -> AttentionConfig:
    """The tiles that `config=None` stands for, for arrays with four axes."""
    return IMPLEMENTATIONS[chosen.implementation].default_config(query, key, value, has_bias_or_mask, window, chosen)


@functools.partial(jax.jit, static_argnums=0)
def _empty_results(policy: PrecisionPolicy, query: Float[Array, "B T N H"], value: Float[Array, "B S K V"]) -> Results:
    """For a call with no query. `zeros_like` keeps the mesh axes over which `query` varies."""
    batch, queries, heads, _ = query.shape
    out = jnp.zeros_like(query, policy.output_dtype, shape=(batch, queries, heads, value.shape[-1]))
    term = jnp.zeros_like(query, jnp.float32, shape=(batch, queries, heads))
    return Results(out, m=term, log_l=term)
