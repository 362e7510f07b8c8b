"""From a label's logit, and the softmax over the other classes, to what a loss wants. Autodiff sees all of this."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.core.chips import Ulps
from pallas_kernels.numerics import elementary
from pallas_kernels.ops.fused_loss.plan import Selected

_CERTAIN = 200  # At these log-odds the other side has a probability of 0 in float32, and no infinity makes a NaN.


def log_sum_of_others(selected: Selected, ulps: Ulps) -> jax.Array:
    """The log of their softmax's sum, or 0 if there are none."""
    total = selected.others.sum
    return elementary.log(jnp.where(total == 0, 1, total), ulps)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softplus(x: jax.Array, ulps: Ulps) -> jax.Array:
    """log(1 + eˣ)."""
    return jnp.maximum(x, 0) + elementary.log1p(jnp.exp(-jnp.abs(x)), ulps)


@_softplus.defjvp
def _softplus_jvp(ulps: Ulps, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    smaller = jnp.exp(-jnp.abs(x))  # So a slope near 1 has none of the error of the chip's exp.
    sigmoid = jnp.where(x > 0, 1, smaller) * elementary.reciprocal(1 + smaller)
    return _softplus(x, ulps), sigmoid * dx


class Label:
    """A softmax as a choice between one class and all the others. Every result has the tokens' shape."""

    def __init__(self, selected: Selected, inverse_temperature: jax.Array | None, ulps: Ulps) -> None:
        self._ulps = ulps
        self._others = jax.tree.map(lambda x: x[..., 0], selected.others)
        self._logit = selected.logits[..., 0]
        self._log_sum = log_sum_of_others(selected, ulps)[..., 0]
        self._is_alone = self._others.sum == 0

        lead = jnp.where(self._is_alone, 0, self._others.top - self._logit)
        if inverse_temperature is not None:  # A masked label's loss stays infinite when T moves.
            is_masked = lead == jnp.inf
            lead = jnp.where(is_masked, lead, jnp.where(is_masked, 0, lead) * inverse_temperature)
        if_alone = jnp.where(jnp.isfinite(self._logit), -jnp.float32(jnp.inf), jnp.float32(jnp.nan))
        self._odds = jnp.where(self._is_alone, if_alone, lead + self._log_sum)  # log((1 − p)/p)

    def cross_entropy(self) -> jax.Array:
        """−log p. It keeps its digits however confident the model is."""
        return _softplus(self._odds, self._ulps)

    def log_sum_exp(self, less: jax.Array | float = 0) -> jax.Array:
        """Of all the logits, at temperature 1, `less` a number of their size."""
        of_label = (self._logit - less) + self.cross_entropy()
        of_others = (self._others.top - less) + self._log_sum + _softplus(-self._odds, self._ulps)
        return jnp.where(self._odds > 0, of_others, of_label)

    def entropy(self) -> jax.Array:
        """That of the choice, plus that within the others times their probability. No term is negative."""
        odds = jnp.clip(self._odds, -_CERTAIN, _CERTAIN)
        of_label, of_others = _softplus(odds, self._ulps), _softplus(-odds, self._ulps)
        mean = self._others.moment * elementary.reciprocal(jnp.where(self._is_alone, 1, self._others.sum))
        return jnp.exp(-of_label) * of_label + jnp.exp(-of_others) * (of_others + self._log_sum - mean)


@functools.partial(jax.jit, static_argnums=2)  # So that an eager call is fused, and so rounded, as a jitted one is.
def log_probs_and_entropy(
    selected: Selected, inverse_temperature: jax.Array | None, ulps: Ulps
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The entropy is left out unless the moment was taken."""
    if inverse_temperature is not None:  # No sum is negative. This hides a constant, which XLA would round differently.
        inverse_temperature = jnp.where(selected.others.sum[..., 0] < 0, jnp.nan, inverse_temperature)
    label = Label(selected, inverse_temperature, ulps)
    log_probs = -label.cross_entropy()
    return log_probs if selected.others.moment is None else (log_probs, label.entropy())
