"""Context parallelism: attention over a sequence that is split between devices, inside `shard_map`.

The kernels know a mask only as an interval of keys for each query, so they do not care which positions a device holds.
The intervals are worked out in the whole sequence, and then cut down to the keys in hand. Those come in one of four
ways, which `schedule` picks:

    gather    all the keys, for one call of each kernel
    halo      the device's own, and as many of its two neighbours' as a window reaches
    ring      one shard after another, if all would take too much memory (`ring.py`)
    merge     its own alone, if the queries are few. The devices' softmaxes are then merged

Under a causal mask the queries are also dealt out anew, so that each device has the same work (`order.py`).
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core import gathered, mapping
from pallas_kernels.core.backend import Backend
from pallas_kernels.core.meshes import AxisNames
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.numerics import elementary
from pallas_kernels.ops.attention import api, masks, order, ring
from pallas_kernels.ops.attention.implementations import Tiled
from pallas_kernels.ops.attention.order import Layout, SequenceOrder, Share
from pallas_kernels.ops.attention.plan import Arrays, Call, Operands, Options, Results
from pallas_kernels.pallas import tiling

KeyExchange = Literal["auto", "gather", "ring"]

# Gathering is modelled the faster at every size (docs/benchmarks.md), so only memory limits it.
_MOST_OF_HBM = 1 / 8
_HALO_MULTIPLE = 512  # The largest default tile. Tiles of keys then begin where those of queries do.
_SEQUENCE = 1  # The axis of a query, key or value.
_ROWS, _COLUMNS = 2, 3  # The axes of a bias or a mask that count queries and keys.


class Schedule(NamedTuple):
    """All that is static about a split sequence.

    Attributes:
      method: how the keys reach the queries.
      queries: how they are laid out for the kernels.
      keys: how they are laid out before they are gathered, or in a ring.
      comes_balanced: whether the arguments and the results are in the balanced order.
      halo: how many keys a device takes from the one before it, and from the one after.
    """

    method: Literal["gather", "halo", "ring", "merge"]
    queries: Layout
    keys: Layout
    comes_balanced: bool
    halo: tuple[int, int] = (0, 0)


def keeps_queries_whole(
    call: Call, partition: Partition, sequence_order: SequenceOrder = "natural", key_exchange: KeyExchange = "auto"
) -> bool:
    """Whether the devices should merge their softmaxes, although some of them could split the queries."""
    query, key, value = call.arrays.query, call.arrays.key, call.arrays.value
    devices = partition.devices("keys")
    if sequence_order == "balanced" or devices == 1 or call.options.is_invariant:
        return False
    if partition.devices("length") < devices:  # The other devices would repeat the work.
        return True
    typed = mapping.explicit_axes(query)[_SEQUENCE]
    if call.arrays.bias is not None:
        typed += mapping.explicit_axes(call.arrays.bias)[_ROWS]
    is_split_already = any(partition.mesh.shape[axis] > 1 for axis in typed)
    if key_exchange != "auto" or is_split_already or query.shape[1] >= key.shape[1]:
        return False
    # A few queries, as in speculative decoding: their float32 results are smaller than a shard of the cache.
    merged = jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), jnp.float32)
    return tiling.nbytes(merged) < (tiling.nbytes(key) + tiling.nbytes(value)) / devices


def schedule(
    call: Call, partition: Partition, backend: Backend, has_offset: bool, given: SequenceOrder, exchange: KeyExchange
) -> Schedule:
    """For a call on the whole arrays, whose sequences are in the `given` order."""
    arrays, window = call.arrays, call.options.window
    comes_balanced = given == "balanced"
    queries = Layout(partition.axes("length"), arrays.query.shape[1] // partition.devices("length"), comes_balanced)
    keys = Layout(partition.axes("keys"), arrays.key.shape[1] // partition.devices("keys"), comes_balanced)
    if call.options.is_invariant:  # Any other method would change the order of a query's sums.
        if exchange == "ring":
            raise ValueError("key_exchange: expected 'auto' or 'gather' with invariant=True, got 'ring'")
        exchange = "gather"
    elif partition.devices("length") == 1:
        return Schedule("merge", queries, keys, comes_balanced)

    is_aligned = queries == keys and not has_offset and not comes_balanced and not call.options.is_invariant
    if is_aligned and exchange != "ring" and (halo := _halo(window, keys.length)):
        return Schedule("halo", queries, keys, comes_balanced, halo)  # Each device has the same work already.

    if window.is_bounded and queries.length % 2 == 0:
        queries = queries._replace(is_balanced=True)
    if exchange == "auto":
        shards = partition.devices("batch") * min(partition.devices("heads"), arrays.key.shape[2])
        held_bytes = (_gathered_bytes(arrays.key) + _gathered_bytes(arrays.value)) / shards
        exchange = "gather" if held_bytes <= _MOST_OF_HBM * backend.chip.hbm_capacity_bytes else "ring"
    if exchange == "gather" or queries.axes != keys.axes:
        return Schedule("gather", queries, keys, comes_balanced)
    # A ring's steps are in lockstep. They take equally long only if the keys are balanced too.
    keys = keys._replace(is_balanced=queries.is_balanced and keys.length % 2 == 0)
    return Schedule("ring", queries, keys, comes_balanced)


def _halo(window: masks.Window, shard: int) -> tuple[int, int] | None:
    if window.left is None or window.right is None or max(window.left, window.right) > shard:
        return None
    before, after = (min(tiling.round_up(side, _HALO_MULTIPLE), shard) for side in (window.left, window.right))
    return before, after


def _gathered_bytes(x: ShapeAndDtype) -> int:
    """The array and its float32 gradient."""
    return tiling.nbytes(x) + tiling.nbytes(jax.ShapeDtypeStruct(x.shape, jnp.float32))


def attend(
    plan: Schedule, tiled: Tiled, options: Options, backend: Backend, arrays: Arrays, traced_scale: jax.Array | None
) -> Results:
    """One device's results, in the order in which its queries came.

    The query, key and value are its shards. A bias or a mask has its queries and all the keys. The positions cover the
    whole sequence.
    """
    if arrays.bias is not None:  # Devices share it, so its gradient must stay float32 until they have summed it.
        arrays = arrays._replace(bias=arrays.bias.astype(jnp.float32))
    if plan.comes_balanced:
        arrays = _with_natural_columns(arrays, plan.keys.devices)
    must_exchange = plan.queries.is_balanced and not plan.comes_balanced
    if must_exchange:
        arrays = _with_balanced_queries(arrays, plan.queries.axes)

    operands = _operands(plan, options.window, arrays, traced_scale)
    has_padded_queries = arrays.positions.query_lengths is not None
    if plan.method == "merge":
        return _merged(plan.keys, tiled, options, backend, operands, has_padded_queries)
    if plan.method == "ring":
        tiled = dataclasses.replace(tiled, passes=ring.passes(tiled.passes, plan.keys))
    results = tiled.attend_within(options, backend, _with_keys(plan, operands), has_padded_queries)
    if must_exchange:
        return jax.tree.map(lambda x: order.to_natural(x, plan.queries.axes, _SEQUENCE), results)
    return results


def _with_natural_columns(arrays: Arrays, devices: int) -> Arrays:
    """Puts all that covers the whole sequence in the natural order."""
    bias, mask = jax.tree.map(lambda x: order.unshuffled(x, devices, _COLUMNS), (arrays.bias, arrays.mask))
    ids = jax.tree.map(lambda x: order.unshuffled(x, devices, _SEQUENCE), arrays.positions.segment_ids)
    return arrays._replace(bias=bias, mask=mask, positions=arrays.positions._replace(segment_ids=ids))


def _with_balanced_queries(arrays: Arrays, axes: AxisNames) -> Arrays:
    def rows(x: jax.Array) -> jax.Array:
        return x if x.shape[_ROWS] == 1 else order.to_balanced(x, axes, _ROWS)

    bias, mask = jax.tree.map(rows, (arrays.bias, arrays.mask))
    return arrays._replace(query=order.to_balanced(arrays.query, axes, _SEQUENCE), bias=bias, mask=mask)


def _operands(plan: Schedule, window: masks.Window, arrays: Arrays, traced_scale: jax.Array | None) -> Operands:
    """With the intervals of this device's queries among all the keys."""
    own = plan.queries.share()
    query, positions = arrays.query, arrays.positions
    if traced_scale is not None:
        lengths = jax.tree.map(own.count_before, positions.query_lengths)
        query = api.scaled_query(query, traced_scale, lengths)
    if (ids := positions.segment_ids) is not None:
        positions = positions._replace(segment_ids=ids._replace(query=own.take(ids.query)))
    intervals = masks.key_intervals(own.positions(), plan.keys.devices * plan.keys.length, window, positions)
    return Operands(query, arrays.key, arrays.value, arrays.bias, arrays.sinks, arrays.mask, intervals)


def _with_keys(plan: Schedule, operands: Operands) -> Operands:
    """With the keys and values that the passes start from. Each pass fetches them anew, so only shards are saved."""
    keys = plan.keys

    def fetched(x: jax.Array) -> jax.Array:
        if plan.method == "halo":
            return gathered.moved(x, _with_halo, keys.axes, plan.halo)
        if plan.method == "ring":
            is_in_order = keys.is_balanced == plan.comes_balanced
            return x if is_in_order else gathered.moved(x, order.to_balanced, keys.axes, _SEQUENCE)
        if keys.axes:
            x = gathered.moved(x, gathered.all_gather, keys.axes, _SEQUENCE)
        return gathered.moved(x, order.unshuffled, keys.devices, _SEQUENCE) if keys.is_balanced else x

    if plan.method == "halo":
        before, after = plan.halo
        (start,) = keys.share().starts
        operands = Share((start - before,), before + keys.length + after, margin=max(plan.halo)).as_keys(operands)
    return operands._replace(key=fetched(operands.key), value=fetched(operands.value))


def _with_halo(x: jax.Array, axes: AxisNames, halo: tuple[int, int]) -> jax.Array:
    """A shard between the ends of its neighbours'. Beyond the sequence there are zeros, which no query sees."""
    before, after = halo
    forward = [(device, device + 1) for device in range(lax.axis_size(axes) - 1)]
    parts = [x]
    if before:
        parts.insert(0, order.sent(x[:, -before:], axes, forward))
    if after:
        parts.append(order.sent(x[:, :after], axes, [pair[::-1] for pair in forward]))
    return jnp.concatenate(parts, _SEQUENCE)


def _merged(
    keys: Layout, tiled: Tiled, options: Options, backend: Backend, operands: Operands, has_padded_queries: bool
) -> Results:
    """Each device attends to its own keys, and the results are averaged by their shares of the softmax."""
    has_keys = (operands.intervals.start < operands.intervals.stop)[..., None, None]
    if operands.sinks is not None:  # Only one device counts them.
        sinks = jnp.where(lax.axis_index(keys.axes) == 0, operands.sinks.astype(jnp.float32), -jnp.inf)
        operands = operands._replace(sinks=sinks)
    in_float32 = options._replace(policy=options.policy.with_output(jnp.float32))
    part = tiled.attend_within(in_float32, backend, keys.share().as_keys(operands), has_padded_queries)

    m = lax.pmax(lax.stop_gradient(part.m), keys.axes)
    is_empty = part.m == -jnp.inf
    weight = jnp.where(is_empty, 0, jnp.exp(jnp.where(is_empty, 0, lax.stop_gradient(part.m) - m) + part.log_l))
    l, acc = lax.psum((weight, weight[..., None] * part.out), keys.axes)
    l = jnp.where(m == -jnp.inf, 1, l)
    # This `where` keeps out a NaN in the cotangent of a padded query.
    out = jnp.where(has_keys, acc * elementary.reciprocal(l)[..., None], 0)
    return Results(out.astype(options.policy.output_dtype), m, elementary.log(l, backend.ulps))
