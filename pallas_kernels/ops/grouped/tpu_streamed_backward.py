"""The streaming TPU kernel for the gradients of the weights and the bias, for blocks that divide them.

The grid has one step for each core, and the kernel makes its own copies, for the reasons in `pallas/chain.py`:

    for each block of dkernel [tk, tn]
      for each span of a group's rows (`pallas/spans.py`)     its columns of x and d_out come through a ring of buffers
        for each slice of the span                            adds to the float32 sums

A group's last span starts the copy of its block, which has a ring too. Two cores share the groups, or if there is only
one, the blocks.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.grouped import tpu_backward
from pallas_kernels.ops.grouped.config import dkernel_live_bytes, dkernel_slice_rows
from pallas_kernels.ops.grouped.groups import Groups
from pallas_kernels.ops.grouped.plan import ParameterGradients, Plan
from pallas_kernels.ops.grouped.tpu_sums import Sums
from pallas_kernels.pallas import spans, tiling
from pallas_kernels.pallas.copies import ROW_ALIGNMENT, Action, align_down, align_up, copy, copy_rows, slot_of
from pallas_kernels.pallas.launch import in_space, launch
from pallas_kernels.pallas.loops import loop, tile_slice
from pallas_kernels.pallas.spans import Spans
from pallas_kernels.pallas.tiling import LANES

_MOST_DEPTH = 8


class _Table(NamedTuple):
    spans: Spans  # Each group is one run.
    fill: Ref


class _Scratch(NamedTuple):
    """The first axis of all but the accumulator counts the slots of a ring."""

    x: Ref
    d_out: Ref
    read_semaphores: Ref
    sums: Sums
    write_semaphores: Ref


def _kernel(
    plan: Plan,
    heights: tuple[int, ...],
    block_shares: int,
    table: _Table,
    x_ref: Ref,
    d_out_ref: Ref,
    out: ParameterGradients,
    scratch: _Scratch,
) -> None:
    depth, _, tk = scratch.x.shape
    tn = scratch.d_out.shape[2]
    write_depth = scratch.write_semaphores.shape[0]
    tiles_k = x_ref.shape[1] // tk
    blocks = tiles_k * (d_out_ref.shape[1] // tn) // block_shares
    share = pl.program_id(0) if block_shares == 1 else jnp.int32(0)
    first_block = (pl.program_id(0) - share) * blocks
    first_span, first_group = table.spans.bounds[share], table.spans.run_bounds[share]
    num_spans = table.spans.bounds[share + 1] - first_span
    num_groups = table.spans.run_bounds[share + 1] - first_group

    def place(block: jax.Array) -> tuple[jax.Array, pl.Slice, pl.Slice]:
        k_tile = slot_of(first_block + block, tiles_k)
        return k_tile, tile_slice(k_tile, tk), tile_slice(lax.div(first_block + block, jnp.int32(tiles_k)), tn)

    def read(action: Action, step: Index) -> None:
        """A step is one span for one block."""

        @pl.when(step < blocks * num_spans)
        def if_there_is_one() -> None:
            span = first_span + lax.rem(step, num_spans)
            _, k, n = place(lax.div(step, num_spans))
            start, stop = table.spans.row_start[span], table.spans.row_stop[span]
            top = align_down(start)
            rows = jnp.where(stop > start, align_up(stop) - top, 0)
            slot = slot_of(step, depth)
            semaphore = scratch.read_semaphores.at[slot]
            for source, ring in ((x_ref.at[:, k], scratch.x), (d_out_ref.at[:, n], scratch.d_out)):
                copy_rows(action, source, ring.at[slot], semaphore, plan.backend, rows=rows, source_row=top)

    def sums_of(result: Index) -> Sums:
        """A result is one group's block."""
        dkernel, accumulator, dbias = scratch.sums
        slot = slot_of(result, write_depth)
        return Sums(dkernel.at[slot], accumulator, None if dbias is None else dbias.at[slot])  # type: ignore[union-attr]

    def write(action: Action, result: jax.Array) -> None:
        @pl.when(result >= 0)
        def if_there_is_one() -> None:
            group = first_group + lax.rem(result, num_groups)
            k_tile, k, n = place(lax.div(result, num_groups))
            sums, semaphore = sums_of(result), scratch.write_semaphores.at[slot_of(result, write_depth)]
            copy(action, sums.dkernel, out.dkernel.at[group, k, n], semaphore)  # type: ignore[union-attr]
            if out.dbias is not None:
                pl.when(k_tile == 0)(lambda: copy(action, sums.dbias, out.dbias.at[group, :, n], semaphore))  # type: ignore[union-attr]

    def one_step(step: jax.Array) -> None:
        read("start", step + depth - 1)
        read("wait", step)
        span = first_span + lax.rem(step, num_spans)
        group = table.spans.group[span]
        result = lax.div(step, num_spans) * num_groups + group - first_group
        last_span = first_span + num_spans - 1
        starts_group = (span == first_span) | (table.spans.group[jnp.maximum(span - 1, 0)] != group)
        ends_group = (span == last_span) | (table.spans.group[jnp.minimum(span + 1, last_span)] != group)
        pl.when(starts_group)(lambda: write("wait", result - write_depth))  # That result had the same buffer.

        start, stop = table.spans.row_start[span], table.spans.row_stop[span]
        top = align_down(start)
        sums, slot = sums_of(result), slot_of(step, depth)

        def add_slice(rows: pl.Slice) -> None:
            is_first = starts_group & (rows.start == 0)
            sums.add(plan.policy, scratch.x.at[slot], scratch.d_out.at[slot], rows, (start - top, stop - top), is_first)

        spans.for_each_slice(jnp.where(stop > start, stop - top, 0), heights, add_slice)
        pl.when(stop == start)(lambda: sums.fill(table.fill[0]))
        pl.when(ends_group)(lambda: write("start", result))

    loop(depth - 1, functools.partial(read, "start"))
    loop(blocks * num_spans, one_step)
    loop(blocks * num_groups, functools.partial(write, "wait"), start=blocks * num_groups - write_depth)


def parameter_gradients(
    x: Float[Array, "m k"] | None,
    d_out: Float[Array, "m n"],
    groups: Groups,
    plan: Plan,
    dkernel_dtype: DTypeLike | None,
    wants_dbias: bool,
) -> ParameterGradients:
    """Streams if it can. `implementations.ParameterGradientsFunction` describes the arguments."""
    config, chip = plan.config, plan.backend.chip
    m, n = d_out.shape
    k = 1 if x is None else x.shape[1]
    tk, tn = min(config.dkernel_k, k), min(config.dkernel_n, n)
    if x is None or k % LANES or n % LANES or k % tk or n % tn:
        return tpu_backward.parameter_gradients(x, d_out, groups, plan, dkernel_dtype, wants_dbias)

    m = tiling.round_up(m, ROW_ALIGNMENT)
    heights = dkernel_slice_rows(min(config.dkernel_m, m), plan.policy, chip)
    rows = tiling.round_up(min(config.dkernel_m, m), heights[-1])
    blocks = (k // tk) * (n // tn)
    block_shares = chip.info.num_cores if groups.num_groups < 4 and blocks % 2 == 0 else 1
    table = spans.of_groups(groups.offsets, m, rows, heights[-1], chip, chip.info.num_cores // block_shares)

    is_float32 = jnp.dtype(dkernel_dtype) == jnp.float32
    read_bytes = rows * (tk * x.dtype.itemsize + tn * d_out.dtype.itemsize)
    write_bytes = tk * tn * jnp.dtype(dkernel_dtype).itemsize
    room = chip.vmem_budget - dkernel_live_bytes(plan.policy) - (0 if is_float32 else 4 * tk * tn)
    depth = min(max(room // (read_bytes + write_bytes), 2), _MOST_DEPTH)
    write_depth = min(max((room - depth * read_bytes) // write_bytes, 2), _MOST_DEPTH)
    scratch = _Scratch(
        x=pltpu.VMEM((depth, rows, tk), x.dtype),
        d_out=pltpu.VMEM((depth, rows, tn), d_out.dtype),
        read_semaphores=pltpu.SemaphoreType.DMA((depth,)),
        sums=Sums(
            dkernel=pltpu.VMEM((write_depth, tk, tn), dkernel_dtype),  # type: ignore[arg-type]
            accumulator=None if is_float32 else pltpu.VMEM((tk, tn), jnp.float32),
            dbias=pltpu.VMEM((write_depth, 1, tn), jnp.float32) if wants_dbias else None,
        ),
        write_semaphores=pltpu.SemaphoreType.DMA((write_depth,)),
    )
    inputs = [tiling.padded(x, m, k), tiling.padded(d_out, m, n)]
    shapes = (
        jax.ShapeDtypeStruct((groups.num_groups, k, n), dkernel_dtype),
        jax.ShapeDtypeStruct((groups.num_groups, 1, n), jnp.float32) if wants_dbias else None,
    )
    outputs = [ParameterGradients(*shapes)]  # type: ignore[arg-type]
    (gradients,) = launch(
        functools.partial(_kernel, plan, heights, block_shares),
        inputs,
        outputs,
        name="grouped_dkernel",
        backend=plan.backend,
        grid=(chip.info.num_cores,),
        semantics=("parallel",),
        in_specs=in_space(pl.ANY, inputs),
        out_specs=in_space(pl.ANY, outputs),
        tables=_Table(table, groups.fill_value()[None]),
        scratch=[scratch],
        cost=pl.CostEstimate(flops=2 * m * k * n, transcendentals=0, bytes_accessed=tiling.nbytes(inputs, outputs)),
    )
    return gradients
