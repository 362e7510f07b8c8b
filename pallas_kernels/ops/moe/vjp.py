"""The fused experts as a differentiable function of their rows and their weights."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from pallas_kernels.core import autodiff, vma
from pallas_kernels.ops.grouped import api as grouped_api
from pallas_kernels.ops.grouped import groups as grouping
from pallas_kernels.ops.grouped import vjp as grouped
from pallas_kernels.ops.grouped.groups import Groups
from pallas_kernels.ops.grouped.plan import Operands
from pallas_kernels.ops.grouped.plan import Plan as ProductPlan
from pallas_kernels.ops.moe import products, tpu
from pallas_kernels.ops.moe.plan import Matrices, Plan, Three
from pallas_kernels.pallas import chain, row_gather


class Inputs(NamedTuple):
    """The same tuple holds their gradients, tangents and dtypes.

    Attributes:
      sizes: each expert's rows, in multiples of 16.
      source: the tokens and the token of each row, if the rows are just copies of those. Only `rows` has a gradient.
    """

    rows: Float[Array, "M D"]
    matrices: Matrices
    sizes: Int[Array, " E"] = None  # type: ignore[assignment]
    source: tuple[Float[Array, "T D"], Int[Array, " M"]] | None = None


Saved = dict[str, Float[Array, "M F"]]  # The outputs of gate and up. They are empty unless the plan `is_trained`.


def experts(plan: Plan, inputs: Inputs) -> Float[Array, "M D"]:
    """As `products.experts`, except that the rows of no expert are left unwritten."""
    flat = Three(*map(grouped_api.with_flat_weights, plan.products, inputs.matrices))
    return autodiff.apply(_RULES, plan, inputs._replace(matrices=flat, source=lax.stop_gradient(inputs.source)))


def _groups(rows: jax.Array, sizes: jax.Array) -> Groups:
    return grouping.locate(sizes, jnp.int32(0), len(rows), len(sizes))


def _is_quantised(matrices: Matrices) -> bool:
    return matrices.gate.weights.dtype.itemsize == 1


def _forward(plan: Plan, inputs: Inputs) -> tuple[Float[Array, "M D"], Saved]:
    rows, matrices, sizes, source = vma.vary_alike(inputs)
    groups = _groups(rows, sizes)
    plan = dataclasses.replace(plan, is_trained=plan.is_trained and not _is_quantised(matrices))
    whole = tpu.forward(plan, rows, matrices, with_down=True)
    # In training the rows are in HBM anyway, for the weights' gradients.
    if source is not None and not plan.is_trained and row_gather.pays(source[0], len(rows), plan.backend.chip):
        gathering = tpu.gathering(whole, *source)
        whole = gathering if chain.runs_well(gathering, len(sizes)) else whole
    if chain.runs_well(whole, len(sizes)):
        results = chain.run(whole, groups.offsets)
    else:
        results = chain.run(tpu.forward(plan, rows, matrices, with_down=False), groups.offsets)
        down = matrices.down._replace(x=results["hidden"])
        # The same tile of the contraction gives the same bits.
        config = dataclasses.replace(plan.products.down.config, k=whole.stages[-1].tk)
        down_plan = dataclasses.replace(plan.products.down, config=config)
        results["out"] = grouped.grouped_matmul(down_plan, down, groups, plan.outer_dtype)
    return results["out"], {name: results.get(name, jnp.zeros((0, 0), plan.inner_dtype)) for name in ("gate", "up")}


def _backward(plan: Plan, inputs: Inputs, saved: Saved, d_out: Float[Array, "M D"], dtypes: PyTree) -> PyTree:
    rows, matrices, sizes, _ = inputs
    d_rows_dtype, matrix_dtypes, *_ = dtypes
    if _is_quantised(matrices):
        if jax.tree.leaves([x._replace(bias=None) for x in matrix_dtypes]):
            raise TypeError("gate, up, down: QuantizedWeights have no gradient. To train, pass float weights.")
        return _unfused_gradients(plan, inputs, d_out)

    groups = _groups(rows, sizes)
    found = _rows_gradients(plan, {"d_out": d_out, **saved}, matrices, groups, d_rows_dtype or plan.inner_dtype)

    def of_matrix(product: ProductPlan, wanted: PyTree, x: jax.Array, d_product: jax.Array) -> PyTree:
        """`wanted` has the dtypes of the product's gradients."""
        if wanted.weights is None and wanted.bias is None:
            return Operands(None, None)
        given = None if wanted.weights is None else x
        has_bias = wanted.bias is not None
        dkernel, dbias = grouped.parameter_gradients(product, given, d_product, groups, wanted.weights, has_bias)
        return Operands(x=None, weights=dkernel, bias=dbias)

    d_matrices = Three(
        gate=of_matrix(plan.products.gate, matrix_dtypes.gate, rows, found["d_gate"]),
        up=of_matrix(plan.products.up, matrix_dtypes.up, rows, found["d_up"]),
        down=of_matrix(plan.products.down, matrix_dtypes.down, found["hidden"], d_out),
    )
    return Inputs(found["d_rows"], d_matrices)


def _rows_gradients(
    plan: Plan, given: Mapping[str, jax.Array], matrices: Matrices, groups: Groups, dtype: DTypeLike
) -> dict[str, jax.Array]:
    """The outputs of `tpu.backward`. If its rows are too wide for VMEM, each product is a kernel of its own."""
    whole = tpu.backward(plan, vma.vary_alike(given), matrices, dtype)
    if chain.fits(whole):
        return chain.run(whole, groups.offsets)

    def dx(product: ProductPlan, matrix: Operands[jax.Array], d_product: jax.Array) -> jax.Array:
        operands = Operands(d_product, matrix.weights)
        return grouped.grouped_matmul(product, operands, groups, plan.inner_dtype, transposed=True)

    d_hidden = dx(plan.products.down, matrices.down, given["d_out"])
    found = products.hidden_gradients(plan, given["gate"], given["up"], d_hidden)
    found = {name: x.astype(plan.inner_dtype) for name, x in found.items()}
    d_rows = dx(plan.products.gate, matrices.gate, found["d_gate"]).astype(jnp.float32)
    d_rows += dx(plan.products.up, matrices.up, found["d_up"])
    return found | {"d_rows": d_rows.astype(dtype)}


def _unfused_gradients(plan: Plan, inputs: Inputs, d_out: jax.Array) -> PyTree:
    """Those of the rows, the biases and any float weights, from three grouped products."""
    rows, matrices, sizes, _ = inputs
    trained = Three(*(Operands(None, None if _is_quantised(matrices) else x.weights, x.bias) for x in matrices))

    def unfused(rows: jax.Array, trained: Matrices) -> jax.Array:
        merged = jax.tree.map(
            lambda new, old: old if new is None else new, trained, matrices, is_leaf=lambda x: x is None
        )
        return products.experts(plan, rows, merged, sizes)

    _, pull_back = jax.vjp(unfused, rows, trained)
    return Inputs(*pull_back(d_out))


def _tangent(plan: Plan, inputs: Inputs, saved: Saved, tangents: PyTree) -> Float[Array, "M D"]:
    """It is rarely needed, so it is the transpose of the unfused backward pass."""
    inputs = vma.vary_alike(inputs)
    rows = inputs.rows
    d_out = jnp.zeros_like(rows, plan.outer_dtype)
    gradients, transpose = jax.vjp(lambda d_out: _unfused_gradients(plan, inputs, d_out), d_out)
    directions = jax.tree.map(
        lambda x, like: x.astype(like.dtype),
        autodiff.with_zeros(Inputs(tangents.rows, tangents.matrices), gradients),
        gradients,
    )
    return transpose(vma.vary_over(directions, vma.varying_axes(rows)))[0]


_RULES = autodiff.Rules(_forward, _backward, _tangent, lambda plan, _: dataclasses.replace(plan, is_trained=True))
