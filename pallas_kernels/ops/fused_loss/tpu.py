"""The walk on a TPU: which kernels run, on which classes.

A forward pass is one kernel (`tpu_walk.py`). The gradients are two sums over different axes, which no one kernel can
both keep in VMEM at a large hidden size. So a backward pass takes a slab of classes at a time. The same kernel makes the
slab's `dz`, adds its share to the hidden states' gradient, and leaves `dz` in HBM. An ordinary product
(`tpu_kernel_gradient.py`) then turns that into the slab's columns of the kernel's gradient.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.core import vma
from pallas_kernels.ops.fused_loss import tpu_config, tpu_kernel_gradient, tpu_walk
from pallas_kernels.ops.fused_loss.plan import Head, HeadOptions, Plan
from pallas_kernels.ops.fused_loss.tpu_walk import Launch, Slab
from pallas_kernels.ops.fused_loss.walk import Batch, Job, Walked, classes_to_save, joined
from pallas_kernels.pallas import tiling


def walk(plan: Plan, job: Job, batch: Batch) -> Walked:
    """Saved classes take other kernels than the rest."""
    config = plan.config
    # Wherever the saved classes end, a tile of each pass and a block of the kernel's gradient must end too.
    multiple = math.lcm(config.classes * _cores(plan), _unit(plan))
    all_classes = tiling.round_up(plan.classes, config.classes * _cores(plan))
    to_save = classes_to_save(job, batch, all_classes, multiple)
    boundary = min(to_save or job.saved_classes, plan.classes)
    ranges = [x for x in ((0, boundary, True), (boundary, plan.classes, False)) if x[0] < x[1]]

    if not job.is_backward:
        return joined([_forward(plan, job, batch, *x, saves=to_save > 0) for x in ranges])
    walks: list[Walked] = []
    for start, stop, is_saved in ranges:
        earlier = walks[-1].gradients if walks else None
        walks.append(_backward(plan, job, batch, start, stop, is_saved, earlier))
    return joined(walks)


def _cores(plan: Plan) -> int:
    return plan.backend.chip.info.num_cores


def _unit(plan: Plan) -> int:
    """The classes that a slab has a multiple of."""
    config = plan.config
    return math.lcm(config.compute_classes * _cores(plan), tpu_config.kernel_gradient_width(plan.problem, config))


def _forward(plan: Plan, job: Job, batch: Batch, start: int, stop: int, is_saved: bool, saves: bool) -> Walked:
    config = plan.config
    steps = pl.cdiv(stop - start, config.classes * _cores(plan))
    launch = Launch(
        tokens=config.backward_tokens if job.wanted else config.tokens,
        width=config.classes,
        most_steps=steps,
        is_ragged=steps * config.classes * _cores(plan) != stop - start,
        loads=is_saved and not saves,
        saves=is_saved and saves,
    )
    out = tpu_walk.run(plan, job, batch, launch, Slab(start, stop, steps), totals=None)
    return Walked(out.parts, out.states, out.saved, tuple(Head(hidden=x) for x in out.hidden_sums))


def _slabs(plan: Plan, start: int, stop: int, fewest_steps: int) -> Slab:
    """Nearly equal slabs that cover these classes, as arrays."""
    width = plan.config.compute_classes
    unit = _unit(plan)
    units = pl.cdiv(stop - start, unit)
    count = pl.cdiv(units, max(plan.config.backward_classes // unit, 1))
    count = max(min(count, units * unit // (max(fewest_steps, 1) * width * _cores(plan))), 1)  # No step should idle.
    edges = np.minimum(start + np.arange(count + 1, dtype=np.int32) * units // count * unit, stop)
    steps = np.maximum(-(-np.diff(edges) // (width * _cores(plan))), fewest_steps)
    return Slab(edges[:-1], edges[1:], steps)


def _backward(
    plan: Plan, job: Job, batch: Batch, start: int, stop: int, is_saved: bool, earlier: Sequence[Head] | None
) -> Walked:
    config = plan.config
    step_classes = config.compute_classes * _cores(plan)
    is_only_slab = earlier is None and stop == plan.classes and len(_slabs(plan, start, stop, 1).steps) == 1
    pieces = 0 if is_only_slab else math.gcd(config.backward_tokens // tiling.SUBLANES, tpu_config.TOTAL_PIECES)
    slabs = _slabs(plan, start, stop, fewest_steps=pieces)
    launch = Launch(
        tokens=config.backward_tokens,
        width=config.compute_classes,
        most_steps=tiling.round_up(int(np.max(slabs.steps)) * step_classes, _unit(plan))
        // step_classes,
        is_ragged=bool(np.any(slabs.steps * step_classes != slabs.stop - slabs.start)),
        loads=is_saved,
        pieces=pieces,
    )
    slab_classes = launch.most_steps * step_classes

    def one_slab(gradients: Sequence[Head], slab: Slab) -> tuple[Sequence[Head], jax.Array]:
        out = tpu_walk.run(plan, job, batch, launch, slab, [x.hidden for x in gradients] if pieces else None)
        added = []
        for n, (_, d_kernel, d_bias) in enumerate(gradients):
            if d_kernel is not None:
                d_kernel = tpu_kernel_gradient.run(plan, n, batch, out.dz[n], slab, into=d_kernel)
            if d_bias is not None:
                d_bias = lax.dynamic_update_slice_in_dim(d_bias, out.bias_sums[n], slab.start, axis=1)
            added.append(Head(out.hidden_sums[n], d_kernel, d_bias))
        return added, out.states

    def blank(options: HeadOptions, head: Head, dtypes: Head) -> Head:
        hidden = kernel = bias = None
        if dtypes.hidden is not None:
            shape = _cores(plan), tiling.round_up(batch.tokens, launch.tokens), head.hidden.shape[1]
            hidden = jnp.zeros(shape, jnp.float32)
        if dtypes.kernel is not None:
            written = tiling.round_up(plan.classes, tpu_config.kernel_gradient_width(plan.problem, config))
            has_more_padding = head.kernel.shape[options.class_dimension] > written
            kernel = (jnp.zeros if has_more_padding else lax.empty)(head.kernel.shape, dtypes.kernel)
        if dtypes.bias is not None:
            bias = jnp.zeros(head.bias.shape, jnp.float32)
        return Head(hidden, kernel, bias)

    def with_room(x: Head) -> Head:
        """A slab's sums for the bias run past its classes, with zeros."""
        return x if x.bias is None else x._replace(bias=jnp.pad(x.bias, ((0, 0), (0, slab_classes))))

    def without_room(x: Head) -> Head:
        return x if x.bias is None else x._replace(bias=x.bias[:, :-slab_classes])

    gradients = earlier or list(map(blank, plan.heads, batch.heads, job.wanted))
    start_carry = vma.vary_over(list(map(with_room, gradients)), vma.varying_axes(batch))
    gradients, states = lax.scan(one_slab, start_carry, jax.tree.map(np.int32, slabs))
    states = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), states)
    return Walked(None, states, (), tuple(map(without_room, gradients)))
