"""Two softmaxes over the same classes, compared class by class. `kl.py` and `jsd.py` build on this.

p and q are the two distributions, and u = log(p/q). Near convergence everything depends on a small u, so that is taken
from the difference of the logits, and never from two rounded log-softmaxes.
"""

import enum
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core.chips import Ulps
from pallas_kernels.numerics import elementary, softmax
from pallas_kernels.numerics.softmax import Over, Scale, Softmax, scaled

_FLOOR = -1e30  # Stands for −inf in a shifted logit. It leaves room to be scaled, and to be subtracted from another.


class Logits(enum.Enum):
    """Where the logits come from, which decides what it takes to subtract them well."""

    NARROW = "16-bit inputs, whose differences are exact in float32"
    WIDE = "float32 inputs, whose differences need a two-sum"
    PROJECTED = "results of a matrix product, which are no more exact than one subtraction"


class Method(NamedTuple):
    """All that is static in a divergence."""

    beta: float  # p's share of JSD's mixture, at most 1/2. 0 means KL(p‖q).
    logits: Logits
    ulps: Ulps


class Series(NamedTuple):
    """Where |u| < `window`, a formula that would cancel gives way to a polynomial, good to a relative `error`."""

    window: float
    error: float


FINE = Series(window=1, error=2**-19)
# For a result that is rounded to bfloat16. Outside this window, the roughest exp moves q − p by less than `error`.
COARSE = Series(window=1 / 16, error=2**-11)


class Pair(NamedTuple):
    """The softmaxes over a part of a row, or over all of it."""

    q: Softmax
    p: Softmax
    log_ratio: jax.Array  # log(p.sum / q.sum), with more of its small digits than those two hold.

    @classmethod
    def of(cls, q: Softmax, p: Softmax, ulps: Ulps) -> "Pair":
        q_sum = jnp.maximum(q.sum, 1)  # A q with every class masked has no mass.
        return cls(q, p, elementary.log_of_ratio(p.sum, q_sum, ulps))

    @classmethod
    def merged(cls, q: Softmax, p: Softmax, scale: Scale | None, over: Over, ulps: Ulps) -> "Pair":
        return cls.of(softmax.merge(q, scale, over), softmax.merge(p, scale, over), ulps)


class Frame(NamedTuple):
    """What turns a class's two logits into p, q and u:

        p = p_factor · exp((p_logit − p_top)/T),  q likewise,  u = (p_logit − q_logit − gap)/T − offset

    A field that is None has no effect.
    """

    q_top: jax.Array
    p_top: jax.Array
    gap: jax.Array  # p_top − q_top, rounded.
    gap_error: jax.Array
    scale: Scale | None
    q_factor: jax.Array | None = None
    p_factor: jax.Array | None = None
    offset: jax.Array | None = None

    @classmethod
    def unnormalised(cls, q_top: jax.Array, p_top: jax.Array, scale: Scale | None) -> "Frame":
        """The largest class of each side has the mass 1."""
        return cls(q_top, p_top, *elementary.two_difference(p_top, q_top), scale)

    @classmethod
    def normalised(cls, pair: Pair, scale: Scale | None) -> "Frame":
        """Each side's masses sum to 1."""
        return cls.unnormalised(pair.q.top, pair.p.top, scale)._replace(
            q_factor=elementary.reciprocal(jnp.maximum(pair.q.sum, 1)),
            p_factor=elementary.reciprocal(pair.p.sum),
            offset=pair.log_ratio,
        )

    def times(self, q_weight: jax.Array | float, p_weight: jax.Array | float) -> "Frame":
        """A normalised frame with these further factors, which leave u as it is."""
        assert self.q_factor is not None and self.p_factor is not None
        return self._replace(q_factor=q_weight * self.q_factor, p_factor=p_weight * self.p_factor)


class Classes:
    """Some classes in a frame. Each quantity is computed on first use, so none is computed in vain.

    Attributes:
      q_shifted: q's logits less their maximum.
      p_shifted: the same for p.
    """

    def __init__(
        self, frame: Frame, q_logits: jax.Array, p_logits: jax.Array, logits: Logits, keep_finite: bool = False
    ) -> None:
        """With `keep_finite`, a masked class has a huge `any_u` instead of an infinite or undefined one."""
        self._frame = frame
        self._q_logits = q_logits
        self._p_logits = p_logits
        self._logits = logits
        self._keeps_finite = keep_finite
        self.q_shifted = q_logits - frame.q_top
        self.p_shifted = p_logits - frame.p_top
        if keep_finite:
            self.q_shifted = jnp.maximum(self.q_shifted, _FLOOR)
            self.p_shifted = jnp.maximum(self.p_shifted, _FLOOR)

    @cached_property
    def q(self) -> jax.Array:
        return self._mass(self.q_shifted, self._frame.q_factor)

    @cached_property
    def p(self) -> jax.Array:
        return self._mass(self.p_shifted, self._frame.p_factor)

    @cached_property
    def small_difference(self) -> jax.Array:
        """p_shifted − q_shifted, with all of its digits where it is small. Beside a masked class it may be NaN."""
        frame = self._frame
        if self._logits == Logits.NARROW:
            return self.p_shifted - self.q_shifted
        if self._logits == Logits.PROJECTED:
            return (self._p_logits - self._q_logits) - frame.gap
        difference, error = elementary.two_difference(self._p_logits, self._q_logits)
        return (difference - frame.gap) + (error - frame.gap_error)

    @cached_property
    def small_u(self) -> jax.Array:
        return self._u(self.small_difference)

    @cached_property
    def small_u_squared(self) -> jax.Array:
        return self.small_u * self.small_u

    @cached_property
    def any_u(self) -> jax.Array:
        """u where it is not small."""
        return self.small_u if self._is_one_u else self._u(self.p_shifted - self.q_shifted)

    def is_near(self, window: float) -> jax.Array:
        """Whether |u| < `window`. A NaN is not."""
        return self.small_u_squared < window**2

    def u(self, is_near: jax.Array) -> jax.Array:
        """The better of the two in each class."""
        return self.small_u if self._is_one_u else jnp.where(is_near, self.small_u, self.any_u)

    @property
    def _is_one_u(self) -> bool:
        return self._logits == Logits.NARROW or (self._logits == Logits.PROJECTED and not self._keeps_finite)

    def _mass(self, shifted: jax.Array, factor: jax.Array | None) -> jax.Array:
        mass = softmax.exp(shifted, self._frame.scale)
        return mass if factor is None else mass * factor

    def _u(self, difference: jax.Array) -> jax.Array:
        u = scaled(difference, self._frame.scale)
        return u if self._frame.offset is None else u - self._frame.offset
