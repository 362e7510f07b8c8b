"""The transpose of the backward pass, for packed tokens. It is rarely needed, so it is left to XLA, on whole rows."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from pallas_kernels.numerics import softmax
from pallas_kernels.numerics.elementary import masked_product
from pallas_kernels.numerics.softmax import LAST_AXIS
from pallas_kernels.ops.fused_loss import backward, lists, projection
from pallas_kernels.ops.fused_loss.backward import Wanted, Weights
from pallas_kernels.ops.fused_loss.config import ROW_MULTIPLE
from pallas_kernels.ops.fused_loss.forward import Found, Given
from pallas_kernels.ops.fused_loss.packing import map_chunks
from pallas_kernels.ops.fused_loss.plan import Head, HeadOptions, Plan, Selected, Summary, with_hidden
from pallas_kernels.ops.fused_loss.walk import Tile


class _Moving(NamedTuple):
    logits: jax.Array
    tangent: jax.Array


def _project(plan: Plan, options: HeadOptions, head: Head, tangent: Head) -> _Moving:
    def real_classes(x: jax.Array, axis: int) -> jax.Array:
        return lax.slice_in_dim(x, 0, plan.classes, axis=axis)

    def product(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return projection.product(plan, options, hidden, real_classes(kernel, options.class_dimension))

    bias = None if head.bias is None else real_classes(head.bias, 1)
    z = projection.logits(plan, options, product(head.hidden, head.kernel), bias, None)
    moved = product(tangent.hidden, head.kernel) + product(head.hidden, tangent.kernel)
    if tangent.bias is not None:
        moved += real_classes(tangent.bias, 1)
    return _Moving(z, projection.through_cap(options, z, moved))


def _columns(found: Found) -> PyTree:
    """The `Summary` with only those of its columns that have a derivative."""
    selections = (Selected(None, x.others._replace(top=None), x.total) for x in found.selections)  # type: ignore[arg-type]
    return Summary(tuple(selections), None if found.divergence is None else found.divergence.value)


def _with_logits(summary: Summary, logits: Iterable[jax.Array]) -> Summary:
    each = zip(summary.selections, logits, strict=True)
    return summary._replace(selections=tuple(x._replace(logits=own) for x, own in each))


def _of_chunk(plan: Plan, heads: Sequence[_Moving], scale_tangents: PyTree, given: Given, found: Found) -> Summary:
    """A column's tangent is the inner product of the operands' tangents with their gradients for that column alone."""
    tile = Tile([x.logits for x in heads], first=jnp.int32(0), low=jnp.int32(0), high=jnp.int32(plan.classes))
    scales = [*(x.scale for x in given.selections), given.scale]
    wanted = Wanted([True] * len(heads), [x is not None for x in scale_tangents])
    columns, structure = jax.tree.flatten(_columns(found))

    def of_column(chosen: int) -> jax.Array:
        one_hot = jax.tree.unflatten(structure, [jnp.full_like(x, i == chosen) for i, x in enumerate(columns)])
        cotangent = _with_logits(one_hot, (jnp.zeros_like(x.logits) for x in found.selections))
        gradients = backward.tile_gradients(plan, tile, Weights.of(plan, given, found, cotangent), wanted)
        total = jnp.zeros_like(columns[chosen])
        for dz, head in zip(gradients.logits, heads, strict=True):
            if dz is not None:
                total += LAST_AXIS.sum(masked_product(dz, head.tangent))
        for of_scale, scale, tangent in zip(gradients.scale_totals, scales, scale_tangents, strict=True):
            if of_scale is not None and scale is not None:
                total += softmax.scale_gradient(of_scale, scale.natural) * tangent
        return total

    places = (tile.columns(x.indices) for x in given.selections if x.indices is not None)
    of_listed = (lists.XLA.take(heads[0].tangent, x).values for x in places)
    return _with_logits(jax.tree.unflatten(structure, map(of_column, range(len(columns)))), of_listed)


def run(
    plan: Plan, heads: Sequence[Head], tangents: Sequence[Head], scale_tangents: PyTree, given: Given, found: Found
) -> Summary:
    """This device's share of the outputs' tangents. `scale_tangents` is in the order of `Wanted.scales`."""
    plan = dataclasses.replace(plan, kernels=plan.kernels._replace(lists=lists.XLA))

    def one_chunk(chunk: tuple[list[jax.Array], list[jax.Array], Given, Found]) -> Summary:
        hiddens, hidden_tangents, given, found = chunk
        project = functools.partial(_project, plan)
        moving = map(project, plan.heads, with_hidden(heads, hiddens), with_hidden(tangents, hidden_tangents))
        return _of_chunk(plan, list(moving), scale_tangents, given, found)

    hiddens, hidden_tangents = ([x.hidden for x in side] for side in (heads, tangents))
    rows = Found(found.selections, found.divergence)
    return map_chunks(one_chunk, ROW_MULTIPLE, (hiddens, hidden_tangents, given, rows))
