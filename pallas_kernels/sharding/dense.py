"""Data-, expert- and tensor-parallel matrix products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.grouped import api
from pallas_kernels.grouped.quantized import QuantizedWeights
from pallas_kernels.sharding import mapping
from pallas_kernels.sharding.mapping import AnyMesh, Axis


def _weights_spec(weights: Any, *axes: Axis) -> Any:
    spec: Any = jax.P(*axes)
    return QuantizedWeights(spec, jax.P(*axes[:-2], None, axes[-1])) if isinstance(weights, QuantizedWeights) else spec  # type: ignore[arg-type]


def _summed(
    op: Callable[..., jax.Array],
    x: jax.Array,
    weights: Any,
    *rest: Any,
    axes: tuple[Axis, Axis],
    bias: Any,
    policy: Any = None,
    **options: Any,
) -> jax.Array:
    """The op on one device's shards, summed in float32 over the axes of the contraction and of the experts."""
    if not any(axes):
        return op(x, weights, *rest, bias=bias, policy=policy, **options)
    policy = api.resolved_policy(op, policy, x, weights)
    if bias is not None and axes[0]:
        bias = jnp.where(lax.axis_index(axes[0]) == 0, bias.astype(jnp.float32), 0)
    out = op(x, weights, *rest, bias=bias, policy=policy.with_output(jnp.float32), **options)
    return lax.psum(out, tuple(jax.tree.leaves(axes))).astype(policy.output_dtype)


def _local_grouped(x: jax.Array, kernel: Any, group_sizes: jax.Array, axes: Any, **options: Any) -> jax.Array:
    first = lax.axis_index(axes[1]) * len(jax.tree.leaves(kernel)[0]) if axes[1] else None
    return _summed(api.grouped_dense, x, kernel, group_sizes.ravel(), axes=axes, group_offset=first, **options)


def _local_matmul(a: jax.Array, b: Any, **options: Any) -> jax.Array:
    return _summed(api.matmul, a, b, **options)


def grouped_dense(
    x: Any,
    kernel: Any,
    group_sizes: Any,
    *,
    bias: Any = None,
    mesh: AnyMesh = None,
    row_axis: Axis = None,
    expert_axis: Axis = None,
    contraction_axis: Axis = None,
    column_axis: Axis = None,
    **options: Any,
) -> jax.Array:
    """`pk.grouped_dense` on a mesh, with M, G, K and N split over the four axes.

    With `row_axis`, each device's rows are sorted by themselves, and `group_sizes` is `[row shards, G]`.
    """
    mesh = mapping.checked_mesh(
        mesh, row_axis=row_axis, expert_axis=expert_axis, contraction_axis=contraction_axis, column_axis=column_axis
    )
    group_sizes, experts = jnp.asarray(group_sizes), len(jax.tree.leaves(kernel)[0])
    expected = (mapping.size(mesh, row_axis), experts) if row_axis else (experts,)
    if group_sizes.shape != expected:
        raise ValueError(f"group_sizes: expected shape {expected}, got {group_sizes.shape}")

    specs = {
        "x": jax.P(row_axis, contraction_axis),
        "kernel": _weights_spec(kernel, expert_axis, contraction_axis, column_axis),
        "group_sizes": jax.P(row_axis),
        "bias": jax.P(expert_axis, column_axis),
    }
    given = {"x": x, "kernel": kernel, "group_sizes": group_sizes, "bias": bias, **options}
    given["axes"] = contraction_axis, expert_axis
    return mapping.run(_local_grouped, mesh, given, specs, jax.P(row_axis, column_axis))


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    mesh: AnyMesh = None,
    row_axis: Axis = None,
    contraction_axis: Axis = None,
    column_axis: Axis = None,
    **options: Any,
) -> jax.Array:
    """`pk.matmul` of `[..., M, K]` by `[K, N]` on a mesh. `row_axis` splits the first axis of `a`."""
    mesh = mapping.checked_mesh(mesh, row_axis=row_axis, contraction_axis=contraction_axis, column_axis=column_axis)
    if a.ndim < 2 or jax.tree.leaves(b)[0].ndim != 2:
        raise ValueError(
            f"a, b: expected shapes [..., M, K] and [K, N], got {a.shape} and {jax.tree.leaves(b)[0].shape}"
        )
    rows = row_axis, *[None] * (a.ndim - 2)
    specs = {
        "a": jax.P(*rows, contraction_axis),
        "b": _weights_spec(b, contraction_axis, column_axis),
        "bias": jax.P(column_axis),
    }

    given = {"a": a, "b": b, "bias": bias, "axes": (contraction_axis, None), **options}
    return mapping.run(_local_matmul, mesh, given, specs, jax.P(*rows, column_axis))
