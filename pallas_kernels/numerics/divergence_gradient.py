"""The gradient of a KL or a JSD, class by class, in both sides' logits and in 1/T."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.numerics import jsd, kl
from pallas_kernels.numerics.elementary import masked_product
from pallas_kernels.numerics.jsd import Jsd
from pallas_kernels.numerics.kl import Kl
from pallas_kernels.numerics.pair import COARSE, FINE, Classes, Frame, Method
from pallas_kernels.numerics.softmax import Scale, scaled


class Row(NamedTuple):
    """What a backward pass takes from each row."""

    frame: Frame  # Its factors include the cotangent and 1/T, so no class has to be multiplied by those.
    cotangent: jax.Array  # Where this is 0 the row is masked, and may hold anything.
    finite_cotangent: jax.Array  # An infinite KL stays infinite when p or T moves, so it gives them no gradient.
    p_kl: jax.Array  # KL(p‖q), or for JSD KL(p‖m).
    q_kl: jax.Array | None  # For JSD, KL(q‖m).

    @classmethod
    def of(cls, found: Kl | Jsd, scale: Scale | None, cotangent: jax.Array, beta: float) -> "Row":
        weight = scaled(cotangent, scale)
        finite_cotangent = jnp.where(jnp.isinf(found.value), 0, cotangent)
        if isinstance(found, Kl):
            frame = Frame.normalised(found.pair, scale)
            return cls(frame.times(weight, weight), cotangent, finite_cotangent, found.value, None)
        frame = jsd.frame_of(found.pair, scale, beta)
        p_kl = (found.value - found.q_part) * (1 / beta)
        q_kl = found.q_part * (1 / (1 - beta))
        return cls(frame.times(weight, weight), cotangent, finite_cotangent, p_kl, q_kl)


class Gradients:
    """Of some classes. Ask only for those that are wanted."""

    def __init__(self, row: Row, q_logits: jax.Array, p_logits: jax.Array, method: Method, is_rounded: bool) -> None:
        """`is_rounded` says that all the results will be rounded to bfloat16, and so need fewer terms."""
        series = COARSE if is_rounded else FINE
        self._row = row
        self._slopes: kl.Slopes | jsd.Slopes
        if row.q_kl is None:
            self._classes = Classes(row.frame, q_logits, p_logits, method.logits)
            self._slopes = kl.Slopes(self._classes, row.p_kl, series)
        else:
            mixture = jsd.Mixture(row.frame, q_logits, p_logits, method, series)
            self._classes = mixture.classes
            self._slopes = jsd.Slopes(mixture, row.q_kl, row.p_kl)

    def q(self) -> jax.Array:
        return jnp.where(self._row.cotangent == 0, 0, self._slopes.q)

    def p(self) -> jax.Array:
        return jnp.where(self._row.finite_cotangent == 0, 0, self._slopes.p)

    def scale_terms(self) -> jax.Array:
        """Each logit times its gradient. `softmax.scale_gradient` takes their sum.

        A side's gradients sum to 0, so its logits can be shifted. In a near class the two products cancel to first
        order in u, so they are regrouped around u.
        """
        classes, slopes = self._classes, self._slopes
        near = classes.q_shifted * slopes.both + classes.small_difference * slopes.p
        far = masked_product(slopes.q, classes.q_shifted) + masked_product(slopes.p, classes.p_shifted)
        return jnp.where(self._row.finite_cotangent == 0, 0, jnp.where(slopes.is_near, near, far))
