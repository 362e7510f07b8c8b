"""What `emulate` runs in place of the equations that another chip would round differently."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir
from jaxtyping import Array, Float32, UInt32

from pallas_kernels.analysis import dots, kernels, primitives, walker
from pallas_kernels.analysis.numerics import interpreters
from pallas_kernels.analysis.walker import Aval, Eqn
from pallas_kernels.core import chips

# The function in `Ulps` whose error a primitive has, where their names differ.
_FUNCTION_OF = {"div": "reciprocal", "integer_pow": "reciprocal", "log2": "log"}

# The fields of a float32.
_MANTISSA_BITS = 23
_SIGN_AND_EXPONENT_BITS = 9
_EXPONENT_MASK = 0x7F800000


def substitute(eqn: Eqn, on: str) -> Eqn:
    """An equation of the same types that rounds as `eqn` would on the chip `on`."""
    name = eqn.primitive.name
    if (name == "pallas_call" or kernels.is_tensor_core_map(eqn)) and not eqn.params["interpret"]:
        return interpreters.interpreted(eqn)
    if name == "with_memory_space_constraint":
        return interpreters.unplaced(eqn)
    if name == "cond" and len(taken := walker.branches(eqn, on)) == 1:
        # A choice by platform. Whichever branch this machine picks, it gets the chip's.
        return eqn.replace(params=eqn.params | {"branches": tuple(taken) * len(eqn.params["branches"])})
    if primitives.is_gpu_kernel(eqn):
        raise ValueError("fn: expected no Mosaic GPU kernel, got one. Run it in `testing.gpu_interpreter()` instead.")
    if primitives.is_foreign(name):
        warnings.warn(f"emulate cannot see inside `{name}`, which keeps this machine's rounding", stacklevel=2)
    if name in primitives.DOTS and (method := dots.method(eqn, on)):
        return _replaced(eqn, functools.partial(_rounded_dot, eqn, method))
    if (ulps := extra_ulps(eqn, on)) > 0:
        return _replaced(eqn, functools.partial(_inexact_function, eqn, ulps))
    return eqn


# Dots.


def _rounded_dot(eqn: Eqn, method: dots.Method, lhs: Array, rhs: Array, *group_sizes: Array) -> Array:
    """The dot in float32, of operands that keep only what the matrix unit takes of them."""

    def exact_dot(a: Array, b: Array) -> Array:
        highest = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
        (out,) = walker.bind(eqn, [a, b, *group_sizes], precision=highest, preferred_element_type=a.dtype)
        return out

    def rounded(x: Array) -> Array:
        if jnp.iscomplexobj(x):
            return lax.complex(rounded(x.real), rounded(x.imag))
        return lax.reduce_precision(x, method.format.exponent_bits, method.format.mantissa_bits)

    def remainder(x: Array) -> Array:
        return rounded(x - rounded(x))

    wide = jnp.complex64 if jnp.iscomplexobj(lhs) or jnp.iscomplexobj(rhs) else jnp.float32
    a = lhs.astype(wide)
    b = rhs.astype(wide)
    keeps_all_bits = method.passes > 3
    out = exact_dot(a, b) if keeps_all_bits else exact_dot(rounded(a), rounded(b))
    if method.passes == 3:
        correction = exact_dot(rounded(a), remainder(b)) + exact_dot(remainder(a), rounded(b))
        out = jnp.where(jnp.isfinite(out), out + correction, out)  # The remainder of an infinity is NaN.
    return out.astype(eqn.outvars[0].aval.dtype)


# Elementary functions.


def _function_of(eqn: Eqn) -> str:
    return _FUNCTION_OF.get(eqn.primitive.name, eqn.primitive.name)


def extra_ulps(eqn: Eqn, on: str) -> int:
    """How much more the chip may err in this equation than a CPU does."""
    function = _function_of(eqn)
    if function not in chips.Ulps._fields or eqn.outvars[0].aval.dtype != jnp.float32:
        return 0
    name = eqn.primitive.name
    if name == "integer_pow" and eqn.params["y"] != -1:
        return 0
    if name == "div" and isinstance(eqn.invars[1], core.Literal):  # XLA turns this into a product.
        return 0
    if eqn.params.get("accuracy"):  # The program asks for a better function.
        return 0
    return int(getattr(chips.ulps_of(on), function) - getattr(chips.CPU_ULPS, function))


def _inexact_function(eqn: Eqn, ulps: int, *args: Array) -> Array:
    """Moves the result by up to `ulps` places. Nearby inputs share half of that, as in a lookup table."""
    (out,) = walker.bind(eqn, args)
    input_bits = lax.bitcast_convert_type(args[-1], jnp.uint32)  # Of a division, the divisor's.
    shared_error = _scramble(input_bits >> 16)
    own_error = _scramble(input_bits)
    places = jnp.trunc(ulps / 2 * (shared_error + own_error))
    power_of_two = lax.bitcast_convert_type(lax.bitcast_convert_type(out, jnp.int32) & _EXPONENT_MASK, jnp.float32)
    moved = out + places / 2**_MANTISSA_BITS * power_of_two

    # Zeros, infinities, exp(0), a saturated tanh and division by a power of two stay exact.
    is_exact = ~jnp.isfinite(moved) | (out == 0) | (jnp.abs(out) == 1)
    if _function_of(eqn) == "reciprocal":
        is_exact |= (input_bits << _SIGN_AND_EXPONENT_BITS) == 0
    return jnp.where(is_exact, out, moved)


def _scramble(bits: UInt32[Array, "..."]) -> Float32[Array, "..."]:
    """A fixed, irregular map from 32 bits to [−1, 1]: two rounds of an integer hash, of which 24 bits are kept."""
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return (bits >> 8).astype(jnp.float32) / 2**23 - 1


# A primitive that stands in for one equation and has its type, so it fits into any jaxpr, a kernel's included.


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    """Run `function` in place of `original`."""

    original: Eqn
    function: Callable[..., Array]


def _replaced(eqn: Eqn, function: Callable[..., Array]) -> Eqn:
    return eqn.replace(primitive=_emulated_p, params={"rule": _Rule(eqn, function)})


def _apply(*args: Array, rule: _Rule) -> Array:
    return rule.function(*args)


def _abstract_eval(*avals: Aval, rule: _Rule) -> tuple[Aval, core.Effects]:
    return rule.original.primitive.abstract_eval(*avals, **rule.original.params)


def _batch(_: object, args: Sequence[Array], axes: Sequence[int | None], rule: _Rule) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return rule.function(*args), None
    return jax.vmap(rule.function, tuple(axes))(*args), 0


_emulated_p = core.Primitive("emulated")
_emulated_p.def_impl(_apply)
_emulated_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_emulated_p, mlir.lower_fun(_apply, multiple_results=False))
batching.fancy_primitive_batchers[_emulated_p] = _batch
