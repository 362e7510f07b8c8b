"""Why an equation's result is not what float64 makes of the same operands, and what to do about it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels.analysis import dots, primitives, walker
from pallas_kernels.analysis.numerics import substitutes
from pallas_kernels.analysis.numerics.profile.blame import HUGE, Array, Value, is_inexact, norm
from pallas_kernels.analysis.primitives import is_narrow
from pallas_kernels.analysis.walker import Eqn

FIXES = {
    "rounded-dot": 'Pass precision="highest" or policy=pk.FP32, if this product needs more than bfloat16.',
    "narrow-cast": "Keep this value float32.",
    "narrow-sum": "Add in float32, and cast once at the end.",
    "cancellation": "Nearly equal numbers are subtracted. Rearrange it: centre before squaring, or use log1p or expm1.",
    "overflow": "The result is beyond its dtype. Rescale first, work with logarithms, or use a dtype with more range.",
    "underflow": "The result is too small for its dtype. Rescale first, work with logarithms, or use a wider dtype.",
    "flipped-choice": "This rounding changes a discrete choice. Keep float32 up to the choice, or break near ties.",
    "function": "This chip's exp, log, tanh or division is inexact. Avoid results that hang on their last bits.",
    "rounding": "This is float32's own rounding.",
}
ORDINARY = ("function", "rounding")  # Nobody's fault, until something magnifies it.

_MAY_CANCEL = primitives.names("add add_any log reduce_sum sub")
_CHOICES = primitives.names("argmax argmin approx_top_k ceil eq floor ge gt le lt ne round sign sort top_k")
_CANCELLED = 16  # The operands over the result: four bits lost.


def of_own_error(eqn: Eqn, on: str, chip: Array, unrounded: Array, error_size: float) -> str:
    """Why the chip's result differs from the `unrounded` one."""
    if error_size >= HUGE:
        return "overflow"
    if 2 * norm(unrounded[chip == 0]) ** 2 > error_size**2:
        return "underflow"
    found = {_by_types(x, on) for x in (eqn, *walker.equations_inside(eqn))}
    if eqn.primitive.name in ("pallas_call", "scan", "while"):  # Only the likeliest of its equations can be named.
        has_wide_operands = any(primitives.is_float(x) and not is_narrow(x) and x.aval.ndim > 1 for x in eqn.invars)
        if "narrow-cast" in found and has_wide_operands and any(map(_is_narrow_dot, walker.equations_inside(eqn))):
            return "rounded-dot"
    return next(cause for cause in ("rounded-dot", "narrow-sum", "narrow-cast", *ORDINARY) if cause in found)


def _is_narrow_dot(eqn: Eqn) -> bool:
    return eqn.primitive.name in primitives.DOTS and any(map(is_narrow, dots.operands(eqn)))


def _by_types(eqn: Eqn, on: str) -> str:
    name = eqn.primitive.name
    method = dots.method(eqn, on) if name in primitives.DOTS else None
    if method and method.passes < 6 and not dots.F32.fits_in(method.format):
        return "rounded-dot"
    if name == "reduce_precision" or (any(map(is_narrow, eqn.outvars)) and name not in primitives.MOVES):
        return "narrow-sum" if name in primitives.ADDS | primitives.SUMS else "narrow-cast"
    return "function" if eqn.outvars and substitutes.extra_ulps(eqn, on) > 0 else "rounding"


def cancels(eqn: Eqn, args: Sequence[Value], exact: Array) -> bool:
    """Whether the result is so much smaller than the operands that their last bits are its first."""
    name = eqn.primitive.name
    if name not in _MAY_CANCEL or not is_inexact(exact) or not exact.size:
        return False
    if name == "log":  # Of nearly 1.
        return _CANCELLED * norm(exact) < np.sqrt(exact.size)
    operand = args[0].exact()
    copies = 1 if name == "reduce_sum" else exact.size / operand.size
    return _CANCELLED * norm(exact) < norm(operand) * np.sqrt(copies) < np.inf


def is_a_choice(eqn: Eqn, result: Array) -> bool:
    """Whether a small change in the operands may make this result jump."""
    name = eqn.primitive.name
    if not any(map(primitives.is_float, eqn.invars)):
        return False
    is_integer = jnp.issubdtype(result.dtype, jnp.integer)
    if name in ("approx_top_k", "sort", "top_k", "convert_element_type"):
        return is_integer
    return name in _CHOICES
