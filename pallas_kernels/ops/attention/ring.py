"""Ring attention, for a sequence whose keys are too large to gather.

Each device keeps its queries. The shards of keys and values are passed round the mesh axis, one device on at each
step, and an implementation's own pass runs on the shard in hand. The forward pass merges the results as the online
softmax merges tiles. The backward pass needs only the merged statistics; the keys' float32 gradients travel with them.

The operands have this device's keys and values, and a bias, a mask and intervals that cover all the keys.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.core import vma
from pallas_kernels.numerics import elementary
from pallas_kernels.ops.attention import math as tile_math
from pallas_kernels.ops.attention import order
from pallas_kernels.ops.attention.math import LOG2_E, Statistics, TangentSums
from pallas_kernels.ops.attention.order import Layout, Share
from pallas_kernels.ops.attention.plan import ForwardOutputs, Gradients, Operands, Plan
from pallas_kernels.ops.attention.vjp import Passes

Staying = TypeVar("Staying")
Travelling = TypeVar("Travelling")
Pair = tuple[jax.Array, jax.Array]  # Something of the keys, and the same of the values.


def passes(local: Passes, keys: Layout) -> Passes:
    """The passes over all devices' keys, from those over one shard."""
    ring = _Ring(local, keys)
    return Passes(ring.forward, ring.backward, ring.tangent)


@dataclasses.dataclass(frozen=True)
class _Ring:
    local: Passes
    keys: Layout

    def forward(self, plan: Plan, operands: Operands, out_dtype: DTypeLike) -> ForwardOutputs:
        to_log2 = plan.deferred_scale * LOG2_E

        def add_shard(_: Share, held: Operands, so_far: ForwardOutputs, __: None) -> tuple[ForwardOutputs, None]:
            """The `out` of `so_far` has not been divided by its `l`."""
            part = self.local.forward(plan, held, jnp.float32)
            m = jnp.maximum(so_far.m, part.m)
            alpha = jnp.exp2((so_far.m - m) * to_log2)
            part_l = jnp.exp2((part.m - m) * to_log2) * part.l
            acc = _scaled(plan, so_far.out, alpha) + _scaled(plan, part.out, part_l)
            return ForwardOutputs(acc, m, alpha * so_far.l + part_l), None

        batch, queries = len(operands.query), plan.length(operands.query)
        m, l = (
            jnp.broadcast_to(x, (batch, plan.heads, queries))
            for x in tile_math.initial_m_and_l(plan, operands.sinks, ())
        )
        acc = plan.to_layout(jnp.zeros((batch, queries, plan.heads, plan.value_size), jnp.float32))
        (acc, m, l), _ = self._turn(add_shard, operands, ForwardOutputs(acc, m, l), None)
        out = _scaled(plan, acc, elementary.reciprocal(jnp.where(l == 0, 1, l)))
        return ForwardOutputs(out.astype(out_dtype), m, l)

    def backward(
        self,
        plan: Plan,
        operands: Operands,
        statistics: Statistics,
        d_out: jax.Array,
        dtypes: Gradients[DTypeLike | None],
    ) -> Gradients[jax.Array | None]:
        in_float32 = jax.tree.map(lambda _: jnp.dtype(jnp.float32), dtypes)

        def add(total: jax.Array | None, term: jax.Array | None) -> jax.Array | None:
            return None if total is None or term is None else total + term

        def add_shard(share: Share, held: Operands, of_queries: tuple, of_keys: tuple) -> tuple[tuple, tuple]:
            dq, d_bias = of_queries
            dk, dv = of_keys
            part = self.local.backward(plan, held, statistics, d_out, in_float32)
            if d_bias is not None:
                (in_all_columns,) = jax.linear_transpose(share.take, d_bias)(part.d_bias)
                d_bias += in_all_columns
            return (add(dq, part.dq), d_bias), (add(dk, part.dk), add(dv, part.dv))

        arrays = operands.query, operands.key, operands.value, operands.bias
        dq, dk, dv, d_bias = (
            None if x is None or dtype is None else jnp.zeros(x.shape, jnp.float32)
            for x, dtype in zip(arrays, dtypes, strict=True)
        )
        (dq, d_bias), (dk, dv) = self._turn(add_shard, operands, staying=(dq, d_bias), travelling=(dk, dv))
        return Gradients(dq, dk, dv, d_bias)

    def tangent(
        self, plan: Plan, operands: Operands, m: jax.Array, log2_l: jax.Array, tangents: Operands
    ) -> TangentSums:
        def add_shard(share: Share, held: Operands, sums: TangentSums, of_keys: Pair) -> tuple[TangentSums, Pair]:
            d_bias = None if tangents.bias is None else share.take(tangents.bias)
            held_tangents = tangents._replace(key=of_keys[0], value=of_keys[1], bias=d_bias)
            return jax.tree.map(jnp.add, sums, self.local.tangent(plan, held, m, log2_l, held_tangents)), of_keys

        zeros = TangentSums(jnp.zeros((*m.shape, plan.value_size), jnp.float32), jnp.zeros(m.shape, jnp.float32))
        sums, _ = self._turn(add_shard, operands, zeros, (tangents.key, tangents.value))
        return sums

    def _turn(
        self,
        body: Callable[[Share, Operands, Staying, Travelling], tuple[Staying, Travelling]],
        operands: Operands,
        staying: Staying,
        travelling: Travelling,
    ) -> tuple[Staying, Travelling]:
        """Folds `body(share, held, staying, travelling)` over a full turn. `held` has that share's keys.

        `travelling` moves on with the keys after each step, so it ends on the device where it began.
        """
        devices = self.keys.devices
        to_next_device = [(device, (device + 1) % devices) for device in range(devices)]
        without_sinks = operands._replace(sinks=None)  # They must count once, and not once for each shard.

        def one_step(step: jax.Array, carry: tuple[Pair, Staying, Travelling]) -> tuple[Pair, Staying, Travelling]:
            (key, value), staying, travelling = carry
            share = self.keys.share(behind=jnp.int32(step))
            held = share.as_keys(without_sinks._replace(key=key, value=value))
            staying, travelling = body(share, held, staying, travelling)
            keys, travelling = order.sent(((key, value), travelling), self.keys.axes, to_next_device)
            return keys, staying, travelling

        carry = vma.vary_over(((operands.key, operands.value), staying, travelling), vma.varying_axes(operands))
        _, staying, travelling = lax.fori_loop(0, devices, one_step, carry)
        return staying, travelling


def _scaled(plan: Plan, x: jax.Array, factor: Float[Array, "B N T"]) -> jax.Array:
    """An array in the plan's layout, times a factor for each query and head."""
    return plan.to_layout(plan.from_layout(x, plan.heads) * factor.swapaxes(1, 2)[..., None])
