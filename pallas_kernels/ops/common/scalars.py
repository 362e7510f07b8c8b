"""The losses' scalar arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.core import arguments, chips
from pallas_kernels.numerics import elementary


class _Range(NamedTuple):
    neutral: float  # At this value the scalar has no effect.
    description: str
    contains: Callable[[Any], Any]


# Users schedule these, so they are operands: a new value needs no new compilation.
_SHARE = _Range(0, "a number from 0 to 1", lambda x: (x >= 0) & (x <= 1))
SCHEDULED = {
    "temperature": _Range(1, "a positive finite number", lambda x: (x > 0) & (x < np.inf)),
    "z_loss": _Range(0, "a finite number >= 0", lambda x: (x >= 0) & (x < np.inf)),
    "hard_weight": _SHARE,
    "label_smoothing": _SHARE,
}


def is_neutral(name: str, value: ArrayLike) -> bool:
    """Whether a scheduled scalar is a Python number with no effect, whose arithmetic can be left out."""
    return isinstance(value, int | float) and value == SCHEDULED[name].neutral


def scheduled(name: str, value: ArrayLike) -> jax.Array:
    """A scheduled scalar in float32, checked against its range."""
    return arguments.scalar(name, value, SCHEDULED[name].description, SCHEDULED[name].contains)


def inverse_temperature(value: ArrayLike) -> jax.Array | None:
    """1/T, or None for a plain 1, which saves kernels a multiplication."""
    if is_neutral("temperature", value):
        return None
    temperature = scheduled("temperature", value)
    # A correctly rounded quotient has the same bits however it is compiled, and a Newton step might not.
    return 1 / temperature if chips.ulps().reciprocal <= 0.5 else elementary.reciprocal(temperature)


def beta(value: float) -> float:
    result = arguments.number("beta", value)
    if not 0 <= result <= 1:
        raise ValueError(f"beta: expected a number from 0 to 1, got {value}")
    return result
