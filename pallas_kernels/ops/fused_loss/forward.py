"""The forward pass: one walk over the logits, and for JSD a second.

Each tile is a part of its tokens' rows. It leaves a few columns, which are merged outside the walk by the rules in
`numerics/`, together with other devices' if the classes are split.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.core import vma
from pallas_kernels.numerics import jsd, kl, softmax
from pallas_kernels.numerics.jsd import Jsd
from pallas_kernels.numerics.kl import Kl
from pallas_kernels.numerics.pair import Frame, Pair
from pallas_kernels.numerics.softmax import LAST_AXIS, LOWEST, Scale, Softmax
from pallas_kernels.ops.fused_loss import projection, selection
from pallas_kernels.ops.fused_loss.config import ROW_MULTIPLE, one_tile
from pallas_kernels.ops.fused_loss.lists import Ranking
from pallas_kernels.ops.fused_loss.packing import map_chunks
from pallas_kernels.ops.fused_loss.plan import Head, Plan, Selected, with_hidden
from pallas_kernels.ops.fused_loss.walk import Batch, Job, SavedLogits, Start, Tile, Visited, Walked
from pallas_kernels.pallas import tiling

_CHUNK_TOKENS = 128  # Enough to pay for reading the weights. More would only take memory.


class Given(NamedTuple):
    """For each token."""

    selections: tuple[selection.Given, ...]
    scale: Scale | None  # The divergence's.


class WeightSums(NamedTuple):
    """For each run of the walk, the kernel's columns summed with the softmax's terms, as attention sums its values.

    With a frozen kernel, that is all that the hidden states' gradient needs.
    """

    top: Float[Array, "runs tokens 1"]  # The terms were taken against this.
    sums: Float[Array, "runs tokens size"]


class Found(NamedTuple):
    """The results, for packed tokens."""

    selections: tuple[Selected, ...]
    divergence: Kl | Jsd | None
    saved: SavedLogits = ()
    weight_sums: WeightSums | None = None


class _KlPart(NamedTuple):
    q_top: jax.Array
    p_top: jax.Array
    sums: kl.Sums


class _Parts(NamedTuple):
    selections: list[selection.Part]
    divergence: _KlPart | list[Softmax] | None  # For JSD, q's and p's.


class _State(NamedTuple):
    picked: list[selection.Picked]
    top: jax.Array | None  # That of the `WeightSums`.


def walk(plan: Plan, job: Job, batch: Batch) -> Walked:
    given, saved, heads = vma.vary_alike((job.given, job.saved, batch.heads))
    return plan.kernels.walk(plan, job._replace(given=given, saved=saved), batch._replace(heads=heads))


def run(plan: Plan, batch: Batch, given: Given) -> Found:
    if plan.beta and not plan.scratch_bytes and plan.kernels.spare_bytes:
        return _jsd_by_chunks(plan, batch, given)
    return _passes(plan, batch, given)


def _passes(plan: Plan, batch: Batch, given: Given) -> Found:
    starts = [selection.start(plan, x) for x in given.selections]
    job = Job(
        "fused_loss_forward",
        functools.partial(_visit, plan),
        given,
        start=_State(starts, Start(LOWEST) if plan.averages_weights else None),  # type: ignore[arg-type]
        wanted=(Head(hidden=jnp.dtype(jnp.float32)),) if plan.averages_weights else (),
        saves_bytes=plan.scratch_bytes if plan.saves_logits or plan.beta else 0,
    )
    walked = walk(plan, job, batch)
    each = zip(given.selections, walked.parts.selections, walked.states.picked, strict=True)
    return Found(
        tuple(_selected(plan, *x) for x in each),
        _divergence(plan, batch, given.scale, walked) if len(plan.heads) == 2 else None,
        walked.saved if plan.saves_logits else (),
        WeightSums(walked.states.top, walked.gradients[0].hidden) if plan.averages_weights else None,
    )


def _visit(plan: Plan, tile: Tile, given: Given, state: _State) -> Visited:
    visits = [selection.visit(plan, tile, *x) for x in zip(given.selections, state.picked, strict=True)]
    of_divergence = _divergence_part(plan, tile, given.scale) if len(plan.heads) == 2 else None
    parts = _Parts([x.part for x in visits], of_divergence)
    picked = [x.picked for x in visits]
    if state.top is None:
        return Visited(parts, _State(picked, None))

    (visit,) = visits
    scale = given.selections[0].scale
    own_top = visit.part.others.top
    top = jnp.maximum(state.top, own_top)
    terms = projection.through_cap(plan.heads[0], tile.logits[0], visit.terms * softmax.exp(own_top - top, scale))
    return Visited(parts, _State(picked, top), dz=[terms], kept=softmax.exp(state.top - top, scale))


# Selections.


def _selected(plan: Plan, given: selection.Given, parts: selection.Part, picked: selection.Picked) -> Selected:
    over = softmax.last_axis_and(plan.class_axis)
    others = softmax.merge(parts.others, given.scale, over)
    total = over.sums(parts.total)
    if isinstance(picked, Ranking):
        best = _best_of_all_runs(plan, picked)
        return Selected(best.logits, others, total, best.indices)
    logits = picked.sum(0)  # Only one run, on one device, has met each class.
    return Selected(logits if plan.class_axis is None else lax.psum(logits, plan.class_axis), others, total)


def _best_of_all_runs(plan: Plan, rankings: Ranking) -> Ranking:
    """Runs and devices are in the order of their classes, so ties still go to the lowest."""

    def best(rankings: Ranking) -> Ranking:
        logits, indices = (jnp.concatenate(list(x[..., : plan.top_k]), axis=1) for x in rankings)
        if len(rankings.logits) == 1:
            return Ranking(logits, indices)
        top, places = lax.top_k(logits, plan.top_k)
        return Ranking(top, jnp.take_along_axis(indices, places, 1))

    own = best(rankings)
    if plan.class_axis is None:
        return own
    device = lax.axis_index(plan.class_axis)
    own = own._replace(indices=jnp.where(own.indices < 0, -1, own.indices + device * plan.classes))
    # Unlike a gather's, a sum's result is known to be the same on every device.
    is_own = jnp.arange(lax.axis_size(plan.class_axis), dtype=jnp.int32)[:, None, None] == device
    return best(lax.psum(jax.tree.map(lambda x: jnp.where(is_own, x, 0), own), plan.class_axis))


# The divergence.


def _divergence_part(plan: Plan, tile: Tile, scale: Scale | None) -> _KlPart | list[Softmax]:
    q_logits, p_logits = plan.q_and_p(*tile.logits)
    if plan.beta:
        return [softmax.of_tile(z, scale)[0] for z in (q_logits, p_logits)]
    q_top, p_top = (softmax.finite(LAST_AXIS.max(z)) for z in (q_logits, p_logits))
    # Each sampled class is weighed against the tile's one maximum, so it stands for all of the tile.
    sample = kl.Sample(q_logits[:, : tiling.LANES], p_logits[:, : tiling.LANES], classes=q_logits.shape[1])
    q_top, p_top = kl.centred(q_top, p_top, sample, scale, LAST_AXIS)
    terms = kl.terms(Frame.unnormalised(q_top, p_top, scale), q_logits, p_logits, plan.method)
    return _KlPart(q_top, p_top, LAST_AXIS.sums(terms))


def _divergence(plan: Plan, batch: Batch, scale: Scale | None, first_walk: Walked) -> Kl | Jsd:
    over = softmax.last_axis_and(plan.class_axis)
    ulps = plan.backend.ulps
    parts = first_walk.parts.divergence
    if isinstance(parts, _KlPart):
        return kl.merge(kl.unnormalised(*parts, ulps), scale, over, ulps)

    def visit(tile: Tile, frame: Frame, _: None) -> Visited:
        return Visited(LAST_AXIS.sums(jsd.terms(frame, *plan.q_and_p(*tile.logits), plan.method)))

    q, p = parts
    pair = Pair.merged(q, p, scale, over, ulps)
    job = Job("fused_jsd_forward", visit, jsd.frame_of(pair, scale, plan.beta), saved=first_walk.saved)
    return jsd.of_sums(pair, over.sums(walk(plan, job, batch).parts), plan.beta)


def _jsd_by_chunks(plan: Plan, batch: Batch, given: Given) -> Found:
    """Takes so few tokens at a time that all of their logits can be kept for the second pass."""
    token_bytes = 4 * len(plan.heads) * (plan.classes + plan.config.classes)
    height = plan.config.compute_tokens
    most = min(plan.kernels.spare_bytes // token_bytes, _CHUNK_TOKENS)
    while height % (2 * ROW_MULTIPLE) == 0 and height > most:
        height //= 2
    # One tile for the whole row saves copying the weights' tiles for each chunk, unless it would be converted whole.
    width = tiling.round_up(plan.classes, tiling.LANES) if plan.problem.is_plain_product else plan.config.classes
    config = one_tile(height, width)
    of_chunk = dataclasses.replace(
        plan,
        given_config=config,
        problem=plan.problem._replace(tokens=height),
        scratch_bytes=plan.kernels.spare_bytes,
        saves_logits=False,
    )

    def one_chunk(chunk: tuple[jax.Array, list[jax.Array], Given]) -> Found:
        positions, hiddens, given = chunk
        unmasked = height if isinstance(batch.unmasked, int) else jnp.clip(batch.unmasked - positions[0, 0], 0, height)
        return _passes(of_chunk, Batch(with_hidden(batch.heads, hiddens), unmasked), given)

    positions = jnp.arange(batch.tokens, dtype=jnp.int32)[:, None]
    return map_chunks(one_chunk, height, (positions, [head.hidden for head in batch.heads], given))
