"""Joins each forward program to its backward one. Inputs are [rows, classes], and a row's values [rows, 1]."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from pallas_kernels.core import autodiff, vma
from pallas_kernels.numerics import divergence_gradient, jsd, kl, softmax
from pallas_kernels.numerics.elementary import masked_product
from pallas_kernels.numerics.jsd import Jsd
from pallas_kernels.numerics.kl import Kl
from pallas_kernels.numerics.pair import Logits, Method, Pair
from pallas_kernels.numerics.softmax import Scale
from pallas_kernels.ops.divergence import logits, probabilities
from pallas_kernels.ops.divergence.plan import Block, Plan
from pallas_kernels.ops.divergence.sweep import Out, Program

Matrix = Float[Array, "rows classes"]
Column = Float[Array, "rows 1"]
LogitsOperands = tuple[Matrix, Matrix, Column | None]  # q's logits, p's, and 1/T unless that is 1.
Dtypes = Sequence[DTypeLike | None]  # Of each operand's gradient; None if it is not wanted.
Gradients = tuple[jax.Array | None, ...]


def _run(plan: Plan, program: Program, inputs: Sequence[jax.Array], row: PyTree, block: Block) -> Out:
    return plan.kernels.run(program, *vma.vary_alike((inputs, row)), block, plan)


def _in_operand_order(dtypes: Dtypes, wanted_gradients: Iterable[jax.Array]) -> Gradients:
    remaining = iter(wanted_gradients)
    return tuple(None if dtype is None else next(remaining) for dtype in dtypes)


def _tangent(
    backward: Callable[..., Gradients], plan: Plan, operands: Sequence[Matrix], row: PyTree, tangents: Gradients
) -> jax.Array:
    """Rows are independent, so the gradients for a cotangent of ones hold the whole Jacobian."""
    rows, classes = operands[0].shape
    ones = jnp.ones((rows, classes if plan.per_class else 1), jnp.float32)
    slopes = backward(plan, operands, row, ones, [None if x is None else jnp.float32 for x in tangents])
    pairs = zip(slopes, tangents, strict=True)
    terms = [masked_product(slope, x) for slope, x in pairs if slope is not None and x is not None]
    return functools.reduce(jnp.add, terms if plan.per_class else [x.sum(1, keepdims=True) for x in terms])


def _probabilities_forward(plan: Plan, operands: tuple[Matrix, Matrix]) -> tuple[jax.Array, None]:
    program = probabilities.forward(plan.log_target, plan.ulps, plan.per_class)
    out = _run(plan, program, operands, None, plan.forward_block)
    return out.arrays[0] if plan.per_class else softmax.last_axis_and(plan.class_axis).sums(out.totals), None


def _probabilities_backward(
    plan: Plan, operands: tuple[Matrix, Matrix], _: None, cotangent: jax.Array, dtypes: Dtypes
) -> Gradients:
    log_q, target = operands
    log_q_dtype, target_dtype = dtypes
    program = probabilities.backward(plan.log_target, plan.ulps, log_q_dtype, target_dtype)
    inputs = [target] if target_dtype is None else [target, log_q]
    if plan.per_class:
        out = _run(plan, program, [*inputs, cotangent], None, plan.backward_block)
    else:
        out = _run(plan, program, inputs, cotangent, plan.backward_block)
    return _in_operand_order(dtypes, out.arrays)


_PROBABILITIES = autodiff.Rules(
    _probabilities_forward, _probabilities_backward, functools.partial(_tangent, _probabilities_backward)
)


def from_probabilities(plan: Plan, log_q: Matrix, target: Matrix) -> jax.Array:
    losses = autodiff.apply(_PROBABILITIES, plan, (log_q, target))
    return losses if plan.per_class else vma.after_hidden_psum(losses, plan.class_axis)


def _method(plan: Plan, inputs: Sequence[Matrix]) -> Method:
    is_narrow = all(x.dtype == jnp.bfloat16 for x in inputs)
    return Method(plan.beta, Logits.NARROW if is_narrow else Logits.WIDE, plan.ulps)


def _logits_forward(plan: Plan, operands: LogitsOperands) -> tuple[Column, Kl | Jsd]:
    """A row may be in parts, within a device or between devices. These then exchange a few columns and nothing else."""
    q_logits, p_logits, inverse_temperature = operands
    inputs = q_logits, p_logits
    method = _method(plan, inputs)
    scale = Scale.of(inverse_temperature, plan.ulps)
    parts = softmax.last_axis_and(plan.class_axis)

    def run(program: Program, row: PyTree) -> PyTree:
        return _run(plan, program, inputs, row, plan.forward_block).totals

    if plan.class_axis is None and plan.kernels.holds_whole_rows(inputs, plan.forward_block):
        found = run(logits.jsd_forward(method) if plan.beta else logits.kl_forward(method), scale)
    elif plan.beta:
        q, p = run(logits.SOFTMAXES, scale)
        pair = Pair.merged(q, p, scale, parts, plan.ulps)
        sums = run(logits.jsd_sums(method), jsd.frame_of(pair, scale, plan.beta))
        found = jsd.of_sums(pair, parts.sums(sums), plan.beta)
    else:
        found = kl.merge(run(logits.kl_forward(method), scale), scale, parts, plan.ulps)
    return found.value, found


def _logits_backward(
    plan: Plan, operands: LogitsOperands, found: Kl | Jsd, cotangent: Column, dtypes: Dtypes
) -> Gradients:
    q_logits, p_logits, inverse_temperature = operands
    q_dtype, p_dtype, scale_dtype = dtypes
    inputs = q_logits, p_logits
    scale = Scale.of(inverse_temperature, plan.ulps)
    program = logits.backward(_method(plan, inputs), q_dtype, p_dtype, with_scale=scale_dtype is not None)
    row = divergence_gradient.Row.of(found, scale, cotangent, plan.beta)
    out = _run(plan, program, inputs, row, plan.backward_block)
    if scale is None or scale_dtype is None:
        return _in_operand_order(dtypes, out.arrays)
    d_scale = softmax.scale_gradient(out.totals.sum(1, keepdims=True), scale.natural)
    return _in_operand_order(dtypes, [*out.arrays, d_scale])


_LOGITS = autodiff.Rules(_logits_forward, _logits_backward, functools.partial(_tangent, _logits_backward))


def from_logits(plan: Plan, q_logits: Matrix, p_logits: Matrix, scale: Column | None) -> Column:
    """`scale` is 1/T, or None for 1."""
    return vma.after_hidden_psum(autodiff.apply(_LOGITS, plan, (q_logits, p_logits, scale)), plan.class_axis)
