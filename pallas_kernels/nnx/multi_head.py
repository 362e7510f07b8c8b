"""Our attention inside Flax's multi-head attention layers."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import sharding
from pallas_kernels.core.op import standard_promotion
from pallas_kernels.core.precision import BF16, BF16X3, FP32, PrecisionPolicy
from pallas_kernels.core.types import Shape
from pallas_kernels.nnx import calling_layer
from pallas_kernels.ops.attention.api import attention

_POLICIES = {lax.Precision.DEFAULT: BF16, lax.Precision.HIGH: BF16X3, lax.Precision.HIGHEST: FP32}
_MESH_KEYWORDS = {*inspect.signature(sharding.attention).parameters} - {*inspect.signature(attention).parameters}


@standard_promotion
def attention_fn(
    query: Float[Array, "*batch T N H"],
    key: Float[Array, "*batch S K H"],
    value: Float[Array, "*batch S K V"],
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: object = None,
    is_causal: bool = False,
    causal: bool = False,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    **options: Any,
) -> Float[Array, "*batch T N V"]:
    """An `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    The layer passes most of the arguments; bind any others with `functools.partial`. While a layer decodes, causality
    and windows count from the query's place in its cache.

    Args:
      query: `[..., T, N, H]`, with any number of batch axes.
      key: `[..., S, K, H]`, where K divides N.
      value: `[..., S, K, V]`.
      bias: floats that broadcast to `[..., N, T, S]`.
      mask: broadcasts likewise. A query sees a key where it is not 0.
      dropout_rate: must be 0, unless `deterministic` is True.
      deterministic: turns dropout off.
      dropout_rng: ignored.
      broadcast_dropout: ignored.
      dtype: the dtype to compute in; by default that of the query, key and value.
      precision: picks the policy, unless one is bound: `BF16` for DEFAULT, `BF16X3` for HIGH and `FP32` for HIGHEST.
        None narrows nothing.
      module: must be None. Flax passes it to record the attention weights, under `sow_weights=True`.
      is_causal: a query sees no key after its position.
      causal: the same as `is_causal`.
      qk_attn_weights_einsum: must be None.
      attn_weights_value_einsum: must be None.
      **options: keywords of `pk.attention`. With any of the axes of `sharding.attention`, that is called instead.

    Returns:
      The output, `[..., T, N, V]`.

    Raises:
      NotImplementedError: for whatever needs the attention weights, which flash attention never holds.
    """
    if dropout_rate > 0 and not deterministic:
        raise _needs_the_weights("dropout_rate", "set it to 0, or pass deterministic=True")
    if module is not None:
        raise _needs_the_weights("sow_weights", "use Flax's own attention_fn to look at them")
    if qk_attn_weights_einsum or attn_weights_value_einsum:
        raise _needs_the_weights("qk_attn_weights_einsum", "leave both einsums unset")

    dtype = dtype or jnp.result_type(query, key, value)
    if precision is not None:
        options.setdefault("policy", _policy(precision).with_output(dtype))

    layer = calling_layer.find()
    is_causal = is_causal or causal or layer.binds_causal
    if layer.decode_position is not None and query.shape[-3] != key.shape[-3]:
        # A bound offset shifts every position alike, as it does in a call on the whole sequence.
        bound_offset = options.get("q_offset")
        options["q_offset"] = layer.decode_position + (0 if bound_offset is None else bound_offset)

    batch_shape = query.shape[:-3]
    is_sharded = not _MESH_KEYWORDS.isdisjoint(options)
    op: Callable[..., jax.Array] = sharding.attention if is_sharded else attention
    out = op(
        _with_one_batch_axis(query.astype(dtype), batch_shape),
        _with_one_batch_axis(key.astype(dtype), batch_shape),
        _with_one_batch_axis(value.astype(dtype), batch_shape),
        None if bias is None else _with_one_batch_axis(bias, batch_shape),
        None if mask is None else _with_one_batch_axis(mask != 0, batch_shape),
        is_causal=is_causal,
        **options,
    )
    return out if len(batch_shape) == 1 else out.reshape(*batch_shape, *out.shape[1:])


def _needs_the_weights(name: str, fix: str) -> NotImplementedError:
    return NotImplementedError(f"{name}: flash attention never holds the attention weights; {fix}")


def _policy(precision: lax.PrecisionLike) -> PrecisionPolicy:
    if not isinstance(precision, str | lax.Precision):
        raise NotImplementedError(f"precision: expected None or one lax.Precision, got {precision!r}; bind policy=")
    return _POLICIES[lax.Precision(precision)]


def _with_one_batch_axis(x: jax.Array, batch_shape: Shape) -> jax.Array:
    """`x` with one axis before its last three. That has size 1 if `x` is the same for all examples."""
    x = x.reshape((1,) * (3 - x.ndim) + x.shape)
    if math.prod(x.shape[:-3]) > 1:
        x = jnp.broadcast_to(x, batch_shape + x.shape[-3:])
    return x if x.ndim == 4 else x.reshape(-1, *x.shape[-3:])
