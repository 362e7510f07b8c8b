"""The passes that take a divergence between softmaxes, and its gradients. The maths is in `numerics/`.

Each program's inputs are q's logits and p's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.numerics import jsd, kl, softmax
from pallas_kernels.numerics.divergence_gradient import Gradients, Row
from pallas_kernels.numerics.jsd import Jsd
from pallas_kernels.numerics.kl import Kl
from pallas_kernels.numerics.pair import Frame, Logits, Method, Pair
from pallas_kernels.numerics.softmax import Scale, Softmax
from pallas_kernels.ops.divergence.sweep import Out, Program, Sweep, across_lanes, one_pass


class Softmaxes(NamedTuple):
    q: Softmax
    p: Softmax


def _summed(terms: Callable[..., PyTree], method: Method) -> Callable[..., Out]:
    """The step that sums `kl.terms` or `jsd.terms`."""
    return lambda frame, q_logits, p_logits: Out(terms(frame, q_logits, p_logits, method))


def _softmaxes(sweep: Sweep, scale: Scale | None) -> Softmaxes:
    """Two passes, which normalise each side."""
    tops = tuple(map(softmax.finite, sweep.maxima()))

    def exponentials(row: tuple[tuple[jax.Array, ...], Scale | None], *logits: jax.Array) -> Out:
        tops, scale = row
        return Out([softmax.exp(x - top, scale) for x, top in zip(logits, tops, strict=True)])

    return Softmaxes(*map(Softmax, tops, sweep(exponentials, (tops, scale))))


def _softmaxes_of_all_lanes(sweep: Sweep, scale: Scale | None) -> Softmaxes:
    sides = _softmaxes(sweep, scale)
    return sides if sweep.lanes is None else Softmaxes(*(softmax.merge(x, scale, sweep.lanes) for x in sides))


def kl_forward(method: Method) -> Program:
    """Takes the scale, and gives a `Kl`."""
    step = _summed(kl.terms, method)

    def run(sweep: Sweep, scale: Scale | None) -> Kl:
        # In bfloat16 a TPU has no time for a pass that normalises, and makes do with a sample.
        if sweep.lanes is not None and method.logits == Logits.NARROW:
            q_top, p_top = map(softmax.finite, sweep.maxima())
            if sample := sweep.sample():
                q_top, p_top = kl.centred(q_top, p_top, sample, scale, sweep.lanes)
            found = kl.unnormalised(q_top, p_top, sweep(step, Frame.unnormalised(q_top, p_top, scale)), method.ulps)
        else:
            pair = Pair.of(*_softmaxes(sweep, scale), method.ulps)
            found = kl.normalised(pair, sweep(step, Frame.normalised(pair, scale)))
        return found if sweep.lanes is None else kl.merge(found, scale, sweep.lanes, method.ulps)

    return Program("kl_logits_forward", run, cost=(29, 2) if method.logits == Logits.NARROW else (50, 4))


def _jsd_operations(method: Method) -> int:
    """Roughly those of a class's terms. Only at β = 1/2 are the polynomials even."""
    has_rough_log = method.ulps.log > method.ulps.exp
    return (
        50 + 8 * (method.logits == Logits.WIDE) + (12 + 12 * has_rough_log) * (method.beta != 0.5) + 5 * has_rough_log
    )


def jsd_forward(method: Method) -> Program:
    """Takes the scale, and gives a `Jsd`. It needs whole rows; parts take the next two programs instead."""

    def run(sweep: Sweep, scale: Scale | None) -> Jsd:
        pair = Pair.of(*_softmaxes_of_all_lanes(sweep, scale), method.ulps)
        sums = sweep(_summed(jsd.terms, method), jsd.frame_of(pair, scale, method.beta))
        return jsd.of_sums(pair, across_lanes(sweep, sums), method.beta)

    return Program("jsd_forward", run, cost=(16 + _jsd_operations(method), 6))


SOFTMAXES = Program("softmax_sums", _softmaxes_of_all_lanes, cost=(10, 2))


def jsd_sums(method: Method) -> Program:
    """Takes the whole row's frame, and gives `jsd.Sums`."""
    return one_pass("jsd_forward", _summed(jsd.terms, method), (), cost=(_jsd_operations(method), 4))


def backward(method: Method, q_dtype: DTypeLike | None, p_dtype: DTypeLike | None, with_scale: bool) -> Program:
    """Takes a `Row`. It stores the gradient of each side that is given a dtype, and may sum the `scale_terms`."""
    stored = [(side, x) for side, x in ((Gradients.q, q_dtype), (Gradients.p, p_dtype)) if x is not None]
    dtypes = tuple(dtype for _, dtype in stored)
    is_rounded = not with_scale and all(dtype == jnp.bfloat16 for dtype in dtypes)

    def step(row: Row, q_logits: jax.Array, p_logits: jax.Array) -> Out:
        gradients = Gradients(row, q_logits, p_logits, method, is_rounded)
        return Out(gradients.scale_terms() if with_scale else None, tuple(side(gradients) for side, _ in stored))

    name, transcendentals = ("jsd_backward", 4) if method.beta else ("kl_logits_backward", 2)
    vector_ops = (
        (_jsd_operations(method) - 18 if method.beta else 21)
        + 18 * (not is_rounded)
        + 8 * (len(stored) == 2)
        + 35 * with_scale
    )
    return one_pass(name, step, dtypes, (vector_ops, transcendentals))
