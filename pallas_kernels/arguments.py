"""Checks and conversions that ops apply to what users pass."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
T = TypeVar("T")


def array(name: str, value: Any) -> jax.Array:
    """`value` as a JAX array. Host float64 becomes float32, whether or not x64 mode is on."""
    if isinstance(value, jax.Array):
        return value
    try:
        host = np.asarray(value)
        return jnp.asarray(host, jnp.float32 if host.dtype == np.float64 else None)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}: expected an array of numbers, got {type(value).__name__}") from error


def floats(name: str, value: ArrayLike) -> jax.Array:
    x = array(name, value)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name}: expected float32, bfloat16 or float16, got {x.dtype}")
    return x


def mask(name: str, value: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    x = array(name, value)
    if x.dtype != jnp.bool_:
        raise TypeError(f"{name}: expected booleans (for a 0/1 mask, pass `mask != 0`), got {x.dtype}")
    if x.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, got {x.shape}")
    return x


def positive_scalar(name: str, value: ArrayLike) -> jax.Array:
    """A float32 scalar. A traced one cannot be refused, so it becomes NaN unless it is positive and finite."""
    x = value if isinstance(value, jax.Array) else np.asarray(value)
    if x.shape or not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise ValueError(f"{name}: expected a real scalar, got {x.dtype}{list(x.shape)}")
    if not isinstance(x, jax.core.Tracer) and not 0 < float(x) < np.inf:
        raise ValueError(f"{name}: expected a positive finite number, got {value}")
    x = jnp.asarray(x, jnp.float32)
    return jnp.where((x > 0) & (x < jnp.inf), x, jnp.nan)


def flag(name: str, value: Any) -> bool:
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


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf of `tree` differs between devices."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary_together(tree: T) -> T:
    """Gives all leaves the same varying axes, so that JAX sums the gradients of the replicated ones."""
    axes = varying_axes(tree)

    def vary(x: jax.Array) -> jax.Array:
        missing = axes - varying_axes(x)
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(vary, tree)
