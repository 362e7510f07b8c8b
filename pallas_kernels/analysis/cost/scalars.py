"""A kernel's scalar arithmetic as Python expressions, on values that may be unknown."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.analysis.walker import Eqn


class Unknown:
    """A scalar that depends on data. Whatever is computed from it is unknown too. As a condition it counts as true."""

    def _unknown(self, *_: object) -> Any:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __neg__ = __abs__ = _unknown
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __xor__ = __rxor__ = __invert__ = _unknown
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown
    __hash__ = object.__hash__

    def __and__(self, other: "Scalar") -> "Scalar":
        return other if other is False else self

    def __or__(self, other: "Scalar") -> "Scalar":
        return other if other is True else self

    __rand__ = __and__
    __ror__ = __or__

    def __repr__(self) -> str:
        return "UNKNOWN"


UNKNOWN = Unknown()
Scalar = Any  # A Python int, float or bool, or `UNKNOWN`.


def _of_known(function: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Scalar, Scalar], Scalar]:
    return lambda a, b: UNKNOWN if a is UNKNOWN or b is UNKNOWN else function(a, b)


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    """As `lax.rem`, which has the sign of `a`."""
    if a is UNKNOWN or b is UNKNOWN or not b:
        return UNKNOWN
    return a % abs(b) if a >= 0 else -(-a % abs(b))


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    """As `lax.div`, which rounds integers towards zero."""
    if a is UNKNOWN or b is UNKNOWN or not b:
        return UNKNOWN
    return a / b if isinstance(a, float) else (a - _remainder(a, b)) // b


def _select(which: Scalar, *cases: Scalar) -> Scalar:
    return UNKNOWN if which is UNKNOWN else cases[which]


def _apply(function: Callable[[Scalar], Scalar], x: Scalar) -> Scalar:
    return function(x) if x is not UNKNOWN and math.isfinite(x) else UNKNOWN


# All that the expressions refer to.
NAMES = {
    "UNKNOWN": UNKNOWN,
    "apply": _apply,
    "inf": math.inf,
    "math": math,
    "maximum": _of_known(max),
    "minimum": _of_known(min),
    "nan": math.nan,
    "quotient": _quotient,
    "remainder": _remainder,
    "select": _select,
}

# `ones` has all the bits of the result's type set, and `last_bit` is the number of the highest.
_TEMPLATES = {
    "abs": "abs({0})",
    "add": "{0} + {1}",
    "and": "{0} & {1}",
    "ceil": "apply(math.ceil, {0}) * 1.0",
    "clamp": "minimum(maximum({0}, {1}), {2})",
    "div": "quotient({0}, {1})",
    "eq": "{0} == {1}",
    "floor": "apply(math.floor, {0}) * 1.0",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "le": "{0} <= {1}",
    "lt": "{0} < {1}",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "mul": "{0} * {1}",
    "ne": "{0} != {1}",
    "neg": "-{0}",
    "not": "{0} ^ {ones}",
    "or": "{0} | {1}",
    "rem": "remainder({0}, {1})",
    "select_n": "select({all})",
    "shift_left": "{0} << minimum({1} & {ones}, {last_bit} + 1)",
    "shift_right_arithmetic": "{0} >> ({1} & {ones})",
    "shift_right_logical": "({0} & {ones}) >> ({1} & {ones})",
    "sign": "({0} > 0) - ({0} < 0)",
    "sub": "{0} - {1}",
    "xor": "{0} ^ {1}",
}
_UNCHANGED = {"copy", "multiple_of", "stop_gradient"}
_MAY_OVERFLOW = {"convert_element_type", "mul", "not", "shift_left", "shift_right_logical"}
# Unsigned ones go round on purpose. Signed ones would only by mistake, and are too common to be checked for that.
_MAY_GO_ROUND = {"add", "neg", "sub"}


def expression(eqn: Eqn, operands: Sequence[str]) -> str | None:
    """Python for the result of an equation on scalars, given Python for its operands. None if there is none."""
    name = eqn.primitive.name
    if name in _UNCHANGED:
        return operands[0]
    dtype = eqn.outvars[0].aval.dtype
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    bits = jnp.iinfo(dtype).bits if is_integer else 1
    if name == "convert_element_type":
        if eqn.invars[0].aval.dtype == dtype:
            return operands[0]
        code = _converted(operands[0], eqn.invars[0].aval.dtype, dtype)
        if eqn.invars[0].aval.dtype == jnp.bool_:
            return code
    elif name in _TEMPLATES:
        ones = 2**bits - 1 if is_integer else True
        code = _TEMPLATES[name].format(*operands, all=", ".join(operands), ones=ones, last_bit=bits - 1)
    else:
        return None

    if jnp.issubdtype(dtype, jnp.unsignedinteger) and name in _MAY_OVERFLOW | _MAY_GO_ROUND:
        return f"({code}) & {2**bits - 1}"
    if is_integer and name in _MAY_OVERFLOW:
        return f"(({code}) + {2 ** (bits - 1)} & {2**bits - 1}) - {2 ** (bits - 1)}"
    return code


def _converted(x: str, old: DTypeLike, new: DTypeLike) -> str:
    if new == jnp.bool_:
        return f"{x} != 0"
    if not jnp.issubdtype(new, jnp.integer):
        return f"{x} * 1.0"
    return f"apply(int, {x})" if jnp.issubdtype(old, jnp.floating) else f"{x} + 0"
