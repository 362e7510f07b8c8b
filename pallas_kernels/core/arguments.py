"""Checks and conversions of what users pass. Each error names the argument, what was expected and what came."""

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.core.gathered import Gathered
from pallas_kernels.core.precision import FLOATS
from pallas_kernels.core.types import HostOrDeviceArray, Shape, ShapeAndDtype

T = TypeVar("T")
A = TypeVar("A", bound=ShapeAndDtype)
Integers = TypeVar("Integers", bound=HostOrDeviceArray)


def _is_traced(value: object) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))


def as_jax_array(name: str, value: object) -> jax.Array:
    """Host float64 becomes float32, whether or not x64 mode is on. An integer that would wrap round is refused."""
    if isinstance(value, jax.Array | Gathered):
        return cast(jax.Array, value)
    if _is_traced(value) or hasattr(value, "__jax_array__"):  # A Flax parameter must keep its sharding.
        return jnp.asarray(value)
    try:
        host = np.asarray(value)
        result = jnp.asarray(host, jnp.float32 if host.dtype == np.float64 else None)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}: expected an array of numbers, got {type(value).__name__}") from error
    if host.dtype.kind in "iu" and (wrapped := host[host != host.astype(result.dtype)]).size:
        raise ValueError(f"{name}: expected integers that fit {result.dtype}, got {wrapped[0]}")
    return result


def floats(name: str, value: ArrayLike) -> jax.Array:
    x = as_jax_array(name, value)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name}: expected float32, bfloat16 or float16, got {x.dtype}")
    return x


def integers(name: str, value: ArrayLike) -> HostOrDeviceArray:
    """An integer array: in NumPy if this process knows its values, so that they can be checked."""
    is_unknown = _is_traced(value) or (isinstance(value, jax.Array) and not value.is_fully_addressable)
    x = jnp.asarray(value) if is_unknown else np.asarray(value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name}: expected integers, got {x.dtype}")
    return x


def at_least_32_bits(x: Integers) -> Integers:
    """For a check of range. Narrower integers may not hold the bound, and wider ones would wrap round if narrowed."""
    return cast(Integers, x.astype(np.int32)) if x.dtype.itemsize < 4 else x


def mask(name: str, value: ArrayLike, shape: Shape | None = None) -> jax.Array:
    x = as_jax_array(name, value)
    if x.dtype != jnp.bool_:
        raise TypeError(f"{name}: expected booleans (for a 0/1 mask, pass `mask != 0`), got {x.dtype}")
    return x if shape is None else shaped(name, x, shape)


def shaped(name: str, x: A, *shapes: Shape) -> A:
    """`x`, if it has one of the `shapes`."""
    if x.shape not in shapes:
        raise ValueError(f"{name}: expected shape {' or '.join(map(str, dict.fromkeys(shapes)))}, got {x.shape}")
    return x


def scalar(name: str, value: ArrayLike, expected: str, is_allowed: Callable[[Any], Any]) -> jax.Array:
    """A float32 scalar. A traced one cannot be refused, so it becomes NaN unless it `is_allowed`."""
    x = value if isinstance(value, jax.Array) else np.asarray(value)
    if x.shape or not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise ValueError(f"{name}: expected a real scalar, got {x.dtype}{list(x.shape)}")
    if not isinstance(x, jax.core.Tracer) and not is_allowed(float(x)):
        raise ValueError(f"{name}: expected {expected}, got {value}")
    x = jnp.asarray(x, jnp.float32)
    return jnp.where(is_allowed(x), x, jnp.nan)


def number(name: str, value: ArrayLike, positive: bool = False) -> float:
    """A static, finite number."""
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if isinstance(value, jax.core.Tracer) or not is_scalar:
        raise TypeError(f"{name}: expected a static number, got {value!r}")
    result = float(np.asarray(value))
    if not math.isfinite(result) or (positive and result <= 0):
        raise ValueError(f"{name}: expected a finite {'positive number' if positive else 'number'}, got {value}")
    return result


def integer(name: str, value: object, least: int, most: int | None = None) -> int:
    """A static integer in this range."""
    if not isinstance(value, int | np.integer) or value < least or (most is not None and value > most):
        allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name}: expected a static integer {allowed}, got {value!r}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}: expected a static True or False, got {value!r}")
    return bool(value)


def one_of(name: str, value: T, choices: tuple[T, ...]) -> T:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {list(choices)}, got {value!r}")
    return value


def config(value: T | None, kind: type[T]) -> T | None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"config: expected None or a {kind.__name__}, got {value!r}")
    return value
