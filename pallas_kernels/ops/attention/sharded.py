"""Attention split by batch, by heads, and by sequence."""

import dataclasses
import inspect
import math
from typing import cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from pallas_kernels.core import arguments, backend, gathered, meshes
from pallas_kernels.core.backend import Backend, GpuOffer, Implementation
from pallas_kernels.core.meshes import AxisNames
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import Keywords
from pallas_kernels.ops.attention import api, checks, context
from pallas_kernels.ops.attention.context import KeyExchange
from pallas_kernels.ops.attention.implementations import IMPLEMENTATIONS, Tiled
from pallas_kernels.ops.attention.masks import Positions, SegmentIds
from pallas_kernels.ops.attention.order import SequenceOrder
from pallas_kernels.ops.attention.plan import Arrays, Call, Options, Results


def checked_options(sequence_order: SequenceOrder | None, key_exchange: KeyExchange | None) -> Keywords:
    """Those of the two that are given."""
    given = {"sequence_order": (sequence_order, SequenceOrder), "key_exchange": (key_exchange, KeyExchange)}
    return {name: arguments.one_of(name, x, get_args(kind)) for name, (x, kind) in given.items() if x is not None}


@dataclasses.dataclass(frozen=True)
class _Static:
    """A `Call` without its arrays, and how it is split.

    Attributes:
      shared_key_axes: the axes that split the query heads further than the key heads.
      sequence: None if no sequence is split.
    """

    options: Options
    explicit_policy: PrecisionPolicy | None
    return_residual: bool
    implementation: Implementation | None
    shared_key_axes: AxisNames
    sequence: tuple[context.Schedule, Backend] | None


def attention(partition: Partition, given: Keywords) -> PyTree:
    """Examples and heads are independent. For a split sequence, see `context.py`."""
    given = dict(given)
    own_options = checked_options(given.pop("sequence_order", None), given.pop("key_exchange", None))
    bound = inspect.signature(api.attention).bind(**given)
    bound.apply_defaults()
    given = bound.arguments
    implementation = given.pop("implementation")
    checks.scale_is_static_if_invariant(given["scale"], given["invariant"])
    traced_scale = None
    if isinstance(given["scale"], jax.core.Tracer):  # Only each device knows which of its queries are padding.
        traced_scale, given["scale"] = given["scale"], 1.0
    call = api.checked_call(**given)

    own_options = {**meshes.declared_options(), **own_options}
    if context.keeps_queries_whole(call, partition, **own_options):
        partition = dataclasses.replace(partition, split={**partition.split, "length": ()})
    if call.options.is_invariant and partition.devices("length") < partition.devices("keys"):  # Nothing may be merged.
        partition = dataclasses.replace(partition, split={**partition.split, "keys": partition.axes("length")})
    has_offset = given["q_offset"] is not None
    static = _Static(
        call.options,
        call.explicit_policy,
        call.return_residual,
        implementation,
        shared_key_axes=partition.axes("heads")[len(partition.axes("kv_heads")) :],
        sequence=_sequence(partition, call, implementation, has_offset, **own_options),
    )
    arrays = call.arrays._asdict()
    positions = arrays.pop("positions")
    arrays |= {
        "scale": traced_scale,
        "q_offset": positions.q_offset if has_offset else None,
        "segment_ids": positions.segment_ids,
        "query_seq_lengths": positions.query_lengths,
        "key_value_seq_lengths": positions.key_lengths,
    }
    results = partition.map(_on_each_device, arrays | {"static": static})
    return api.public_results(results, np.ndim(given["query"]), call.return_residual)


def _sequence(
    partition: Partition,
    call: Call,
    implementation: Implementation | None,
    has_offset: bool,
    sequence_order: SequenceOrder = "natural",
    key_exchange: KeyExchange = "auto",
) -> tuple[context.Schedule, Backend] | None:
    if sequence_order == "balanced":
        _check_balanced(partition, call)
    if partition.devices("length") == partition.devices("keys") == 1 or not call.arrays.query.size:
        return None
    chosen = backend.resolve(implementation, GpuOffer("runs attention in cuDNN, which cannot split a sequence"))
    return context.schedule(call, partition, chosen, has_offset, sequence_order, key_exchange), chosen


def _check_balanced(partition: Partition, call: Call) -> None:
    """The order depends on the number of devices, so the sequences must be split exactly as the caller thinks."""
    declared = meshes.axis_size(partition.mesh, meshes.declared_roles().get("sequence_axis"))
    devices = max(declared, partition.devices("length"), partition.devices("keys"))
    lengths = call.arrays.query.shape[1], call.arrays.key.shape[1]
    is_split = partition.devices("length") == partition.devices("keys") == devices
    if devices > 1 and (not is_split or any(length % (2 * devices) for length in lengths)):
        raise ValueError(
            f"sequence_order: 'balanced' expects queries and keys that are split over all {devices} devices of "
            f"sequence_axis, in lengths that are multiples of {2 * devices}; got {lengths}. Use 'natural' here."
        )


def _on_each_device(
    static: _Static,
    *,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    sinks: jax.Array | None,
    scale: jax.Array | None,
    q_offset: jax.Array | None,
    segment_ids: SegmentIds | None,
    query_seq_lengths: jax.Array | None,
    key_value_seq_lengths: jax.Array | None,
) -> Results:
    if static.shared_key_axes and key.shape[2] > 1:
        key, value = (gathered.moved(x, _own_key_heads, static.shared_key_axes, query.shape[2]) for x in (key, value))
    offset = np.zeros((), np.int32) if q_offset is None else q_offset
    positions = Positions(offset, query_seq_lengths, key_value_seq_lengths, segment_ids)
    arrays = Arrays(query, key, value, bias, sinks, mask, positions)

    if static.sequence is not None:
        schedule, chosen = static.sequence
        tiled = cast(Tiled, IMPLEMENTATIONS[chosen.implementation])
        results = context.attend(schedule, tiled, static.options, chosen, arrays, scale)
    else:
        if scale is not None:
            arrays = arrays._replace(query=api.scaled_query(query, scale, query_seq_lengths))
        call = Call(arrays, static.options, static.explicit_policy, static.return_residual)
        results = api.attend(call, static.implementation)
    return results if static.return_residual else results._replace(m=None, log_l=None)  # type: ignore[arg-type]


def _own_key_heads(x: Float[Array, "B S K H"], axes: AxisNames, heads: int) -> Float[Array, "B S own H"]:
    """Of the key heads that the devices along `axes` share, those of this device's query `heads`.

    If its heads do not make whole groups, a key head is repeated for each of the equal parts that they do make.
    """
    group_size = heads * lax.axis_size(axes) // x.shape[2]
    first_head = lax.axis_index(axes) * heads
    parts = range(0, heads, math.gcd(heads, group_size))
    return jnp.concatenate([lax.dynamic_slice_in_dim(x, (first_head + i) // group_size, 1, axis=2) for i in parts], 2)
