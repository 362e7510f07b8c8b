"""The statistics of a softmax over a part of a row, and the rule that merges parts.

A part is any set of classes: a lane of a register, a tile, or what one device holds. Every array here has one value for
each row and part, and broadcasts against that part's classes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from pallas_kernels.core.chips import Ulps
from pallas_kernels.core.types import MeshAxis
from pallas_kernels.numerics.elementary import masked_product, reciprocal

LOWEST = float(np.finfo(np.float32).min)


class Scale(NamedTuple):
    """1/T. Wherever one is taken, None stands for 1 and saves its multiplications."""

    natural: jax.Array
    base2: jax.Array | None  # log₂e/T. Where a chip's exp is 2^x after a multiplication, this scales for nothing.

    @classmethod
    def of(cls, inverse_temperature: jax.Array | None, ulps: Ulps) -> "Scale | None":
        if inverse_temperature is None:
            return None
        has_own_exp = 2 * ulps.exp < ulps.exp2  # A CPU's is both faster and more accurate.
        return cls(inverse_temperature, None if has_own_exp else inverse_temperature * math.log2(math.e))


def scaled(x: jax.Array, scale: Scale | None) -> jax.Array:
    """x/T."""
    return x if scale is None else x * scale.natural


def exp(x: jax.Array, scale: Scale | None) -> jax.Array:
    """exp(x/T)."""
    return jnp.exp(scaled(x, scale)) if scale is None or scale.base2 is None else jnp.exp2(x * scale.base2)


def scale_gradient(total: jax.Array, inverse_temperature: jax.Array) -> jax.Array:
    """The gradient in 1/T of any function of logits/T, from the `total` of each logit times its gradient."""
    return total * reciprocal(inverse_temperature)


def finite(top: jax.Array) -> jax.Array:
    """A maximum that can be subtracted even if all of its classes are masked."""
    return jnp.maximum(top, LOWEST)


class Softmax(NamedTuple):
    """Of logits z. With a = (z − top)/T, subtracting first keeps logits near −100 exact."""

    top: jax.Array  # The largest logit, made `finite`; or a little less.
    sum: jax.Array  # Σ eᵃ: at least 1, or 0 if every class is masked.
    moment: jax.Array | None = None  # Σ a·eᵃ, if the entropy is wanted.


class Over(NamedTuple):
    """Reduces over the parts of each row."""

    max: Callable[[jax.Array], jax.Array]
    sum: Callable[[jax.Array], jax.Array]
    devices: MeshAxis = None  # The mesh axis along which there are more parts.

    def maxima(self, parts: PyTree) -> PyTree:
        own = jax.tree.map(self.max, parts)
        return own if self.devices is None else lax.pmax(own, self.devices)

    def sums(self, parts: PyTree) -> PyTree:
        own = jax.tree.map(self.sum, parts)
        return own if self.devices is None else lax.psum(own, self.devices)


def _sum_by_halves(x: jax.Array) -> jax.Array:
    """Sums the last axis in an order that depends on nothing but its length, which a compiler does not promise."""
    while (width := x.shape[-1]) > 1:
        half = width // 2
        x = jnp.concatenate([x[..., :half] + x[..., half : 2 * half], x[..., 2 * half :]], axis=-1)
    return x


LAST_AXIS = Over(lambda x: x.max(-1, keepdims=True), lambda x: x.sum(-1, keepdims=True))


def last_axis_and(devices: MeshAxis) -> Over:
    """For the parts that a kernel has left side by side, on each device. A row's bits do not depend on other rows."""
    return Over(LAST_AXIS.max, _sum_by_halves, devices)


def of_tile(logits: jax.Array, scale: Scale | None, with_moment: bool = False) -> tuple[Softmax, jax.Array]:
    """The softmax over the last axis, and each class's eᵃ."""
    top = finite(LAST_AXIS.max(logits))
    shifted = logits - top
    terms = exp(shifted, scale)
    moment = scaled(LAST_AXIS.sum(masked_product(terms, shifted)), scale) if with_moment else None
    return Softmax(top, LAST_AXIS.sum(terms), moment), terms


def merge(parts: Softmax, scale: Scale | None, over: Over) -> Softmax:
    """The softmax over all the parts' classes."""
    top = over.maxima(parts.top)
    drop = parts.top - top
    kept = exp(drop, scale)  # A part's terms were taken against its own maximum.
    moment = None if parts.moment is None else masked_product(kept, parts.moment + parts.sum * scaled(drop, scale))
    return Softmax(top, *over.sums((kept * parts.sum, moment)))
