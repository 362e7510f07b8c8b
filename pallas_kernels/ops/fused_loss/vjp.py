"""The differentiable `Summary` of the logits, from which every fused loss is built."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core import autodiff, vma
from pallas_kernels.numerics import softmax
from pallas_kernels.numerics.softmax import Scale
from pallas_kernels.ops.fused_loss import backward, forward, selection, tangent
from pallas_kernels.ops.fused_loss.forward import Found, Given, WeightSums
from pallas_kernels.ops.fused_loss.packing import Packing
from pallas_kernels.ops.fused_loss.plan import Head, Operands, Plan, Selected, Selection, Summary, with_hidden
from pallas_kernels.ops.fused_loss.walk import Batch

_HARMLESS = 1  # As a maximum, a sum or a logit, this gives a masked token no NaN.
_HUGE = 1e30


class _Packed:
    """The operands, with the unmasked tokens first. The hidden states are small, but the weights are never copied."""

    def __init__(self, plan: Plan, operands: Operands) -> None:
        self._plan = plan
        self._operands = operands
        self.packing = Packing(operands.where, len(operands.heads[0].hidden), plan.config.compute_tokens)
        self.batch = Batch(self.heads(operands.heads), self.packing.count)

    def heads(self, heads: Sequence[Head]) -> list[Head]:
        is_cast = self._plan.policy.dot == "bf16"
        hiddens = [x.hidden.astype(jnp.bfloat16) if is_cast else x.hidden for x in heads]
        return with_hidden(heads, self.packing.pack(hiddens))

    def given(self, found: Found | None = None) -> Given:
        """Once a top k has been `found`, its classes count as listed."""
        selections = []
        for i, (indices, inverse_temperature) in enumerate(self._operands.selections):
            if indices is not None:
                indices = self.packing.pack(indices, blank=-1)
            elif found is not None:
                indices = self.packing.refill(found.selections[i].indices, blank=-1)
            selections.append(selection.Given(self._own(indices), self._scale(inverse_temperature)))
        return Given(tuple(selections), self._scale(self._operands.inverse_temperature))

    def refilled(self, found: Found) -> Found:
        """The rows that the forward pass skipped may hold anything, and this pass may have other tiles."""
        selections, divergence = self.packing.refill((found.selections, found.divergence), _HARMLESS)

        def above_every_logit(x: Selected) -> Selected:
            """A blank token's logits are the bias. Its terms are multiplied by 0, so they must not overflow."""
            return x._replace(others=x.others._replace(top=self.packing.refill(x.others.top, _HUGE)))

        return found._replace(selections=tuple(map(above_every_logit, selections)), divergence=divergence)

    def _own(self, indices: jax.Array | None) -> jax.Array | None:
        """Counted from this device's first class, or −1 if another has the class."""
        if indices is None or self._plan.class_axis is None:
            return indices
        own = indices - lax.axis_index(self._plan.class_axis) * self._plan.classes
        return jnp.where((own >= 0) & (own < self._plan.classes), own, -1)

    def _scale(self, x: jax.Array | None) -> Scale | None:
        return Scale.of(None if x is None else jnp.broadcast_to(x, (self.batch.tokens, 1)), self._plan.backend.ulps)


def _inverse_temperatures(operands: Operands) -> list[jax.Array | None]:
    """Of each selection, and last of the divergence."""
    return [*(x.inverse_temperature for x in operands.selections), operands.inverse_temperature]


def _wants_only_hidden(dtypes: Operands) -> bool:
    return len(jax.tree.leaves(dtypes)) == 1 and dtypes.heads[0].hidden is not None


def _with_room_for(plan: Plan, dtypes: Operands) -> Plan:
    """A teacher's gradients need other tiles."""
    if not jax.tree.leaves(dtypes.heads[1:]):
        return plan
    return dataclasses.replace(plan, problem=plan.problem._replace(trained=2))


def _specialise(plan: Plan, dtypes: Operands) -> Plan:
    """Lets the forward pass do what it can for the gradients that are wanted."""
    is_plain = len(plan.heads) == 1 and plan.problem.lists == (1,) and not plan.top_k
    if is_plain and _wants_only_hidden(dtypes) and not (plan.with_moment or plan.with_total):
        return dataclasses.replace(plan, averages_weights=True)
    return dataclasses.replace(_with_room_for(plan, dtypes), saves_logits=plan.scratch_bytes > 0)


def _forward(plan: Plan, operands: Operands) -> tuple[Summary, Found]:
    packed = _Packed(plan, operands)
    found = forward.run(plan, packed.batch, packed.given())
    summary = Summary(found.selections, None if found.divergence is None else found.divergence.value)
    # The residuals have one structure, whatever the plan. What it did not make is empty.
    empty = jnp.zeros((0, 0), jnp.float32)
    residuals = found._replace(
        saved=found.saved or (empty,) * len(plan.heads), weight_sums=found.weight_sums or WeightSums(empty, empty)
    )
    return packed.packing.unpack(summary, _HARMLESS), residuals


def _with_zeros(cotangent: Selected, found: Selected) -> Selected | None:
    """A selection's cotangent, with zeros for the terms that every gradient has; or None if it has none at all."""
    cotangent = Selected(cotangent.logits, cotangent.others._replace(top=None), cotangent.total)  # type: ignore[arg-type]
    if not jax.tree.leaves(cotangent):
        return None
    logits, of_sum = autodiff.with_zeros((cotangent.logits, cotangent.others.sum), (found.logits, found.others.sum))
    return cotangent._replace(logits=logits, others=cotangent.others._replace(sum=of_sum))


def _backward(plan: Plan, operands: Operands, found: Found, cotangent: Summary, dtypes: Operands) -> Operands:
    # Under an enclosing derivative, the forward pass has prepared for other gradients. Its saved logits may then not
    # end where a tile does.
    forward_plan, plan = plan, _with_room_for(plan, dtypes)
    has_saved_logits = found.saved[0].size > 0 and plan == forward_plan
    packed = _Packed(plan, operands)
    found = packed.refilled(found)._replace(saved=found.saved if has_saved_logits else ())
    given = packed.given(found)
    cotangent = packed.packing.pack(cotangent)
    cotangent = cotangent._replace(selections=tuple(map(_with_zeros, cotangent.selections, found.selections)))  # type: ignore[arg-type]
    weights = backward.Weights.of(plan, given, found, cotangent)

    if plan.averages_weights and _wants_only_hidden(dtypes) and weights.selections[0] is not None:
        d_hidden = backward.from_weight_sums(plan, operands.heads[0], found, weights.selections[0])
        heads, totals = backward.Gradients((Head(hidden=d_hidden),), [None, None])
    else:
        wanted_scales = [x is not None for x in _inverse_temperatures(dtypes)]
        heads, totals = backward.by_walking(plan, packed.batch, found, weights, dtypes.heads, wanted_scales)

    def scale_gradient(total: jax.Array | None, inverse_temperature: jax.Array | None) -> jax.Array | None:
        if total is None or inverse_temperature is None:
            return None
        return softmax.scale_gradient(packed.packing.refill(total, 0).sum(), inverse_temperature)

    def unpacked(gradient: Head, dtype: Head) -> Head:
        if gradient.hidden is None:
            return gradient
        return gradient._replace(hidden=packed.packing.unpack(gradient.hidden.astype(dtype.hidden)))

    *of_selections, of_divergence = map(scale_gradient, totals, _inverse_temperatures(operands))
    selections = tuple(Selection(None, x) for x in of_selections)
    return Operands(tuple(map(unpacked, heads, dtypes.heads)), None, selections, of_divergence)


def _tangent(plan: Plan, operands: Operands, found: Found, tangents: Operands) -> Summary:
    packed = _Packed(plan, operands)
    found = packed.refilled(found)
    of_heads = packed.heads(autodiff.with_zeros(tangents.heads, operands.heads))
    arguments = packed.batch.heads, of_heads, _inverse_temperatures(tangents), packed.given(found), found
    return packed.packing.unpack(tangent.run(plan, *vma.vary_alike(arguments)))


_RULES = autodiff.Rules(_forward, _backward, _tangent, _specialise)


def summarise(plan: Plan, operands: Operands) -> Summary:
    summary = autodiff.apply(_RULES, plan, operands)

    def finished(x: Selected) -> Selected:
        own = vma.after_hidden_psum(x._replace(indices=None), plan.class_axis)
        return own._replace(others=own.others._replace(top=lax.stop_gradient(x.others.top)), indices=x.indices)

    return Summary(tuple(map(finished, summary.selections)), vma.after_hidden_psum(summary.divergence, plan.class_axis))
