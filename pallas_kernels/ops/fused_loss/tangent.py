"""The transpose of the backward pass, for packed tokens. It is rarely needed, so it is left to XLA, on whole rows."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from pallas_kernels.numerics import softmax
from pallas_kernels.numerics.elementary import masked_product
from pallas_kernels.numerics.softmax import LAST_AXIS, Softmax
from pallas_kernels.ops.fused_loss import backward, lists, projection
from pallas_kernels.ops.fused_loss.backward import Wanted, Weights
from pallas_kernels.ops.fused_loss.config import ROW_MULTIPLE
from pallas_kernels.ops.fused_loss.forward import Found, Given
from pallas_kernels.ops.fused_loss.plan import Head, HeadOptions, Plan, Selected, Summary
from pallas_kernels.ops.fused_loss.walk import Tile


def _logits_and_tangents(plan: Plan, options: HeadOptions, head: Head, tangent: Head) -> tuple[jax.Array, jax.Array]:
    def real(x: jax.Array | None, axis: int) -> jax.Array | None:
        return None if x is None else lax.slice_in_dim(x, 0, plan.classes, axis=axis)

    def product(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return projection.product(
            plan, options, hidden, lax.slice_in_dim(kernel, 0, plan.classes, axis=options.class_dimension)
        )

    z = projection.logits(plan, options, product(head.hidden, head.kernel), real(head.bias, 1), None)
    moved = product(tangent.hidden, head.kernel) + product(head.hidden, tangent.kernel)
    bias_moved = real(tangent.bias, 1)
    return z, projection.through_cap(options, z, moved if bias_moved is None else moved + bias_moved)


def _of_chunk(
    plan: Plan, heads: Sequence[Head], tangents: Sequence[Head], scale_tangents: PyTree, given: Given, found: Found
) -> Summary:
    logits, moved = zip(
        *(_logits_and_tangents(plan, *x) for x in zip(plan.heads, heads, tangents, strict=True)), strict=True
    )
    tile = Tile(logits, jnp.int32(0), jnp.int32(0), jnp.int32(plan.classes))
    scales = [*(x.scale for x in given.selections), given.scale]
    wanted = Wanted([True] * len(heads), [x is not None for x in scale_tangents])

    def inner_product(cotangent: Summary) -> jax.Array:
        """Of the gradients for this cotangent and the tangents, token by token."""
        own = backward.tile_gradients(plan, tile, Weights.of(plan, given, found, cotangent), wanted)
        terms = [
            LAST_AXIS.sum(masked_product(dz, x)) for dz, x in zip(own.logits, moved, strict=True) if dz is not None
        ]
        for total, scale, x in zip(own.scale_totals, scales, scale_tangents, strict=True):
            if total is not None and scale is not None:
                terms.append(softmax.scale_gradient(total, scale.natural) * x)
        return sum(terms[1:], start=terms[0])

    # A column's tangent is that inner product when its cotangent is 1 and all the others are 0.
    columns = Summary(
        tuple(Selected(None, Softmax(None, *x.others[1:]), x.total) for x in found.selections),  # type: ignore[arg-type]
        None if found.divergence is None else found.divergence.value,
    )
    leaves, structure = jax.tree.flatten(columns)

    def with_logits(summary: Summary, logits: Sequence[jax.Array]) -> Summary:
        return summary._replace(
            selections=tuple(x._replace(logits=y) for x, y in zip(summary.selections, logits, strict=True))
        )

    def of_column(chosen: int) -> jax.Array:
        one_hot = structure.unflatten(jnp.full_like(x, i == chosen) for i, x in enumerate(leaves))
        return inner_product(with_logits(one_hot, [jnp.zeros_like(x.logits) for x in found.selections]))

    listed = [
        lists.XLA.take(moved[0], tile.columns(x.indices)).values for x in given.selections if x.indices is not None
    ]
    return with_logits(structure.unflatten(map(of_column, range(len(leaves)))), listed)


def run(
    plan: Plan, heads: Sequence[Head], tangents: Sequence[Head], scale_tangents: PyTree, given: Given, found: Found
) -> Summary:
    """This device's share of the outputs' tangents. `scale_tangents` is in the order of `Wanted.scales`."""
    plan = dataclasses.replace(plan, kernels=plan.kernels._replace(lists=lists.XLA))

    def one_chunk(chunk: tuple[list[jax.Array], list[jax.Array], Given, Found]) -> Summary:
        hiddens, hidden_tangents, given, found = chunk
        own_heads = [head._replace(hidden=x) for head, x in zip(heads, hiddens, strict=True)]
        own_tangents = [head._replace(hidden=x) for head, x in zip(tangents, hidden_tangents, strict=True)]
        return _of_chunk(plan, own_heads, own_tangents, scale_tangents, given, found)

    per_token = (
        [x.hidden for x in heads],
        [x.hidden for x in tangents],
        given,
        Found(found.selections, found.divergence),
    )
    chunks = jax.tree.map(lambda x: x.reshape(-1, ROW_MULTIPLE, x.shape[1]), per_token)
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[2]), lax.map(one_chunk, chunks))
