"""The arithmetic on a teacher that is stored as its top k classes. It is small, and left to XLA."""

import functools
import math
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.core.chips import Ulps
from pallas_kernels.numerics import elementary
from pallas_kernels.ops.fused_loss import labels
from pallas_kernels.ops.fused_loss.plan import Selected

Tail = Literal["ignore", "bucket", "renormalize"]
TAILS: tuple[Tail, ...] = get_args(Tail)
MOST_CLASSES = 1024  # That `linear_top_k` ranks. Its work on each new class grows with this.
MOST_MASS = 1.05  # What rounding log-probabilities to bfloat16 can make of a sum of 1.

_LEAST_TAIL = 1e-5  # 1 − Σp says nothing below this, since the p are rounded.


class _Run(NamedTuple):
    """Consecutive copies of one class, whose probabilities sum to mass·exp(top)."""

    label: jax.Array
    top: jax.Array
    mass: jax.Array


@functools.partial(jax.jit, static_argnums=2)
def merge_repeats(
    indices: Int[Array, "*tokens k"], log_probs: Float[Array, "*tokens k"], ulps: Ulps
) -> tuple[Int[Array, "*tokens k"], Float[Array, "*tokens k"]]:
    """Sorts each token's classes. The last copy of a class gets the mass of all, and the others become padding."""

    def combine(left: _Run, right: _Run) -> _Run:
        same = left.label == right.label
        top = jnp.where(same, jnp.maximum(left.top, right.top), right.top)
        earlier = left.mass * jnp.exp(jnp.where(same, left.top - top, -jnp.inf))
        return _Run(right.label, top, earlier + right.mass * jnp.exp(right.top - top))

    indices, log_probs = lax.sort((jnp.where(log_probs == -jnp.inf, -1, indices), log_probs), num_keys=1)
    log_probs = jnp.where(indices < 0, 0, log_probs)
    top = lax.stop_gradient(log_probs)
    runs = lax.associative_scan(combine, _Run(indices, top, jnp.exp(log_probs - top)), axis=indices.ndim - 1)
    is_last = jnp.diff(indices, append=-1) != 0
    is_kept = is_last & (indices >= 0)
    return jnp.where(is_kept, indices, -1), jnp.where(is_kept, runs.top + elementary.log(runs.mass, ulps), -jnp.inf)


class Classes(NamedTuple):
    """Both models' logits over the k classes and, unless it is left out, one more for all the others."""

    student: Float[Array, "*tokens classes"]
    teacher: Float[Array, "*tokens classes"]


def classes(
    tail: Tail, student: Selected, teacher: Float[Array, "*tokens k"], inverse_temperature: jax.Array | None, ulps: Ulps
) -> Classes:
    """What the divergence is taken over. The student's other classes were summed at this temperature."""
    is_listed = teacher != -jnp.inf
    listed = jnp.where(is_listed, student.logits, -jnp.inf)
    if tail == "renormalize":
        return Classes(listed, teacher)

    has_others = student.others.sum > 0
    log_sum = labels.log_sum_of_others(student, ulps)
    if inverse_temperature is not None:  # The logit that has this mass once it is divided by T.
        log_sum *= elementary.reciprocal(inverse_temperature)
    others = jnp.where(has_others, student.others.top + log_sum, -jnp.inf)
    logits = jnp.concatenate([listed, others], -1)
    teachers_others = jnp.full_like(others, -jnp.inf) if tail == "ignore" else _tail(teacher, logits, ulps)
    return Classes(logits, jnp.concatenate([teacher, teachers_others], -1))


def _tail(log_probs: jax.Array, student_logits: jax.Array, ulps: Ulps) -> jax.Array:
    """log(1 − Σp). A tail that is too small to tell is taken to be the student's, up to that size."""
    mass = 1 - jnp.exp(log_probs).sum(-1, keepdims=True)
    # If the student has no other class, any mass that rounding could explain is taken to be that.
    is_known = mass > jnp.where(student_logits[..., -1:] == -jnp.inf, MOST_MASS - 1, _LEAST_TAIL)
    students = lax.stop_gradient(jax.nn.log_softmax(student_logits)[..., -1:])
    return jnp.where(
        is_known, elementary.log(jnp.where(is_known, mass, 1), ulps), jnp.minimum(students, math.log(_LEAST_TAIL))
    )
