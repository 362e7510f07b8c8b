"""Attention through cuDNN: which calls it can serve with our meaning, and how it is called."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from pallas_kernels.core import autodiff, chips, gathered, vma
from pallas_kernels.core.backend import Backend, GpuOffer
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.ops.attention import masks
from pallas_kernels.ops.attention.plan import Call, Results

_AMPERE = (8, 0)  # Compute capabilities.
_HOPPER_MAJOR = 9

# Arguments that JAX does not pass on to cuDNN, or that would lose something there.
_UNSERVED = {
    "bias": "it would be rounded to 16 bits, and a row that it hides whole would not give 0",
    "mask": "a query that sees no key would not give 0",
    "return_residual": "it would be rounded to 16 bits, and have no gradient",
    "invariant": "the order of its sums depends on the shapes",
    **dict.fromkeys(("q_offset", "segment_ids", "logits_soft_cap", "sinks"), "JAX does not pass it to cuDNN"),
}


class Request(NamedTuple):
    """What decides whether cuDNN can serve a call."""

    dtypes: tuple[np.dtype, ...]  # Of the query, key and value.
    policy: PrecisionPolicy | None  # As the caller gave it.
    queries: int
    keys: int
    head_size: int
    value_size: int
    scale: float = 1.0
    window: masks.Window = masks.Window()
    given: frozenset[str] = frozenset()  # The names of the other arguments that have an effect.
    checkpoint_name: str | None = None

    @property
    def dtype(self) -> DTypeLike | None:
        """The 16-bit dtype in which the call may run, if there is one."""
        if self.policy is not None:
            is_bf16 = self.policy.dot == "bf16" and self.policy.output_dtype == jnp.bfloat16
            return jnp.bfloat16 if is_bf16 else None
        common = jnp.result_type(*self.dtypes)
        return None if common == jnp.float32 else common


class _QKV(NamedTuple):
    query: Float[Array, "B T N H"]
    key: Float[Array, "B S K H"]
    value: Float[Array, "B S K H"]


class _Operands(NamedTuple):
    qkv: _QKV
    key_lengths: Int[Array, " B"] | None


_PullBack = Callable[[jax.Array], tuple[_QKV]]  # From `jax.vjp`. It is a pytree that holds cuDNN's residuals.


def offer(call: Call) -> GpuOffer:
    """Whether cuDNN can serve the call on the present card, and whether "auto" should let it."""
    arrays = call.arrays
    trusted = _are_whole_on_a_card(arrays.query, arrays.key, arrays.value)
    return GpuOffer(obstacle(_request(call), chips.card()), trusted)


def obstacle(request: Request, card: chips.Card | None) -> str | None:
    """Why cuDNN cannot serve the request on that card, or None if it can."""
    if unserved := sorted(request.given & _UNSERVED.keys()):
        return f"cannot take {unserved[0]}: {_UNSERVED[unserved[0]]}"
    if request.dtype is None:
        if request.policy is None:
            got = ", ".join(jnp.dtype(dtype).name for dtype in request.dtypes)
        else:
            got = f"{request.policy} with {request.policy.output_dtype} output"
        return f"runs attention in cuDNN, which takes all bfloat16, all float16, or BF16 with its own output; got {got}"
    if card is None or card.capability < _AMPERE:
        found = card.kind if card else "none"
        return f"runs attention in cuDNN, which needs an Ampere or newer NVIDIA GPU; found {found}"

    major_capability, *_ = card.capability
    most = 256 if major_capability == _HOPPER_MAJOR else 128
    if request.head_size != request.value_size or request.head_size % 8 or request.head_size > most:
        got = f"{request.head_size} and {request.value_size}"
        return f"needs equal head sizes, a multiple of 8 and at most {most} on this card; got {got}"
    if min(request.queries, request.keys) < 2:
        return f"needs at least two queries and two keys, got {request.queries} and {request.keys}"
    if request.scale <= 0:
        return f"needs a positive scale, got {request.scale}"
    if request.window.is_bounded and (request.window.right != 0 or request.queries != request.keys):
        return "takes only causal windows, with as many queries as keys"
    if request.window.left is not None and "key_value_seq_lengths" in request.given:
        return "cannot take a window with key_value_seq_lengths: a query that sees no key would not give 0"
    return None


def _request(call: Call) -> Request:
    arrays, options = call.arrays, call.options
    q_offset = arrays.positions.q_offset
    has_effect = {
        "bias": arrays.bias is not None,
        "mask": arrays.mask is not None,
        "sinks": arrays.sinks is not None,
        "segment_ids": arrays.positions.segment_ids is not None,
        "key_value_seq_lengths": arrays.positions.key_lengths is not None,
        # Only a window reads the offset. If that is a JAX array, its values are not known.
        "q_offset": options.window.is_bounded and (isinstance(q_offset, jax.Array) or q_offset.any()),
        "logits_soft_cap": options.soft_cap is not None,
        "return_residual": call.return_residual,
        "invariant": options.is_invariant,
    }
    _, queries, _, head_size = arrays.query.shape
    _, keys, _, value_size = arrays.value.shape
    return Request(
        dtypes=(arrays.query.dtype, arrays.key.dtype, arrays.value.dtype),
        policy=call.explicit_policy,
        queries=queries,
        keys=keys,
        head_size=head_size,
        value_size=value_size,
        scale=options.scale,
        window=options.window,
        given=frozenset(name for name, is_given in has_effect.items() if is_given),
        checkpoint_name=options.checkpoint_name,
    )


def _are_whole_on_a_card(*arrays: jax.Array) -> bool:
    """False unless that is certain, because XLA refuses to split cuDNN in most ways."""
    if not any(isinstance(x, jax.core.Tracer) for x in arrays):
        return all([device.platform for device in x.devices()] == ["gpu"] for x in arrays)
    return jax.device_count() == 1 or not jax.sharding.get_abstract_mesh().empty  # On a mesh, this is in `shard_map`.


def attend(call: Call, backend: Backend) -> Results:
    """Runs a call that has no `obstacle`. Such a call does not ask for the log-sum-exp."""
    arrays = call.arrays
    qkv = _QKV(arrays.query, gathered.as_array(arrays.key), gathered.as_array(arrays.value))
    out = _attend_without_padding(_request(call), qkv, arrays.positions.query_lengths, arrays.positions.key_lengths)
    return Results(out, m=None, log_l=None)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=0)
def _attend_without_padding(
    request: Request, qkv: _QKV, query_lengths: Int[Array, " B"] | None, key_lengths: Int[Array, " B"] | None
) -> Float[Array, "B T N H"]:
    """Padding is zeroed, since it may be NaN and cuDNN may multiply it by 0."""
    qkv = _QKV(
        query=masks.zero_padding(qkv.query, query_lengths),
        key=masks.zero_padding(qkv.key, key_lengths),
        value=masks.zero_padding(qkv.value, key_lengths),
    )
    # In `shard_map`, a replicated argument's gradient is summed over devices in the dtype that it has here.
    qkv = vma.vary_alike(_cast(qkv, jnp.float32))
    qkv = _cast(qkv, request.dtype)
    if key_lengths is not None:  # An example with no key is given one zeroed key, so that its output is 0.
        key_lengths = jnp.clip(key_lengths, 1, request.keys)
    return masks.zero_padding(_differentiable(request, _Operands(qkv, key_lengths)), query_lengths)


def _cast(qkv: _QKV, dtype: DTypeLike | None) -> _QKV:
    return jax.tree.map(lambda x: x.astype(dtype), qkv)


def _jax_attention(
    request: Request, implementation: Literal["cudnn", "xla"], key_lengths: Int[Array, " B"] | None, qkv: _QKV
) -> Float[Array, "B T N H"]:
    """The request, in the terms of `jax.nn.dot_product_attention`."""
    left, right = request.window
    local_window_size = None
    if left is not None and left < request.keys - 1:  # A wider one hides nothing.
        local_window_size = (left, 0)
    out = jax.nn.dot_product_attention(
        *map(_mapped_in_front, qkv),
        scale=request.scale,
        is_causal=right == 0,
        key_value_seq_lengths=None if key_lengths is None else _mapped_in_front(key_lengths),
        local_window_size=local_window_size,
        implementation=implementation,
    )
    return _mapped_in_front(out)


def _mapped_in_front(x: jax.Array) -> jax.Array:
    """Under `vmap`, cuDNN takes the mapped axis only in front, which is where a reshape leaves it."""
    return x.reshape(1, -1).reshape(x.shape)


# The three `autodiff.Rules`.


def _forward(request: Request, operands: _Operands) -> tuple[jax.Array, _PullBack]:
    return jax.vjp(functools.partial(_jax_attention, request, "cudnn", operands.key_lengths), operands.qkv)


def _backward(
    request: Request, operands: _Operands, pull_back: _PullBack, d_out: jax.Array, dtypes: PyTree
) -> _Operands:
    (gradients,) = pull_back(d_out)
    return _Operands(gradients, key_lengths=None)


def _tangent(request: Request, operands: _Operands, pull_back: _PullBack, tangents: _Operands) -> jax.Array:
    """cuDNN has no forward mode, so this pass runs JAX's plain attention, and it alone holds all the scores."""
    primals = _cast(operands.qkv, jnp.float32)
    directions = _cast(autodiff.with_zeros(tangents.qkv, operands.qkv), jnp.float32)
    plain = functools.partial(_jax_attention, request, "xla", operands.key_lengths)
    with jax.default_matmul_precision("highest"):
        _, d_out = jax.jvp(plain, (primals,), (directions,))
    return d_out


# Like `autodiff.apply`, which would ask cuDNN for its residuals in inference too.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(request: Request, operands: _Operands) -> jax.Array:
    return _jax_attention(request, "cudnn", operands.key_lengths, operands.qkv)


def _differentiable_fwd(request: Request, primals: PyTree) -> tuple[jax.Array, PyTree]:
    operands, gradient_requests = autodiff.values_and_requests(primals)
    out, pull_back = autodiff.named(_forward(request, operands), request.checkpoint_name)
    return out, (operands, pull_back, gradient_requests)


def _differentiable_bwd(request: Request, saved: PyTree, d_out: jax.Array) -> tuple[_Operands]:
    operands, pull_back, gradient_requests = saved
    rules = autodiff.Rules(_forward, _backward, _tangent)
    return (autodiff.pull_back(rules, request, operands, pull_back, gradient_requests, d_out),)


_differentiable.defvjp(_differentiable_fwd, _differentiable_bwd, symbolic_zeros=True)
