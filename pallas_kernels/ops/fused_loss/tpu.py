"""The walk on a TPU: which kernels run, on which classes.

A forward pass is one kernel (`tpu_walk.py`). The gradients are two sums over different axes, which no one kernel can
both keep in VMEM. So a backward pass takes a slab of classes at a time. The walk leaves the slab's `dz` in HBM, and
ordinary products (`tpu_products.py`) turn that into the gradients. Where it pays, the walk itself adds the slab's share
to the hidden states' gradient.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import PyTree

from pallas_kernels.core import vma
from pallas_kernels.ops.fused_loss import tpu_config, tpu_product_config, tpu_products, tpu_walk
from pallas_kernels.ops.fused_loss.plan import Head, HeadOptions, Plan
from pallas_kernels.ops.fused_loss.tpu_blocks import Launch, Slab
from pallas_kernels.ops.fused_loss.walk import Batch, Job, Walked, classes_to_save, joined
from pallas_kernels.pallas import tiling


class _Range(NamedTuple):
    """Classes that take the same kernels."""

    start: int
    stop: int
    is_saved: bool


class _Slabs(NamedTuple):
    """The fields of some `Slab`s."""

    start: np.ndarray
    stop: np.ndarray
    steps: np.ndarray


class _Backward:
    """The backward pass over one range of classes."""

    def __init__(self, plan: Plan, is_saved: bool) -> None:
        config = plan.config
        self._plan = plan
        self._is_saved = is_saved
        self.pulls = is_saved or not tpu_config.pulls_apart(plan.problem)
        self._tokens = config.backward_tokens if self.pulls else config.tokens
        self._width = config.compute_classes if self.pulls else config.classes
        self._step_classes = self._width * _cores(plan)
        self.block_classes = tpu_product_config.block_classes(plan.problem, self._width, config.backward_classes)
        self.unit = math.lcm(self._step_classes, self.block_classes)  # A slab has a multiple of these classes.

    def _slabs(self, classes: _Range, fewest_steps: int) -> _Slabs:
        """Nearly equal slabs. They may be larger than asked for, so that no step has to idle."""
        units = pl.cdiv(classes.stop - classes.start, self.unit)
        count = pl.cdiv(units, max(self._plan.config.backward_classes // self.unit, 1))
        count = max(min(count, units // pl.cdiv(fewest_steps * self._step_classes, self.unit)), 1)
        edges = np.minimum(classes.start + np.arange(count + 1) * units // count * self.unit, classes.stop)
        steps = np.maximum(tiling.round_up(np.diff(edges), self._step_classes) // self._step_classes, fewest_steps)
        return _Slabs(*(x.astype(np.int32) for x in (edges[:-1], edges[1:], steps)))

    def run(self, job: Job, batch: Batch, classes: _Range, gradients: Sequence[Head]) -> Walked:
        plan = self._plan
        is_only_slab = classes.stop - classes.start == plan.classes and len(self._slabs(classes, 1).steps) == 1
        reads_totals = self.pulls and not is_only_slab and any(x.hidden is not None for x in gradients)
        pieces = math.gcd(self._tokens // tiling.SUBLANES, tpu_config.TOTAL_PIECES) if reads_totals else 0
        slabs = self._slabs(classes, fewest_steps=max(pieces, 1))
        slab_classes = tiling.round_up(int(slabs.steps.max()) * self._step_classes, self.unit)
        launch = Launch(
            tokens=self._tokens,
            width=self._width,
            most_steps=slab_classes // self._step_classes,
            is_ragged=bool(np.any(slabs.steps * self._step_classes != slabs.stop - slabs.start)),
            pulls=self.pulls,
            loads=self._is_saved,
            pieces=pieces,
        )

        def one_slab(gradients: list[Head], slab: Slab) -> tuple[list[Head], PyTree]:
            out = tpu_walk.run(plan, job, batch, launch, slab, [x.hidden for x in gradients] if pieces else None)
            added = []
            for n, (d_hidden, d_kernel, d_bias) in enumerate(gradients):
                operands = plan, n, batch, out.dz[n], slab, self.block_classes
                if d_hidden is not None:
                    d_hidden = out.hidden_sums[n] if self.pulls else tpu_products.hidden_gradient(*operands, d_hidden)
                if d_kernel is not None:
                    d_kernel = tpu_products.kernel_gradient(*operands, d_kernel)
                if d_bias is not None:
                    d_bias = lax.dynamic_update_slice_in_dim(d_bias, out.bias_sums[n], slab.start, axis=1)
                added.append(Head(d_hidden, d_kernel, d_bias))
            return added, out.states

        # A slab's sums for the bias run past its classes, with zeros.
        with_room = [
            x if x.bias is None else x._replace(bias=jnp.pad(x.bias, ((0, 0), (0, slab_classes)))) for x in gradients
        ]
        added, states = lax.scan(
            one_slab, vma.vary_over(with_room, vma.varying_axes(batch)), Slab(*map(jnp.asarray, slabs))
        )
        without_room = (x if x.bias is None else x._replace(bias=x.bias[:, :-slab_classes]) for x in added)
        return Walked(None, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), states), (), tuple(without_room))


def walk(plan: Plan, job: Job, batch: Batch) -> Walked:
    """Saved classes take other kernels than the rest."""
    backward = {is_saved: _Backward(plan, is_saved) for is_saved in (True, False)}
    step_classes = plan.config.classes * _cores(plan)
    multiple = math.lcm(step_classes, *(x.unit for x in backward.values()))  # Every kernel can begin and end there.
    to_save = classes_to_save(job, batch, tiling.round_up(plan.classes, step_classes), multiple)
    boundary = min(to_save or job.saved_classes, plan.classes)
    ranges = [x for x in (_Range(0, boundary, True), _Range(boundary, plan.classes, False)) if x.start < x.stop]
    if not job.is_backward:
        return joined([_forward(plan, job, batch, x, saves=to_save > 0) for x in ranges])

    first, last = backward[ranges[0].is_saved], backward[ranges[-1].is_saved]
    gradients: Sequence[Head] = _blank_gradients(plan, job, batch, first.pulls, last.block_classes)
    walks = []
    for classes in ranges:
        walks.append(backward[classes.is_saved].run(job, batch, classes, gradients))
        gradients = walks[-1].gradients
    return joined(walks)


def _cores(plan: Plan) -> int:
    return plan.backend.chip.info.num_cores


def _forward(plan: Plan, job: Job, batch: Batch, classes: _Range, saves: bool) -> Walked:
    config = plan.config
    pulls = bool(job.wanted)
    width = config.compute_classes if pulls and not plan.problem.is_invariant else config.classes
    steps = pl.cdiv(classes.stop - classes.start, width * _cores(plan))
    launch = Launch(
        tokens=config.backward_tokens if pulls else config.tokens,
        width=width,
        most_steps=steps,
        is_ragged=steps * width * _cores(plan) != classes.stop - classes.start,
        loads=classes.is_saved and not saves,
        saves=classes.is_saved and saves,
    )
    out = tpu_walk.run(plan, job, batch, launch, Slab(classes.start, classes.stop, steps), totals=None)
    return Walked(out.parts, out.states, out.saved, tuple(Head(hidden=x) for x in out.hidden_sums))


def _blank_gradients(plan: Plan, job: Job, batch: Batch, is_pulled: bool, block_classes: int) -> list[Head]:
    """What the slabs write to. Zeroing a kernel's gradient would take a few percent of the pass, so that is avoided."""

    def blank(options: HeadOptions, head: Head, dtypes: Head) -> Head:
        hidden = kernel = bias = None
        if dtypes.hidden is not None:
            rows = tiling.round_up(batch.tokens, plan.config.backward_tokens)
            leading = (_cores(plan), rows) if is_pulled else (1, batch.tokens)
            hidden = lax.empty((*leading, head.hidden.shape[1]), jnp.float32)
        if dtypes.kernel is not None:
            is_all_written = head.kernel.shape[options.class_dimension] <= tiling.round_up(plan.classes, block_classes)
            kernel = (lax.empty if is_all_written else jnp.zeros)(head.kernel.shape, dtypes.kernel)
        if dtypes.bias is not None:
            bias = jnp.zeros(head.bias.shape, jnp.float32)
        return Head(hidden, kernel, bias)

    return list(map(blank, plan.heads, batch.heads, job.wanted))
