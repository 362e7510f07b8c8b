"""The faults that `audit` looks for, given the facts of an equation's operands and results."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels.analysis import dots, primitives, walker
from pallas_kernels.analysis.numerics import audit_facts, audit_sizes
from pallas_kernels.analysis.numerics.audit_facts import Facts
from pallas_kernels.analysis.numerics.audit_sums import Accumulator, Sums
from pallas_kernels.analysis.primitives import is_narrow
from pallas_kernels.analysis.walker import Eqn, EqnPath, Var
from pallas_kernels.core.op import BF16_INPUT_SCOPE

_LONG_CHAIN = 15  # Roundings, so 16 terms. Their error is then about 1%.
_LARGE_ANGLE = 64  # In radians. bfloat16 moves one of these by up to a quarter.
_CHOICES = primitives.names("approx_top_k argmax argmin sort top_k")
_RELATIONS = primitives.names("eq ge gt le lt ne sub")
_ACCUMULATE_WIDE = "Accumulate in float32, and cast once at the end."


class Fault(NamedTuple):
    """A `Finding`, with the equation to blame in place of its line."""

    kind: str
    message: str
    fix: str
    at: EqnPath


def of_equation(path: EqnPath, args: Sequence[Facts], results: Sequence[Facts], on: str) -> Iterator[Fault]:
    """For the equation that ends `path`."""
    eqn = path[-1]
    name = eqn.primitive.name
    if primitives.is_gpu_kernel(eqn):
        yield Fault("unseen", "A Mosaic GPU kernel is not audited.", "Check it in `testing.gpu_interpreter()`.", path)
    elif primitives.is_foreign(name):
        yield Fault("unseen", f"`{name}` runs code that is not in the trace.", "Check that code separately.", path)
    if name in primitives.DOTS:
        yield from _dot(path, args, on)
    if _is_sum(eqn):
        yield from _sum(path)
        yield from _softmax(terms=args[0])
    if name == "convert_element_type" and primitives.is_float(eqn.outvars[0]):
        yield from _constant(path, args[0])
    if results:
        yield from _chain(path, results[0].sums)
        yield from _sensitive_use(path, args, results[0])


def _dot(path: EqnPath, args: Sequence[Facts], on: str) -> Iterator[Fault]:
    eqn = path[-1]
    dtype = getattr(eqn.params["precision"], "accumulation_type", None)
    if dtype is not None and jnp.dtype(dtype).itemsize <= 2:
        message = f"This dot's algorithm accumulates in {jnp.dtype(dtype)}."
        yield Fault("narrow-sum", message, "Choose one that ends in F32.", path)

    method, operands = dots.method(eqn, on), dots.operands(eqn)
    formats = [audit_facts.exact_format(var, facts) for var, facts in zip(operands, args, strict=False)]
    if method is None or all(x.fits_in(method.format) for x in formats):
        return
    if not method.is_requested:
        types = " and ".join(var.aval.str_short(short_dtypes=True) for var in operands)
        target = "TF32" if on == "h100" else "bfloat16"
        fix = 'Pass precision="highest"; or, if the rounding is meant, cast the operands to bfloat16 yourself.'
        yield Fault("rounded-dot", f"{on} rounds the operands of this product, {types}, to {target}.", fix, path)
    elif eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2 and method.passes == 6:
        for depth, enclosing in enumerate(path):
            if BF16_INPUT_SCOPE in str(enclosing.source_info.name_stack):
                message = "This op gets both bfloat16 and wider operands. It narrows nothing, so it takes six passes."
                fix = "This is only slow. Pass policy=pk.BF16 for one pass, or policy=pk.FP32 if all bits are meant."
                yield Fault("six-pass", message, fix, path[: depth + 1])
                return


def _is_sum(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if name == "reduce":
        return any(inner.primitive.name == "add" for inner in walker.equations(eqn.params["jaxpr"]))
    return name in primitives.SUMS or name in primitives.COLLECTIVE_SUMS


def _sum(path: EqnPath) -> Iterator[Fault]:
    eqn = path[-1]
    name = eqn.primitive.name
    operand = eqn.invars[0]
    # These round each result once, as any addition does.
    adds_only_pairs = name in ("reduce", "reduce_sum") and operand.aval.size <= 2 * eqn.outvars[0].aval.size
    if not is_narrow(operand) or adds_only_pairs or eqn.params.get("unique_indices"):
        return
    if primitives.is_backward(path):
        fix = "It is the gradient of indexing or broadcasting here: cast that operand to float32 first."
    else:
        fix = "Cast to float32 before the sum, and back after it."
    yield Fault("narrow-sum", f"`{name}` accumulates in {operand.aval.dtype}.", fix, path)


def _softmax(terms: Facts) -> Iterator[Fault]:
    """A sum of exps is taken for a softmax's denominator."""
    if terms.exponent_rounded_at:
        message = "These values are rounded to 16 bits, and then used as the logits of a softmax."
        fix = "Keep them float32: give their matmul preferred_element_type=jnp.float32, and do not cast them down."
        yield Fault("rounded-logits", message, fix, terms.exponent_rounded_at)


def _constant(path: EqnPath, operand: Facts) -> Iterator[Fault]:
    dtype = path[-1].outvars[0].aval.dtype
    for value, cast in audit_sizes.spoiled_constants(operand.size, dtype):
        fix = "Do this arithmetic in a wider dtype, or take the constant from jnp.finfo of this one."
        yield Fault("lost-constant", f"The constant {value:.7g} is {cast:g} in {dtype}.", fix, path)


def _chain(path: EqnPath, sums: Sums) -> Iterator[Fault]:
    """Only where a chain becomes long, since the code after that passes its total on."""
    name = path[-1].primitive.name
    has_just_rounded = name in primitives.ADDS or (name == "convert_element_type" and is_narrow(path[-1].outvars[0]))
    if sums.chain and sums.chain.roundings == _LONG_CHAIN and sums.chain.is_rounded and has_just_rounded:
        message = f"This adds up {_LONG_CHAIN + 1} terms or more, and rounds the total to 16 bits after each."
        is_gradient = primitives.is_backward(path)
        fix = (
            "They are the gradients of one value's uses: keep that value float32." if is_gradient else _ACCUMULATE_WIDE
        )
        yield Fault("narrow-sum", message, fix, path)


def _sensitive_use(path: EqnPath, args: Sequence[Facts], result: Facts) -> Iterator[Fault]:
    eqn = path[-1]
    name = eqn.primitive.name

    def position(at: EqnPath) -> Fault:
        message = "Positions are rounded to 16 bits here, so neighbours become equal: beyond 256 in bfloat16."
        return Fault("rounded-position", message, "Keep them int32 or float32.", at)

    if result.size.position_at == path and result.size.is_known and not result.size.is_scalar:
        yield position(path)
    is_angle = name in ("cos", "sin") or (name == "exp" and eqn.invars[0].aval.dtype.kind == "c")
    is_index = name == "convert_element_type" and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.integer)
    # An unknown integer may as well be a mask, unless it meets another position.
    are_positions = all(x.size.is_position and not x.size.is_scalar for x in args)
    if is_angle or is_index or (are_positions and name in _RELATIONS):
        yield from (position(x.size.position_at) for x in args if x.size.position_at)

    if is_angle:
        size = args[0].size
        if size.blurred_at is not None and size.magnitude >= _LARGE_ANGLE and size.blurred_at != size.position_at:
            message = "A 16-bit value here becomes part of a large angle, whose sine and cosine may then be anything."
            fix = "Keep frequencies, positions and angles float32, and cast only the sine and the cosine."
            yield Fault("rounded-angle", message, fix, size.blurred_at or path)
    if name in _CHOICES and (rounded_at := args[0].rounded_at):
        message = f"These values are rounded to 16 bits, and then `{name}` chooses among them. Close ones tie or swap."
        yield Fault("rounded-choice", message, "Keep them float32, from their matmul up to the choice.", rounded_at)


def of_accumulator(what: str, var: Var, accumulator: Accumulator, new_value: Sums) -> Iterator[Fault]:
    """For a loop's carry or a ref, and what is put back in it."""
    if accumulator not in new_value.adds_to or accumulator in new_value.recurs:
        return
    at = new_value.adds_to[accumulator]
    if is_narrow(var):
        message = f"This adds to {what} held in {var.aval.dtype}, so every step rounds the total."
        yield Fault("narrow-sum", message, _ACCUMULATE_WIDE, at)
    elif accumulator in new_value.rounds:
        message = f"This adds to {what} that passes through 16 bits, so every step rounds the total."
        yield Fault("narrow-sum", message, _ACCUMULATE_WIDE, at)


def of_output(var: Var, facts: Facts, arguments: Sequence[Var]) -> Iterator[Fault]:
    """A result with an argument's type may be that argument in the next step."""
    for position, at in facts.sums.updates.items():
        aval = arguments[position].aval
        if (aval.shape, aval.dtype) == (var.aval.shape, var.aval.dtype):
            message = f"This adds a small update to state held in {aval.dtype}, which rounds away much or all of it."
            yield Fault("narrow-state", message, "Hold the state in float32, and cast a copy for the arithmetic.", at)
