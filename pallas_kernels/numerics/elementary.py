"""Elementary functions that stay accurate on every chip, in operations that Mosaic lowers.

A function that takes the chip's `ulps` uses the chip's own instruction, unless that is less accurate than its exp.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from pallas_kernels.core.chips import Ulps


def fit(function: Callable[[np.ndarray], np.ndarray], degree: int, low: float, high: float) -> list[float]:
    """Coefficients, highest first, of a polynomial that is nearly the best fit to `function` on [low, high].

    An odd degree puts no node at the middle of the range, where our functions are 0/0.
    """
    series = Chebyshev.interpolate(function, degree, domain=[low, high])
    lowest_first = series.convert(kind=Polynomial).coef
    return lowest_first[::-1].tolist()


def fit_within(function: Callable[[np.ndarray], np.ndarray], error: float, low: float, high: float) -> list[float]:
    """`fit`, at the lowest degree that keeps the relative error below `error`. `function` may be 0/0 at 0."""
    points = np.linspace(low, high, 202)[1:-1]
    stretched = high * 1.001  # This moves the middle node off 0.
    for degree in range(1, 16):
        coefficients = fit(function, degree, low, stretched)
        if np.abs(np.polyval(coefficients, points) / function(points) - 1).max() < error:
            break
    return coefficients


def polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """The polynomial with these coefficients, highest first, by Horner's rule. Its degree is at least 1."""
    highest, second, *lower = coefficients
    y = highest * x + second
    for coefficient in lower:
        y = y * x + coefficient
    return y


_LOG1P_OVER_X = fit(lambda x: np.log1p(x) / x, degree=7, low=0, high=1)
_TANH_OVER_X = fit(lambda square: np.tanh(np.sqrt(square)) / np.sqrt(square), degree=5, low=0, high=1)  # In x².
_ATANH_REST = fit(lambda square: (np.arctanh(np.sqrt(square)) / np.sqrt(square) - 1) / square, 3, 0, 1 / 9)  # In x².


def log(x: jax.Array, ulps: Ulps) -> jax.Array:
    """log(x) for positive finite x. v5e's own is 5e-4 off, thirty times worse than its exp."""
    y = jnp.log(x)
    if ulps.log <= ulps.exp:
        return y
    return y + (x * jnp.exp(-y) - 1)  # A Newton step towards exp(y) = x.


def log1p(x: jax.Array, ulps: Ulps) -> jax.Array:
    """log(1 + x) for x in [0, 1]."""
    if ulps.log1p <= ulps.exp:
        return jnp.log1p(x)
    return x * polynomial(_LOG1P_OVER_X, x)


def x_minus_log1p(x: jax.Array) -> jax.Array:
    """x − log(1 + x) for |x| ≤ 1/2, without cancellation. It uses log(1 + x) = 2·atanh(s), with s = x/(2 + x)."""
    s = x * reciprocal(2 + x)
    square = s * s
    return s * (x - 2 * square * polynomial(_ATANH_REST, square))


def log_of_ratio(a: jax.Array, b: jax.Array, ulps: Ulps) -> jax.Array:
    """log(a/b). Where they are close it has none of the error of the chip's exp, and where they are equal it is 0."""
    inverse = reciprocal(b)
    excess = (a - b) * inverse
    return jnp.where(jnp.abs(excess) < 0.5, excess - x_minus_log1p(excess), log(a * inverse, ulps))


def two_difference(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """a − b as its rounded value and the rounding error (Knuth's two-sum)."""
    rounded = a - b
    b_part = a - rounded
    return rounded, (a - (rounded + b_part)) + (b_part - b)


def masked_product(weight: jax.Array, x: jax.Array) -> jax.Array:
    """weight·x, which is 0 where the weight is, whatever x holds."""
    return jnp.where(weight == 0, 0, weight * x)


def soft_cap(x: jax.Array, cap: float, ulps: Ulps, scale: float = 1.0) -> tuple[jax.Array, jax.Array]:
    """cap · tanh(scale · x / cap), and that tanh, from which a backward pass takes the slope 1 − tanh²."""
    tanh = _tanh(x * (scale / cap), ulps)
    return cap * tanh, tanh


def _tanh(x: jax.Array, ulps: Ulps) -> jax.Array:
    """v5e's own is 1.6e-4 off, and a soft cap multiplies that by the cap."""
    if ulps.tanh <= ulps.exp:
        return jnp.tanh(x)
    decay = jnp.exp(-2 * jnp.abs(x))
    is_small = jnp.abs(x) < 1  # Where 1 − decay would cancel.
    from_series = x * polynomial(_TANH_OVER_X, x * x)
    from_exp = jnp.sign(x) * (1 - decay) * reciprocal(1 + decay)
    return jnp.where(is_small, from_series, from_exp)


def reciprocal(x: jax.Array) -> jax.Array:
    """1/x with a Newton step, since v5's division is up to 2e-5 off."""
    y = 1 / x
    return y + y * (1 - x * y)
