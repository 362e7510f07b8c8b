"""Ring attention: a sequence that is split between devices, inside `shard_map`.

Each device keeps its queries. The shards of keys and values are passed round the mesh axis, one device on at each
step. A device attends to the shard that it holds, and merges the result into what it has, as the online softmax merges
tiles. The backward pass sends the keys round again, with their float32 gradients, so no device ever holds more than a
shard or two.

In shapes, T and S count one device's queries and keys.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from pallas_kernels.core import arguments, autodiff, backend, vma
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.op import resolve_policy, standard_promotion
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import Index, MeshAxis
from pallas_kernels.numerics import elementary
from pallas_kernels.ops.attention import api, checks
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.plan import Results

Staying = TypeVar("Staying")
Travelling = TypeVar("Travelling")


class _Queries(NamedTuple):
    """What stays on a device. A bias and a mask cover the keys of all devices, unless their last axis has size 1."""

    query: Float[Array, "B T N H"]
    bias: jax.Array | None
    mask: jax.Array | None = None
    segment_ids: jax.Array | None = None
    # These three count in the whole sequence.
    q_offset: jax.Array | None = None
    query_lengths: Int[Array, " B"] | None = None
    key_lengths: Int[Array, " B"] | None = None


class _Keys(NamedTuple):
    """What is passed from device to device."""

    key: Float[Array, "B S K H"]
    value: Float[Array, "B S K V"]
    segment_ids: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class _Rotation:
    """The passing of the keys round a mesh axis.

    Attributes:
      axis: the mesh axis that splits the sequence.
      keys_per_device: S.
      attend_locally: `api.attend`, with the static arguments bound.
    """

    axis: MeshAxis
    keys_per_device: int
    attend_locally: Callable[..., Results]

    def run(
        self,
        body: Callable[[jax.Array, _Keys, Staying, Travelling], tuple[Staying, Travelling]],
        queries: _Queries,
        keys: _Keys,
        staying: Staying,
        travelling: Travelling,
    ) -> tuple[Staying, Travelling]:
        """Folds `body(step, keys, staying, travelling)` over a full turn.

        `travelling` moves on with the keys after each step, so it ends on the device where it began.
        """
        devices = lax.axis_size(self.axis)
        to_next_device = [(device, (device + 1) % devices) for device in range(devices)]

        def one_step(step: jax.Array, carry: tuple[_Keys, Staying, Travelling]) -> tuple[_Keys, Staying, Travelling]:
            keys, staying, travelling = carry
            staying, travelling = body(step, keys, staying, travelling)
            keys = lax.ppermute(keys, self.axis, to_next_device)
            travelling = lax.ppermute(travelling, self.axis, to_next_device)
            return keys, staying, travelling

        carry = vma.vary_over((keys, staying, travelling), vma.varying_axes((queries, keys)))
        _, staying, travelling = lax.fori_loop(0, devices, one_step, carry)
        return staying, travelling

    def first_key(self, step: Index) -> jax.Array:
        """The position in the whole sequence of the keys that this device holds at `step`."""
        home_device = (lax.axis_index(self.axis) - step) % lax.axis_size(self.axis)
        return home_device * self.keys_per_device

    def held_columns(self, x: jax.Array, step: Index) -> jax.Array:
        """The part of a bias or a mask that belongs to the keys held at `step`."""
        if x.shape[-1] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, self.first_key(step), self.keys_per_device, axis=x.ndim - 1)

    def add_to_held_columns(self, total: jax.Array, step: Index, x: jax.Array) -> jax.Array:
        """`total`, with `x` added to its `held_columns`."""
        first = 0 if total.shape[-1] == 1 else self.first_key(step)
        return lax.dynamic_update_slice_in_dim(total, self.held_columns(total, step) + x, first, axis=total.ndim - 1)

    def attend(self, step: Index, queries: _Queries, keys: _Keys, held_bias: jax.Array | None) -> Results:
        """This device's queries against the keys that it holds at `step`. `held_bias` is already cut to them."""
        first_query = lax.axis_index(self.axis) * queries.query.shape[1]
        first_key = self.first_key(step)
        q_offset = 0 if queries.q_offset is None else queries.q_offset
        return self.attend_locally(
            queries.query,
            keys.key,
            keys.value,
            held_bias,
            None if queries.mask is None else self.held_columns(queries.mask, step),
            q_offset=q_offset + first_query - first_key,
            segment_ids=None if keys.segment_ids is None else (queries.segment_ids, keys.segment_ids),
            query_seq_lengths=_counted_from(first_query, queries.query_lengths),
            key_value_seq_lengths=_counted_from(first_key, queries.key_lengths),
        )


def attention(
    *,
    axis: MeshAxis,
    query: Float[Array, "B T N H"],
    key: Float[Array, "B S K H"],
    value: Float[Array, "B S K V"],
    bias: Float[Array, "..."] | None = None,
    mask: Bool[Array, "..."] | None = None,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    q_offset: jax.Array | None = None,
    segment_ids: jax.Array | tuple[jax.Array, jax.Array] | None = None,
    query_seq_lengths: Int[Array, " B"] | None = None,
    key_value_seq_lengths: Int[Array, " B"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: Float[Array, " N"] | None = None,
    return_residual: bool = False,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: AttentionConfig | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`pk.attention` on one device's shards of a sequence that the mesh axis `axis` splits.

    The other arguments and the results are those of `pk.attention`. The query, key, value and segment ids are this
    device's shards. A bias or a mask has this device's queries and all devices' keys. The offset and the lengths count
    in the whole sequence.
    """
    policy = resolve_policy(api.attention, policy, query.dtype, key.dtype, value.dtype)
    _, queries_per_device, heads, _ = query.shape
    _, keys_per_device, _, _ = key.shape
    all_queries = lax.axis_size(axis) * queries_per_device
    all_keys = lax.axis_size(axis) * keys_per_device
    checks.offset_is_given_if_needed(q_offset, checks.window(local_window_size, is_causal), all_queries, all_keys)
    for name, x in (("bias", bias), ("mask", mask)):
        if x is not None and x.shape[-1:] not in ((1,), (all_keys,)):
            raise ValueError(f"{name}: expected a last axis of 1 or {all_keys} keys, got shape {x.shape}")

    if isinstance(scale, jax.Array):
        first_query = lax.axis_index(axis) * queries_per_device
        query = api.scaled_query(query, scale, _counted_from(first_query, query_seq_lengths))
        scale = 1.0
    query_ids, key_ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
    attend_locally = functools.partial(
        api.attend,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sinks=None,  # They must count once, and not once for each shard.
        return_residual=True,
        policy=policy.with_output(jnp.float32),
        implementation=implementation,
        config=config,
    )
    results = _attend(
        _Rotation(axis, keys_per_device, attend_locally),
        _Queries(query, bias, mask, query_ids, q_offset, query_seq_lengths, key_value_seq_lengths),
        _Keys(key, value, key_ids),
    )

    sees_keys = results.m != -jnp.inf
    if sinks is not None:  # A sink is one more key, whose value is 0.
        sinks = arguments.shaped("sinks", sinks, (heads,)).astype(jnp.float32)
        results = _merged(results, Results(out=jnp.float32(0), m=sinks, log_l=jnp.float32(0)))
    out = jnp.where(sees_keys[..., None], results.out, 0).astype(policy.output_dtype)
    return (out, results.m + results.log_l) if return_residual else out


def _counted_from(first: Index, lengths: Int[Array, " B"] | None) -> Int[Array, " B"] | None:
    """Lengths in the whole sequence, as those of a shard that begins at `first`. They may lie beyond either end."""
    return None if lengths is None else lengths.astype(jnp.int32) - first


def _weight(part: Results, m: jax.Array, log_l: jax.Array | int = 0) -> Float[Array, "B T N"]:
    """Σ exp(score) over the keys of `part`, divided by exp(m + log_l)."""
    is_empty = part.m == -jnp.inf
    m_difference = jnp.where(is_empty, 0, part.m - m)
    return jnp.where(is_empty, 0, jnp.exp(m_difference + (part.log_l - log_l)))


def _merged(a: Results, b: Results) -> Results:
    """Attention over the keys of both."""
    m = lax.stop_gradient(jnp.maximum(a.m, b.m))
    a_weight = _weight(a, m)
    b_weight = _weight(b, m)
    l = jnp.where(m == -jnp.inf, 1, a_weight + b_weight)
    acc = a_weight[..., None] * a.out + b_weight[..., None] * b.out
    out = acc * elementary.reciprocal(l)[..., None]
    return Results(out, m, log_l=elementary.log(l, backend.resolve("auto").ulps))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@standard_promotion
def _attend(rotation: _Rotation, queries: _Queries, keys: _Keys) -> Results:
    """This device's queries against all the keys, in float32 and without sinks."""

    def add_shard(step: jax.Array, held: _Keys, so_far: Results, _: None) -> tuple[Results, None]:
        held_bias = None if queries.bias is None else rotation.held_columns(queries.bias, step)
        return _merged(so_far, rotation.attend(step, queries, held, held_bias)), None

    batch, length, heads, _ = queries.query.shape
    no_keys = Results(
        out=jnp.zeros((batch, length, heads, keys.value.shape[-1]), jnp.float32),
        m=jnp.full((batch, length, heads), -jnp.inf, jnp.float32),
        log_l=jnp.zeros((batch, length, heads), jnp.float32),
    )
    results, _ = rotation.run(add_shard, queries, keys, staying=no_keys, travelling=None)
    return results


@standard_promotion
def _attend_fwd(rotation: _Rotation, *primals: PyTree) -> tuple[Results, PyTree]:
    (queries, keys), requests = autodiff.values_and_requests(primals)
    results = _attend(rotation, queries, keys)
    return results, (queries, keys, results, requests)


@standard_promotion
def _attend_bwd(rotation: _Rotation, saved: PyTree, cotangents: Results) -> tuple[_Queries, _Keys]:
    """Repeats each step's attention, and pulls that step's share of the cotangents back through it."""
    queries, keys, whole, requests = saved
    queries, keys = vma.vary_alike((queries, keys))
    d_whole = autodiff.with_zeros(autodiff.without_symbolic_zeros(cotangents), whole)
    query_dtypes, _ = autodiff.gradient_dtypes(requests)
    trains_bias = query_dtypes.bias is not None

    def add_shard(step: jax.Array, held: _Keys, d_queries: _Queries, d_keys: _Keys) -> tuple[_Queries, _Keys]:
        held_bias = None if queries.bias is None else rotation.held_columns(queries.bias, step)

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, trained_bias: jax.Array | None) -> Results:
            bias = trained_bias if trains_bias else held_bias
            return rotation.attend(step, queries._replace(query=query), held._replace(key=key, value=value), bias)

        # A gradient has its argument's dtype, and these must be summed in float32.
        primals = _in_float32((queries.query, held.key, held.value, held_bias if trains_bias else None))
        part, pull_back = jax.vjp(attend, *primals)
        dq, dk, dv, d_bias = pull_back(_cotangents_of_part(part, whole, d_whole))
        if d_queries.bias is not None:
            d_bias = rotation.add_to_held_columns(d_queries.bias, step, d_bias)
        return _Queries(d_queries.query + dq, d_bias), _Keys(d_keys.key + dk, d_keys.value + dv)

    trained = _Queries(queries.query, queries.bias if trains_bias else None), _Keys(keys.key, keys.value)
    d_queries, d_keys = jax.tree.map(jnp.zeros_like, _in_float32(trained))
    gradients = rotation.run(add_shard, queries, keys, staying=d_queries, travelling=d_keys)
    return autodiff.finish_gradients(requests, gradients)


_attend.defvjp(_attend_fwd, _attend_bwd, symbolic_zeros=True)


def _cotangents_of_part(part: Results, whole: Results, d_whole: Results) -> Results:
    """The backward pass of merging: the whole output is Σ weight·out over the parts, whose weights are a softmax."""
    weight = _weight(part, whole.m, whole.log_l)
    d_log_l = weight * (d_whole.log_l + (d_whole.out * (part.out - whole.out)).sum(axis=-1))
    return Results(out=weight[..., None] * d_whole.out, m=jnp.zeros_like(weight), log_l=d_log_l)


def _in_float32(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)
