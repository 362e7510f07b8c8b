"""KL(p‖q) without cancellation, and the rule that merges it over parts of a row. `pair.py` has the notation.

Σ p·u cancels as q converges to p. The *excess* q − p + p·u does not: it is never negative, and about p·u²/2. For masses
that need not be normalised, with Z = Σp, C = Σp·u, E = Σ excess and x = Σq/Z − 1 = (E − C)/Z,

    KL = C/Z + log(1 + x) = E/Z − (x − log(1 + x)).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core.chips import Ulps
from pallas_kernels.numerics import elementary, softmax
from pallas_kernels.numerics.elementary import masked_product
from pallas_kernels.numerics.pair import Classes, Frame, Logits, Method, Pair, Series
from pallas_kernels.numerics.softmax import Over, Scale, Softmax, scaled

_MOST_EXCESS = 2  # Beyond this, E − C is the difference of two large numbers, and the KL is large too.
_MOST_LOWERING = 8  # Of a scaled maximum. The terms must not overflow.
_GRID = 2**14


class Kl(NamedTuple):
    """Between the two softmaxes over a part of a row, or over all of it."""

    pair: Pair
    value: jax.Array


class Sums(NamedTuple):
    """Over some classes in one frame, or their terms. A normalised frame's masses are known to sum to 1."""

    cross: jax.Array  # Σ p·u
    excess: jax.Array
    q: jax.Array | None = None
    p: jax.Array | None = None


# The terms.


class _Quadrature(NamedTuple):
    """Where |u| < `window`, the excess is u²·(p·A(u) + q·B(u)), for polynomials of this `degree`.

    The excess is u² times an integral along the path from p to q. Using both ends of that path gives several times the
    window that a polynomial in u has for the same work. A wide window matters on a TPU: outside it, the excess has
    about 4/u² times the error of exp.
    """

    degree: int
    window: float


_FULL = _Quadrature(degree=2, window=1)  # Good to 1e-7.
_FOR_ROUGH_EXP = _Quadrature(degree=1, window=0.55)  # To 2e-5, which is about what a TPU's exp leaves outside it.
_FOR_GOOD_EXP = _Quadrature(degree=1, window=0.3)  # To 2e-6.


def _quadrature(method: Method) -> _Quadrature:
    if method.logits == Logits.WIDE:  # Twice the bytes leave time for more arithmetic.
        return _FULL
    return _FOR_ROUGH_EXP if method.ulps.exp > 16 else _FOR_GOOD_EXP


@functools.cache
def _weights(quadrature: _Quadrature) -> tuple[list[float], list[float]]:
    """The coefficients of A and of B, highest first: a least-squares fit of the relative error that is exact at 0."""
    u = quadrature.window * np.cos(np.linspace(0, np.pi, 64))
    q = np.exp(-u)  # For p = 1.
    exact = (np.expm1(-u) + u) / u**2
    powers = [u**n for n in range(quadrature.degree, 0, -1)]
    columns = np.stack([*powers, *(q * x for x in powers), q - 1], axis=1)  # The constant terms add up to 1/2.
    fitted, *_ = np.linalg.lstsq(columns / exact[:, None], 1 - 0.5 / exact)
    of_p, of_q = fitted[: quadrature.degree].tolist(), fitted[quadrature.degree :].tolist()
    return [*of_p, 0.5 - of_q[-1]], of_q


def _terms(classes: Classes, quadrature: _Quadrature) -> Sums:
    p, q, u = classes.p, classes.q, classes.small_u
    is_near = classes.is_near(quadrature.window)
    cross = masked_product(p, classes.u(is_near))
    of_p, of_q = _weights(quadrature)
    integral = p * elementary.polynomial(of_p, u) + q * elementary.polynomial(of_q, u)
    excess = jnp.where(is_near, classes.small_u_squared * integral, q - p + cross)
    return Sums(cross, excess, q, p)


def terms(frame: Frame, q_logits: jax.Array, p_logits: jax.Array, method: Method) -> Sums:
    """What each class adds to the sums. `unnormalised` or `normalised` takes those, according to the frame."""
    found = _terms(Classes(frame, q_logits, p_logits, method.logits), _quadrature(method))
    return found if frame.p_factor is None else Sums(found.cross, found.excess)


# From the sums to the KL.


class Sample(NamedTuple):
    """One class of each part, which stands for this many."""

    q_logits: jax.Array
    p_logits: jax.Array
    classes: int


def centred(
    q_top: jax.Array, p_top: jax.Array, sample: Sample, scale: Scale | None, over: Over
) -> tuple[jax.Array, jax.Array]:
    """The parts' maxima, with one of each pair lowered so that they differ by about as much as a typical class does.

    Then `unnormalised` has little to take out again. Typical means under p, as guessed from the maxima and the sample.
    """
    top = over.maxima(p_top)
    of_tops = softmax.exp(p_top - top, scale)
    of_sample = softmax.exp(sample.p_logits - top, scale) * sample.classes
    gap = p_top - q_top
    weighted = masked_product(of_tops, gap) + masked_product(of_sample, sample.p_logits - sample.q_logits)
    total, mass = over.sums((weighted, of_tops + of_sample))
    typical = jnp.floor(total / mass * _GRID + 0.5) * (1 / _GRID)  # So a narrow logit less a top is still exact.

    surplus = scaled(gap - typical, scale)
    lowers_p = (surplus > 0) & (surplus < _MOST_LOWERING)
    lowers_q = (surplus < 0) & (surplus > -_MOST_LOWERING)
    return jnp.where(lowers_q, p_top - typical, q_top), jnp.where(lowers_p, q_top + typical, p_top)


def unnormalised(q_top: jax.Array, p_top: jax.Array, sums: Sums, ulps: Ulps) -> Kl:
    """The KL from one pass over the classes, which knew only their maxima.

    Whatever the two maxima disagree by is in every u, and is taken out again here. That multiplies the terms' errors by
    up to p's sum, so this suits parts that are small or `centred`.
    """
    assert sums.q is not None and sums.p is not None
    pair = Pair.of(Softmax(q_top, sums.q), Softmax(p_top, sums.p), ulps)
    inverse = elementary.reciprocal(sums.p)
    cross = sums.cross * inverse
    excess = sums.excess * inverse
    x = excess - cross
    is_close = (jnp.abs(x) < 0.5) & (excess < _MOST_EXCESS)
    surplus = elementary.x_minus_log1p(x)
    value = jnp.where(is_close, excess - surplus, cross - pair.log_ratio)
    log_ratio = jnp.where(is_close, surplus - x, pair.log_ratio)
    return Kl(pair._replace(log_ratio=log_ratio), jnp.maximum(value, 0))


def normalised(pair: Pair, sums: Sums) -> Kl:
    """The KL from a pass in the pair's normalised frame. There x is only the rounding error of the pair's ratio."""
    x = jnp.where(sums.excess < _MOST_EXCESS, sums.excess - sums.cross, 0)
    value = sums.excess - 0.5 * x * x
    return Kl(pair._replace(log_ratio=pair.log_ratio - x), jnp.maximum(value, 0))


def merge(parts: Kl, scale: Scale | None, over: Over, ulps: Ulps) -> Kl:
    """The chain rule: the KL between the parts' masses, plus the mean of the KLs within them.

    No term is negative, so each keeps its accuracy. In the first, a part acts as a class whose logits are its maxima.
    """
    q, p, log_ratio = parts.pair
    pair = Pair.merged(q, p, scale, over, ulps)
    frame = Frame.normalised(pair, scale).times(q.sum, p.sum)._replace(offset=pair.log_ratio - log_ratio)
    masses = Classes(frame, q.top, p.top, Logits.WIDE)
    between = _terms(masses, _FULL)
    cross, excess, within = over.sums((between.cross, between.excess, masked_product(masses.p, parts.value)))
    whole = normalised(pair, Sums(cross, excess))
    return whole._replace(value=whole.value + within)


# The gradient.


class Slopes:
    """The gradient in each side's scaled logits, in a whole row's normalised frame. It is linear in the factors."""

    def __init__(self, classes: Classes, value: jax.Array, series: Series) -> None:
        """`value` is the row's KL."""
        self._classes = classes
        self._value = value
        self._series = series
        self.is_near = classes.is_near(series.window)

    @functools.cached_property
    def q(self) -> jax.Array:
        """q − p."""
        p, u = self._classes.p, self._classes.small_u
        window, error = self._series
        ratio = elementary.fit_within(lambda u: np.expm1(-u) / u, error, -window, window)
        return jnp.where(self.is_near, p * u * elementary.polynomial(ratio, u), self._classes.q - p)

    @functools.cached_property
    def p(self) -> jax.Array:
        """p·(u − KL)."""
        return masked_product(self._classes.p, self._classes.u(self.is_near) - self._value)

    @functools.cached_property
    def both(self) -> jax.Array:
        """Their sum, without the cancellation of adding them."""
        return _terms(self._classes, _FULL).excess - self._classes.p * self._value
