"""What `audit` knows of each value, and how that passes through one equation."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.analysis import dots, primitives
from pallas_kernels.analysis.numerics import audit_sizes, audit_sums
from pallas_kernels.analysis.numerics.audit_sizes import Size
from pallas_kernels.analysis.numerics.audit_sums import Operand, Sums
from pallas_kernels.analysis.primitives import is_narrow
from pallas_kernels.analysis.walker import EqnPath, Var

_KEEPS_VALUES = primitives.MOVES | primitives.names("abs convert_element_type max min neg")
_ADDS = primitives.names("add add_any sub")


@dataclasses.dataclass(eq=False)
class Facts:
    """What is known of a value. A ref's facts change as it is written.

    Attributes:
      format: a format that holds it exactly, if not its dtype's.
      is_literal: whether it holds only constants, as a mask does.
      rounded_at: where it was rounded to 16 bits.
      exponent_rounded_at: if it is an exp, or a sum with one in it, where that exp's argument was rounded to 16 bits.
      is_exp: whether it comes straight from an exp.
      sums: how it is built up by additions.
      size: how large it is.
    """

    format: dots.Format | None = None
    is_literal: bool = False
    rounded_at: EqnPath | None = None
    exponent_rounded_at: EqnPath | None = None
    is_exp: bool = False
    sums: Sums = dataclasses.field(default_factory=Sums)
    size: Size = dataclasses.field(default_factory=Size)


def exact_format(var: Var, facts: Facts) -> dots.Format:
    """The narrowest format that is known to hold the value."""
    return facts.format or dots.format_of(var.aval.dtype)


def either(*options: Facts) -> Facts:
    """The facts of a value that may be any of these."""
    return Facts(
        format=_common_format([x.format for x in options]),
        is_literal=bool(options) and all(x.is_literal for x in options),
        rounded_at=_first(x.rounded_at for x in options),
        exponent_rounded_at=_first(x.exponent_rounded_at for x in options),
        sums=audit_sums.either(*(x.sums for x in options)),
        size=audit_sizes.either(*(x.size for x in options)),
    )


def of_constant(value: ArrayLike) -> Facts:
    """The facts of a literal, or of an array that the function closes over."""
    size = audit_sizes.of_array(value, is_constant=True)
    if isinstance(value, int | float | np.ndarray | np.generic):
        host = np.asarray(value)
        if host.dtype.kind == "f" and np.array_equal(host.astype(jnp.bfloat16).astype(host.dtype), host):
            return Facts(format=dots.BF16, is_literal=True, size=size)
    return Facts(is_literal=np.ndim(value) == 0, size=size)


def of_result(path: EqnPath, args: Sequence[Facts], out: Var, chain_bits: Iterator[int]) -> Facts:
    """The facts of `out`, a result of the equation that ends `path`."""
    operands = [Operand(var, x.sums, x.size) for var, x in zip(path[-1].invars, args, strict=True)]
    facts = _rounding(path, args, out) if primitives.is_float(out) else Facts()
    facts.sums = audit_sums.of_result(path, operands, out, chain_bits)
    facts.size = audit_sizes.of_result(path, [x.size for x in args], out)
    return facts


def _rounding(path: EqnPath, args: Sequence[Facts], out: Var) -> Facts:
    eqn = path[-1]
    name = eqn.primitive.name
    # Operands of another dtype are indices or conditions, and their values do not reach the result.
    data = [
        dataclasses.replace(facts, format=exact_format(var, facts))
        for var, facts in zip(eqn.invars, args, strict=True)
        if name == "convert_element_type" or getattr(var.aval, "dtype", None) == out.aval.dtype
    ]
    merged = either(*data)
    if name in _KEEPS_VALUES:
        return _after_move(path, out, merged)
    return _after_arithmetic(path, args, out, merged)


def _after_move(path: EqnPath, out: Var, merged: Facts) -> Facts:
    """The result has its operands' values, unless it is cast to a dtype that cannot hold them."""
    eqn = path[-1]
    result = dataclasses.replace(merged)
    if eqn.primitive.name == "broadcast_in_dim" and not _could_be_logits(eqn.invars[0], out):
        result.rounded_at = None
    if merged.format and not merged.format.fits_in(dots.format_of(out.aval.dtype)):
        result.format = None
        if is_narrow(out) and not merged.is_literal:
            result.rounded_at = path
    return result


def _after_arithmetic(path: EqnPath, args: Sequence[Facts], out: Var, merged: Facts) -> Facts:
    eqn = path[-1]
    name = eqn.primitive.name
    result = Facts()

    if name in ("exp", "exp2"):
        result.exponent_rounded_at = merged.rounded_at
        result.is_exp = True
    elif name in primitives.ELEMENTWISE:
        operands = zip(eqn.invars, args, strict=True)
        result.rounded_at = _first(x.rounded_at for var, x in operands if x.rounded_at and _could_be_logits(var, out))

    if name == "mul" and any(x.is_exp for x in args):  # A partial softmax is moved to a new maximum.
        result.exponent_rounded_at = _first(x.exponent_rounded_at for x in args if not x.is_exp)
    if name in _ADDS:
        result.exponent_rounded_at = merged.exponent_rounded_at

    if name == "reduce_precision":
        result.format = dots.Format(eqn.params["exponent_bits"], eqn.params["mantissa_bits"])
    keeps_few_bits = result.format is not None and result.format.mantissa_bits <= dots.F16.mantissa_bits
    if is_narrow(out) or keeps_few_bits:
        result.rounded_at = result.rounded_at or path
    return result


def _could_be_logits(operand: Var, out: Var) -> bool:
    """A single row or column that is broadcast is a bias or a scale."""
    long_axes = [size for size in operand.aval.shape if size > 1]
    return operand.aval.size == out.aval.size or len(long_axes) > 1


def _first(paths: Iterable[EqnPath | None]) -> EqnPath | None:
    return next((path for path in paths if path), None)


def _common_format(formats: Sequence[dots.Format | None]) -> dots.Format | None:
    """One that holds the values of them all, if all are known."""
    known = [x for x in formats if x is not None]
    if not known or len(known) < len(formats):
        return None
    return dots.Format(max(x.exponent_bits for x in known), max(x.mantissa_bits for x in known))
