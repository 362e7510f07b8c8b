"""Joins a forward and a backward pass into a differentiable function, and does their per-query arithmetic."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from pallas_kernels.core import autodiff, vma
from pallas_kernels.numerics import elementary
from pallas_kernels.ops.attention import xla
from pallas_kernels.ops.attention.math import LOG2_E, Statistics, TangentSums
from pallas_kernels.ops.attention.plan import ForwardOutputs, Gradients, Operands, Plan, Results


class Passes(NamedTuple):
    """What an implementation supplies.

    Attributes:
      forward: also takes the dtype of the output.
      backward: also takes the statistics, the output's cotangent, and the dtype of each gradient, which is None if
        that is not wanted. It may give a gradient in a wider dtype, or one that is not wanted.
      tangent: it is rarely needed, so every implementation leaves it to XLA.
    """

    forward: Callable[[Plan, Operands, DTypeLike], ForwardOutputs]
    backward: Callable[
        [Plan, Operands, Statistics, jax.Array, Gradients[DTypeLike | None]], Gradients[jax.Array | None]
    ]
    tangent: Callable[[Plan, Operands, jax.Array, jax.Array, Operands], TangentSums] = xla.tangent


class _Static(NamedTuple):
    passes: Passes
    plan: Plan


# The results, and m as the tiles know it: finite, and without `Plan.deferred_scale`.
_Saved = tuple[Results, Float[Array, "B N T"]]


def attend(passes: Passes, plan: Plan, operands: Operands, checkpoint_name: str | None) -> Results:
    """The results of `passes.forward`, differentiable in the query, key, value, bias and sinks."""
    rules = autodiff.Rules(_forward, _backward, _tangent, saves_outputs=True, checkpoint_name=checkpoint_name)
    return autodiff.apply(rules, _Static(passes, plan), operands)


def _forward(static: _Static, operands: Operands) -> _Saved:
    passes, plan = static
    out, tile_m, l = passes.forward(plan, vma.vary_alike(operands), plan.stored_dtype)
    sees_nothing = l == 0
    log_l = elementary.log(jnp.where(sees_nothing, 1, l), plan.backend.ulps)
    m = jnp.where(sees_nothing, -jnp.inf, tile_m * plan.deferred_scale)
    return Results(out, m, log_l), tile_m


def _backward(static: _Static, operands: Operands, saved: _Saved, cotangents: Results, dtypes: PyTree) -> PyTree:
    """`dtypes` and the result are `Operands`, with None for whatever needs no gradient."""
    passes, plan = static
    results, tile_m = saved
    d_out = autodiff.with_zeros(cotangents.out, results.out)
    d_log_l = autodiff.with_zeros(cotangents.log_l, results.log_l)

    # Both `where`s keep out a NaN in the cotangent of a query that sees nothing, such as a padded one.
    has_keys = (operands.intervals.start < operands.intervals.stop)[:, None]
    delta = jnp.where(has_keys, _dot_per_query(plan, d_out, results.out), 0) - d_log_l
    delta = jnp.where(results.m == -jnp.inf, 0, delta)

    statistics = Statistics(m=tile_m, log2_l=results.log_l * LOG2_E, delta=delta)
    wanted = Gradients(dq=dtypes.query, dk=dtypes.key, dv=dtypes.value, d_bias=dtypes.bias)
    dq, dk, dv, d_bias = passes.backward(plan, operands, statistics, d_out, wanted)

    d_sinks = None
    if operands.sinks is not None and dtypes.sinks is not None:
        # A sink's value is 0, so its ds = p·(dp − delta) is −p·delta.
        d_sinks = -jnp.where(delta == 0, 0, _sink_probability(operands.sinks, results) * delta).sum(axis=0)
    return dtypes._replace(query=dq, key=dk, value=dv, bias=d_bias, sinks=d_sinks, mask=None, intervals=None)


def _tangent(static: _Static, operands: Operands, saved: _Saved, tangents: PyTree) -> PyTree:
    """The tangents of the `Results`, from those of the `Operands`."""
    passes, plan = static
    results, tile_m = saved
    xla_plan = dataclasses.replace(plan, merged_heads=False)

    def for_xla(x: jax.Array, heads: int) -> Float[Array, "B N T H"]:
        return xla_plan.to_layout(plan.from_layout(x, heads)) if plan.merged_heads else x

    def all_for_xla(arrays: Operands) -> Operands:
        return arrays._replace(
            query=for_xla(arrays.query, plan.heads),
            key=for_xla(arrays.key, plan.kv_heads),
            value=for_xla(arrays.value, plan.kv_heads),
        )

    tangents = autodiff.with_zeros(tangents, operands._replace(mask=None, intervals=None))  # type: ignore[arg-type]
    log2_l = results.log_l * LOG2_E
    acc, d_log_l = passes.tangent(xla_plan, all_for_xla(operands), tile_m, log2_l, all_for_xla(tangents))
    if operands.sinks is not None:
        d_log_l += jnp.where(results.m == -jnp.inf, 0, _sink_probability(operands.sinks, results) * tangents.sinks)

    d_out = acc - d_log_l[..., None] * for_xla(results.out, plan.heads)
    if plan.merged_heads:
        d_out = plan.to_layout(xla_plan.from_layout(d_out, plan.heads))
    return Results(d_out, m=None, log_l=d_log_l)  # type: ignore[arg-type]


def _dot_per_query(plan: Plan, a: jax.Array, b: jax.Array) -> Float[Array, "B N T"]:
    """Σ a·b over each head's last axis, for arrays in the plan's layout."""
    products = a.astype(jnp.float32) * b.astype(jnp.float32)
    if plan.merged_heads:
        return plan.from_layout(products, plan.heads).sum(axis=3).swapaxes(1, 2)
    return products.sum(axis=3)


def _sink_probability(sinks: Float[Array, "N T"], results: Results) -> Float[Array, "B N T"]:
    return jnp.exp(sinks - results.m - results.log_l)
