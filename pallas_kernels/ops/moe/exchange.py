"""Expert parallelism: sends each row to the device that has its expert, and back.

Every device sorts its own rows over all the experts, so those for one expert are one slice. A receiver lays the slices
out by expert, and within that by sender, which is what the grouped products take. No row is dropped, so its buffer has
room for all the rows of all the devices. Only the rows that it gets are ever written or read.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.core import vma
from pallas_kernels.core.meshes import AxisNames
from pallas_kernels.core.op import standard_promotion


class Route(NamedTuple):
    """The tables of `lax.ragged_all_to_all`. Each has an entry for each device, and within that for each slice.

    Attributes:
      input_offsets: where each slice that is sent begins.
      send_sizes: its rows.
      output_offsets: where it begins on the device that gets it.
      recv_sizes: the rows of each slice that arrives.
    """

    input_offsets: Int[Array, " E"]
    send_sizes: Int[Array, " E"]
    output_offsets: Int[Array, " E"]
    recv_sizes: Int[Array, " E"]


class Routes(NamedTuple):
    there: Route
    back: Route
    own_sizes: Int[Array, " own_experts"]  # The rows that each of this device's experts gets.


class Link(NamedTuple):
    """The mesh axes of an exchange, and whether the compiler has `ragged_all_to_all`."""

    axes: AxisNames
    is_ragged: bool


def routes(sizes: Int[Array, " E"], axes: AxisNames) -> Routes:
    """From this device's rows for each expert."""
    me, devices = lax.axis_index(axes), lax.axis_size(axes)
    all_sizes = lax.all_gather(sizes, axes).reshape(devices, devices, -1)  # [sender, receiver, its expert]

    def starts(lengths: jax.Array) -> jax.Array:
        """Of slices that follow each other along the last two axes."""
        ends = jnp.cumsum(lengths.reshape(devices, -1), axis=1, dtype=jnp.int32)
        return ends.reshape(lengths.shape) - lengths

    at_sender = starts(all_sizes)
    at_receiver = starts(all_sizes.transpose(1, 2, 0)).transpose(2, 0, 1)
    there = Route(at_sender[me], all_sizes[me], at_receiver[me], all_sizes[:, me])
    back = Route(at_receiver[:, me], all_sizes[:, me], at_sender[:, me], all_sizes[me])
    there, back = jax.tree.map(jnp.ravel, (there, back))
    return Routes(there, back, own_sizes=all_sizes[:, me].sum(0, dtype=jnp.int32))


def send(link: Link, rows: Float[Array, "M D"], route: Route, capacity: int) -> Float[Array, "capacity D"]:
    """Each slice of `rows` arrives at its offset on its device. All other rows of the result may hold anything."""
    if link.is_ragged:
        unwritten = vma.vary_over(lax.empty((capacity, rows.shape[1]), rows.dtype), vma.varying_axes(rows))
        return lax.ragged_all_to_all(rows, unwritten, *route, axis_name=link.axes)

    # A CPU gathers everything, and picks its rows. The others are NaN, so that reading one would show.
    me, devices = lax.axis_index(link.axes), lax.axis_size(link.axes)
    source, size, target, _ = (lax.all_gather(x, link.axes).reshape(devices, devices, -1)[:, me] for x in route)
    source += jnp.arange(devices, dtype=jnp.int32)[:, None] * len(rows)
    into_slice = jnp.arange(capacity, dtype=jnp.int32)[:, None] - target.ravel()
    is_inside = (into_slice >= 0) & (into_slice < size.ravel())
    row = jnp.where(is_inside, source.ravel() + into_slice, 0).sum(axis=1, dtype=jnp.int32)
    return jnp.where(is_inside.any(axis=1)[:, None], lax.all_gather(rows, link.axes, tiled=True)[row], jnp.nan)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
@standard_promotion
def exchange(link: Link, capacities: tuple[int, int], rows: jax.Array, route: Route, reverse: Route) -> jax.Array:
    """`send` from a buffer of the first capacity to one of the second. Its gradient takes the `reverse` route."""
    return send(link, rows, route, capacities[1])


def _exchange_fwd(
    link: Link, capacities: tuple[int, int], rows: jax.Array, route: Route, reverse: Route
) -> tuple[jax.Array, tuple[Route, Route]]:
    return exchange(link, capacities, rows, route, reverse), (reverse, route)


def _exchange_bwd(
    link: Link, capacities: tuple[int, int], reversed_routes: tuple[Route, Route], d_rows: jax.Array
) -> tuple[jax.Array, None, None]:
    return exchange(link, (capacities[1], capacities[0]), d_rows, *reversed_routes), None, None


exchange.defvjp(_exchange_fwd, _exchange_bwd)
