"""The three products as XLA loops over groups and over slices of their rows.

XLA picks a dot's order of summation from its shape. Every slice has the same shape, so a row's bits never depend on
the other rows.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from pallas_kernels.core import vma
from pallas_kernels.numerics import mxu
from pallas_kernels.ops.grouped import quantized
from pallas_kernels.ops.grouped.groups import Groups
from pallas_kernels.ops.grouped.math import epilogue, row_mask, tile_product
from pallas_kernels.ops.grouped.plan import Operands, ParameterGradients, Plan, product_sizes
from pallas_kernels.pallas import tiling

Carry = TypeVar("Carry")

# A group's last slice is partly wasted, so slices are no taller than it takes to keep the device busy.
_CPU_SLICE_ROWS = 64
_ACCELERATOR_SLICE_ROWS = 512
_MIN_GRADIENT_SLICE_ROWS = 32


def _fold_slices(
    body: Callable[[Carry, jax.Array, Bool[Array, "slice_rows 1"]], Carry],
    initial: Carry,
    groups: Groups,
    group: jax.Array,
    m: int,
    slice_rows: int,
) -> Carry:
    """Folds `body(carry, first_row, is_own)` over slices that cover a group. `is_own` marks each of its rows once."""
    row_start = groups.offsets[group]
    row_end = groups.offsets[group + 1]

    def step(i: jax.Array, carry: Carry) -> Carry:
        new_rows_start = row_start + i * slice_rows
        first_row = jnp.minimum(new_rows_start, m - slice_rows)  # A slice that would overhang the array moves up.
        is_own = row_mask((slice_rows, 1), first_row, new_rows_start, row_end)
        return body(carry, first_row, is_own)

    num_slices = pl.cdiv(row_end - row_start, jnp.int32(slice_rows))
    return lax.fori_loop(jnp.zeros_like(num_slices), num_slices, step, initial)


def grouped_matmul(
    operands: Operands[jax.Array], groups: Groups, plan: Plan, dtype: DTypeLike, transposed: bool
) -> Float[Array, "m n"]:
    """Loops over the groups that have rows. `implementations.GroupedMatmul` describes the arguments."""
    m, k, n = product_sizes(operands, transposed)
    slice_rows = _CPU_SLICE_ROWS if plan.backend.platform == "cpu" else _ACCELERATOR_SLICE_ROWS
    padded_m = max(m, slice_rows)
    x = tiling.padded(operands.x, padded_m, k)
    x_absmax = None if operands.x_absmax is None else tiling.padded(operands.x_absmax, padded_m, 1)

    has_rows = jnp.diff(groups.offsets) > 0
    used_groups = jnp.flatnonzero(has_rows, size=groups.num_groups).astype(jnp.int32)

    def write_group(i: jax.Array, out: jax.Array) -> jax.Array:
        group = used_groups[i]
        weights = operands.weights[group]
        if operands.block_scales is not None:
            weights = quantized.dequantized(weights, operands.block_scales[group])
        bias = None if operands.bias is None else operands.bias[group]
        scales = None if operands.scales is None else operands.scales[group]

        def write_slice(out: jax.Array, first_row: jax.Array, is_own: jax.Array) -> jax.Array:
            def rows_of(array: jax.Array) -> jax.Array:
                return lax.dynamic_slice_in_dim(array, first_row, slice_rows)

            total = tile_product(plan, rows_of(x), weights, None if x_absmax is None else rows_of(x_absmax), transposed)
            value = jnp.where(is_own, epilogue(total, scales, bias), rows_of(out))
            return lax.dynamic_update_slice_in_dim(out, value, first_row, 0)

        return _fold_slices(write_slice, out, groups, group, padded_m, slice_rows)

    out = jnp.full((padded_m, n), groups.fill_value(), jnp.float32)
    out = vma.vary_over(out, vma.varying_axes(x))
    num_used = has_rows.sum(dtype=jnp.int32)
    out = lax.fori_loop(jnp.zeros_like(num_used), num_used, write_group, out)
    return out[:m].astype(dtype)


def parameter_gradients(
    x: Float[Array, "m k"] | None,
    d_out: Float[Array, "m n"],
    groups: Groups,
    plan: Plan,
    dkernel_dtype: DTypeLike | None,
    wants_dbias: bool,
) -> ParameterGradients:
    """Loops over all groups. `implementations.ParameterGradientsFunction` describes the arguments."""
    m, n = d_out.shape
    # Gradients sum over rows, so they need not be invariant, and a slice can be about as tall as the average group.
    typical_rows = tiling.floor_power_of_two(m // groups.num_groups)
    slice_rows = min(max(typical_rows, _MIN_GRADIENT_SLICE_ROWS), _ACCELERATOR_SLICE_ROWS, m)

    def add_slice(sums: ParameterGradients, first_row: jax.Array, is_own: jax.Array) -> ParameterGradients:
        def own_rows(array: jax.Array) -> jax.Array:
            return jnp.where(is_own, lax.dynamic_slice_in_dim(array, first_row, slice_rows), 0)

        d_out_rows = own_rows(d_out)
        addends = ParameterGradients(
            dkernel=None if x is None else mxu.dot(own_rows(x), d_out_rows, plan.policy, mxu.TN),
            dbias=d_out_rows.sum(0, jnp.float32, keepdims=True),
        )
        return jax.tree.map(jnp.add, sums, addends)

    def sum_group(group: jax.Array) -> ParameterGradients:
        zero_row = jnp.full((1, n), groups.fill_value())
        zeros = ParameterGradients(dkernel=None if x is None else jnp.repeat(zero_row, x.shape[1], 0), dbias=zero_row)
        zeros = vma.vary_over(zeros, vma.varying_axes(d_out))
        dkernel, dbias = _fold_slices(add_slice, zeros, groups, group, m, slice_rows)
        return ParameterGradients(
            dkernel=None if dkernel is None else dkernel.astype(dkernel_dtype),
            dbias=dbias if wants_dbias else None,
        )

    return lax.map(sum_group, jnp.arange(groups.num_groups, dtype=jnp.int32))
