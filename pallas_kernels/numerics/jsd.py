"""The generalised Jensen–Shannon divergence without cancellation. `pair.py` has the notation.

With the mixture m = β·p + (1−β)·q, it is the sum of β·p·log(p/m) + (1−β)·q·log(q/m). No class's term is negative. The
mixture needs both normalisers, so the terms take a pass of their own; after that, parts of a row simply add up.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.numerics import elementary
from pallas_kernels.numerics.pair import FINE, Classes, Frame, Method, Pair, Series
from pallas_kernels.numerics.softmax import Scale

_DRIFT_MATTERS = 1e-5  # Below this JSD, over β(1−β), the error of a pair's `log_ratio` shows.


class Jsd(NamedTuple):
    """Of a whole row."""

    pair: Pair
    value: jax.Array
    q_part: jax.Array  # (1−β)·KL(q‖m). The rest of the value is p's.


class Sums(NamedTuple):
    """Over some classes, or their terms."""

    value: jax.Array
    q_part: jax.Array


def frame_of(pair: Pair, scale: Scale | None, beta: float) -> Frame:
    """The frame for all that follows. Its masses are β·p and (1−β)·q, which add up to m."""
    return Frame.normalised(pair, scale).times(1 - beta, beta)


class Mixture:
    """The logarithms of p/m and q/m in some classes. Each quantity is computed on first use."""

    def __init__(self, frame: Frame, q_logits: jax.Array, p_logits: jax.Array, method: Method, series: Series) -> None:
        self.classes = Classes(frame, q_logits, p_logits, method.logits, keep_finite=True)
        self.is_near = self.classes.is_near(series.window)
        self._beta = method.beta
        self._ulps = method.ulps
        self._series = series

    @cached_property
    def q_ratio(self) -> jax.Array:
        """log(q/m)."""
        return jnp.where(self.is_near, self._near_q_ratio, self._far_q_ratio)

    @cached_property
    def p_ratio(self) -> jax.Array:
        """log(p/m)."""
        return jnp.where(self.is_near, self._near_q_ratio + self.classes.small_u, self._far_p_ratio)

    @cached_property
    def term(self) -> jax.Array:
        """What the class adds to the JSD."""
        beta = self._beta
        p, q = self.classes.p, self.classes.q

        def over_m(u: np.ndarray) -> np.ndarray:
            log_m = np.log1p(beta * np.expm1(u))  # For q = 1.
            return beta * u * np.exp(u - log_m) - log_m

        near = (p + q) * self._of_second_order(over_m)
        return jnp.where(self.is_near, near, p * self._far_p_ratio + q * self._far_q_ratio)

    @cached_property
    def _near_q_ratio(self) -> jax.Array:
        beta = self._beta
        curvature = self._of_second_order(lambda u: np.log1p(beta * np.expm1(u)) - beta * u)
        return -beta * self.classes.small_u - curvature

    def _of_second_order(self, function: Callable[[np.ndarray], np.ndarray]) -> jax.Array:
        """A function of u that begins with u², in the window. At β = 1/2 ours are even, which halves the degree."""
        window, error = self._series
        square = self.classes.small_u_squared
        if self._beta == 0.5:
            ratio = elementary.fit_within(lambda square: function(np.sqrt(square)) / square, error, 0, window**2)
            return square * elementary.polynomial(ratio, square)
        ratio = elementary.fit_within(lambda u: function(u) / u**2, error, -window, window)
        return square * elementary.polynomial(ratio, self.classes.small_u)

    # Elsewhere, all is taken relative to L, the larger of β·p and (1−β)·q, so that nothing overflows.

    @cached_property
    def _odds(self) -> jax.Array:
        """log(β·p / ((1−β)·q))."""
        u = self.classes.any_u
        return u if self._beta == 0.5 else u + math.log(self._beta / (1 - self._beta))

    @cached_property
    def _log_p(self) -> jax.Array:
        """log(β·p/L)."""
        return jnp.minimum(self._odds, 0)

    @cached_property
    def _log_q(self) -> jax.Array:
        """log((1−β)·q/L)."""
        return self._log_p - self._odds

    @cached_property
    def _log_m(self) -> jax.Array:
        """log((1−β)·m/L). At a small β this is of order β, and needs log1p."""
        smaller = jnp.exp(self._log_p + self._log_q)
        if self._beta == 0.5:
            return elementary.log(0.5 + 0.5 * smaller, self._ulps)
        return elementary.log1p(smaller, self._ulps) + math.log1p(-self._beta)

    @cached_property
    def _far_q_ratio(self) -> jax.Array:
        return self._log_q - self._log_m

    @cached_property
    def _far_p_ratio(self) -> jax.Array:
        ratio = self._log_p - self._log_m
        return ratio if self._beta == 0.5 else ratio - math.log(self._beta / (1 - self._beta))


def terms(frame: Frame, q_logits: jax.Array, p_logits: jax.Array, method: Method) -> Sums:
    """What each class adds to the sums."""
    mixture = Mixture(frame, q_logits, p_logits, method, FINE)
    return Sums(mixture.term, mixture.classes.q * mixture.q_ratio)


def of_sums(pair: Pair, sums: Sums, beta: float) -> Jsd:
    """The JSD, from the sums over a whole row.

    An error in the pair's `log_ratio` moves every u by the same drift. That adds β(1−β)·drift²/2 to the value, and
    takes β(1−β)·drift from q's part. In a tiny JSD that part is β times the value, which shows how large the drift was.
    """
    spread = beta * (1 - beta)
    drift = jnp.where(sums.value < _DRIFT_MATTERS * spread, (beta * sums.value - sums.q_part) * (1 / spread), 0)
    value = jnp.maximum(sums.value - spread / 2 * drift * drift, 0)
    return Jsd(pair._replace(log_ratio=pair.log_ratio + drift), value, sums.q_part + spread * drift)


class Slopes:
    """The gradient in each side's scaled logits. It is linear in the frame's factors."""

    def __init__(self, mixture: Mixture, q_kl: jax.Array, p_kl: jax.Array) -> None:
        """`q_kl` and `p_kl` are the row's KL(q‖m) and KL(p‖m)."""
        self._mixture = mixture
        self._q_kl = q_kl
        self._p_kl = p_kl
        self.is_near = mixture.is_near

    @cached_property
    def q(self) -> jax.Array:
        return self._mixture.classes.q * (self._mixture.q_ratio - self._q_kl)

    @cached_property
    def p(self) -> jax.Array:
        return self._mixture.classes.p * (self._mixture.p_ratio - self._p_kl)

    @cached_property
    def both(self) -> jax.Array:
        """Their sum, without the cancellation of adding them."""
        classes = self._mixture.classes
        return self._mixture.term - (classes.q * self._q_kl + classes.p * self._p_kl)
