"""Joins the three products into one differentiable op, and quantises their operands as the policy says.

There are two kinds of 8-bit policy:

- INT8 and FP8 have a scale per channel. The forward pass multiplies 8-bit values. The backward pass is
  straight-through: it multiplies the unquantised operands in bfloat16.
- MXFP8 has a scale per block of 32 along the contraction. Each of the three products rounds its operands along its own
  contraction, and then multiplies them in bfloat16.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.core import autodiff, vma
from pallas_kernels.core.precision import BF16
from pallas_kernels.ops.grouped import quantized
from pallas_kernels.ops.grouped.groups import Groups
from pallas_kernels.ops.grouped.implementations import kernels_for
from pallas_kernels.ops.grouped.math import float_weights
from pallas_kernels.ops.grouped.plan import Operands, ParameterGradients, Plan

# What `autodiff` differentiates. Its trees of dtypes, tangents and gradients are the same pair, with None for zeros.
Inputs = tuple[Operands[jax.Array], Groups]


def grouped(plan: Plan, operands: Operands[jax.Array], groups: Groups) -> Float[Array, "M N"]:
    """The differentiable product. `operands.scales` is given only with weights that are already quantised."""
    return autodiff.apply(_RULES, plan, (operands, groups))


def _forward(plan: Plan, inputs: Inputs) -> tuple[Float[Array, "M N"], None]:
    """The output. There are no residuals: the other passes need only the inputs."""
    operands, groups = vma.vary_alike(inputs)
    if plan.policy.scaling == "channel":
        operands = vma.vary_alike(_quantize_channels(plan, operands))
    dtype = plan.policy.output_dtype
    if dtype == jnp.float16 and not kernels_for(plan.backend).stores_float16:
        dtype = jnp.float32
    return grouped_matmul(plan, operands, groups, dtype), None


def _backward(
    plan: Plan,
    inputs: Inputs,
    residuals: None,
    d_out: Float[Array, "M N"],
    gradient_dtypes: tuple[Operands[DTypeLike | None], Groups],
) -> tuple[Operands[jax.Array | None], None]:
    """The gradients that are wanted, which are those that have a dtype."""
    operands, groups = inputs
    dtypes, _ = gradient_dtypes
    wants_dkernel = dtypes.weights is not None
    wants_dbias = dtypes.bias is not None
    if operands.weights.dtype.itemsize == 1 and jax.tree.leaves((dtypes.weights, dtypes.scales, dtypes.block_scales)):
        raise TypeError("kernel: QuantizedWeights have no gradient. To train, pass float weights and the policy.")

    dx = None
    if dtypes.x is not None:
        dx = grouped_matmul(plan, Operands(d_out, float_weights(plan, operands)), groups, dtypes.x, transposed=True)

    parameters = ParameterGradients(dkernel=None, dbias=None)
    if wants_dkernel or wants_dbias:
        x = operands.x if wants_dkernel else None
        parameters = parameter_gradients(plan, x, d_out, groups, dtypes.weights, wants_dbias)
    return Operands(x=dx, weights=parameters.dkernel, bias=parameters.dbias), None


def _tangent(
    plan: Plan, inputs: Inputs, residuals: None, input_tangents: tuple[Operands[jax.Array | None], Groups]
) -> Float[Array, "M N"]:
    """dx · weights + dbias + x · dweights. Under any 8-bit policy this is straight-through."""
    operands, groups = inputs
    weights = float_weights(plan, operands)
    sparse_tangents, _ = input_tangents
    tangents = autodiff.with_zeros(sparse_tangents, Operands(operands.x, weights, operands.bias))
    if plan.policy.scaling:
        plan = dataclasses.replace(plan, policy=BF16)
    from_x_and_bias = grouped_matmul(plan, Operands(tangents.x, weights, tangents.bias), groups, jnp.float32)
    from_weights = grouped_matmul(plan, Operands(operands.x, tangents.weights), groups, jnp.float32)
    return from_x_and_bias + from_weights


_RULES = autodiff.Rules(_forward, _backward, _tangent)


def grouped_matmul(
    plan: Plan, operands: Operands[jax.Array], groups: Groups, dtype: DTypeLike, transposed: bool = False
) -> Float[Array, "m n"]:
    """The implementation's function of this name, on operands that are rounded to MXFP8 if the policy says so."""
    if plan.policy.scaling == "block":
        k_mesh_axis = plan.split.columns if transposed else plan.split.contraction
        weights_k_axis = 2 if transposed else 1
        operands = operands._replace(
            x=quantized.mx_along(operands.x, 1, k_mesh_axis),
            weights=quantized.mx_along(operands.weights, weights_k_axis, k_mesh_axis),
        )
    return kernels_for(plan.backend).grouped_matmul(operands, groups, plan, dtype, transposed)


def parameter_gradients(
    plan: Plan,
    x: Float[Array, "M K"] | None,
    d_out: Float[Array, "M N"],
    groups: Groups,
    dkernel_dtype: DTypeLike | None,
    wants_dbias: bool,
) -> ParameterGradients:
    """The implementation's function of this name, on operands that are rounded to MXFP8 if the policy says so."""
    compute = kernels_for(plan.backend).parameter_gradients
    if plan.policy.scaling != "block" or x is None:
        return compute(x, d_out, groups, plan, dkernel_dtype, wants_dbias)

    def round_along_rows(array: jax.Array) -> jax.Array:
        if plan.split.rows:  # Only `matmul` does this, and it has one group.
            return quantized.mx_along(array, 0, plan.split.rows)
        return quantized.mx_by_group(array, groups.offsets)

    # dbias is never quantised, so it takes a pass of its own.
    rounded = compute(round_along_rows(x), round_along_rows(d_out), groups, plan, dkernel_dtype, wants_dbias=False)
    dbias = compute(None, d_out, groups, plan, dkernel_dtype, wants_dbias=True).dbias if wants_dbias else None
    return ParameterGradients(rounded.dkernel, dbias)


def _quantize_channels(plan: Plan, operands: Operands[jax.Array]) -> Operands[jax.Array]:
    """The operands with 8-bit weights. x is left to the kernel, which quantises each tile as it multiplies it."""
    k_mesh_axis = plan.split.contraction

    def absmax_over_k(array: jax.Array) -> jax.Array:
        """K is axis 1 of x and of the weights. Devices that share it must agree on the scales."""
        local = quantized.absmax(array, 1)
        return lax.pmax(local, k_mesh_axis) if k_mesh_axis else local

    if k_mesh_axis:
        operands = operands._replace(x_absmax=absmax_over_k(operands.x))
    if operands.scales is not None:
        return operands
    weights_absmax = absmax_over_k(operands.weights)
    weights, scales = quantized.quantize_along(operands.weights, 1, plan.policy.operand_dtype, weights_absmax)
    return operands._replace(weights=weights, scales=scales)
