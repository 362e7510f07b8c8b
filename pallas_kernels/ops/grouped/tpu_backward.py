"""The TPU kernel for the gradients of the weights and the bias at any sizes, on Pallas's own pipeline.

The grid is (cores, tiles_n, tiles_k, steps). The last axis walks a `TileSchedule` with one entry for each (group, row
tile) pair, as in `tpu_forward.py`, and tiles of x [tm, tk] and d_out [tm, tn] stream through VMEM.

A group's entries are consecutive, so its float32 sums stay in VMEM across them (`tpu_sums.py`). An empty group has one
entry with no rows, which writes its zeros.

Two cores share the n or k tiles if there is an even number of either. Otherwise the first axis has length 2, the
schedule is cut between two groups, and the core with fewer entries idles on its last.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.grouped.config import dkernel_slice_rows
from pallas_kernels.ops.grouped.groups import Groups, TileSchedule, schedule_every_group
from pallas_kernels.ops.grouped.plan import ParameterGradients, Plan
from pallas_kernels.ops.grouped.tpu_sums import Sums
from pallas_kernels.pallas import spans, tiling
from pallas_kernels.pallas.copies import ROW_ALIGNMENT, align_down, aligned
from pallas_kernels.pallas.launch import launch
from pallas_kernels.pallas.tiling import LANES

BlockIndex = tuple[Index, ...]


def _kernel(
    plan: Plan,
    schedule: TileSchedule,
    x_ref: Ref,  # [tm, tk], or None if dkernel is not wanted, as is `dkernel_ref`.
    d_out_ref: Ref,  # [tm, tn]
    dkernel_ref: Ref,  # [tk, tn]
    dbias_ref: Ref,  # float32 [1, tn], or None if dbias is not wanted.
    acc_ref: Ref = None,  # float32 [tk, tn], unless `dkernel_ref` is float32.
) -> None:
    """One entry of the schedule, for one n tile and one k tile."""
    tm = d_out_ref.shape[0]
    entry, is_active = schedule.entry_at(core=pl.program_id(0), step=pl.program_id(3))
    row_start = schedule.row_start[entry]
    row_end = schedule.row_end[entry]
    starts_group = (entry == 0) | (schedule.group[jnp.maximum(entry - 1, 0)] != schedule.group[entry])
    sums = Sums(dkernel_ref, acc_ref, dbias_ref)
    top = align_down(row_start)

    def add_slice(from_top: pl.Slice) -> None:
        new_rows_start = top + from_top.start
        # A slice that would overhang the tile moves up. The rows that it then repeats have been added already.
        rows = pl.ds(aligned(jnp.minimum(new_rows_start, tm - from_top.size)), from_top.size)
        own = jnp.maximum(row_start, new_rows_start), jnp.minimum(row_end, new_rows_start + from_top.size)
        sums.add(plan.policy, x_ref, d_out_ref, rows, own, is_first=starts_group & (from_top.start == 0))  # type: ignore[arg-type]

    has_rows = row_end > row_start
    heights = dkernel_slice_rows(tm, plan.policy, plan.backend.chip)
    spans.for_each_slice(jnp.where(is_active & has_rows, row_end - top, 0), heights, add_slice)
    pl.when(is_active & ~has_rows)(lambda: sums.fill(schedule.fill_value()))


def _block_spec(
    shape: tuple[int | None, ...], block_index: Callable[[TileSchedule, Index, Index, Index], BlockIndex]
) -> pl.BlockSpec:
    def index_map(core: Index, n_i: Index, k_i: Index, step: Index, schedule: TileSchedule) -> BlockIndex:
        entry, _ = schedule.entry_at(core, step)
        return block_index(schedule, entry, n_i, k_i)

    return pl.BlockSpec(shape, index_map)


def _x_index(schedule: TileSchedule, entry: Index, n_i: Index, k_i: Index) -> BlockIndex:
    return schedule.m_tile[entry], k_i


def _d_out_index(schedule: TileSchedule, entry: Index, n_i: Index, k_i: Index) -> BlockIndex:
    return schedule.m_tile[entry], n_i


def _dkernel_index(schedule: TileSchedule, entry: Index, n_i: Index, k_i: Index) -> BlockIndex:
    return schedule.group[entry], k_i, n_i


def _dbias_index(schedule: TileSchedule, entry: Index, n_i: Index, k_i: Index) -> BlockIndex:
    return k_i, schedule.group[entry], jnp.int32(0), n_i


def parameter_gradients(
    x: Float[Array, "m k"] | None,
    d_out: Float[Array, "m n"],
    groups: Groups,
    plan: Plan,
    dkernel_dtype: DTypeLike | None,
    wants_dbias: bool,
) -> ParameterGradients:
    """Launches the kernel. `implementations.ParameterGradientsFunction` describes the arguments."""
    config = plan.config
    wants_dkernel = x is not None
    m, n = d_out.shape
    k = 1 if x is None else x.shape[1]
    tm = min(config.dkernel_m, tiling.round_up(m, ROW_ALIGNMENT))
    tk = min(config.dkernel_k, tiling.round_up(k, LANES) if k > LANES else k)
    tn = min(config.dkernel_n, n)
    tiles_k = pl.cdiv(k, tk)
    tiles_n = pl.cdiv(n, tn)

    cores_share_groups = groups.num_groups > 1 and tiles_n % 2 == 1 and tiles_k % 2 == 1
    cores = plan.backend.chip.info.num_cores if cores_share_groups else 1
    schedule = schedule_every_group(groups, m, tm, cores)

    out_shapes = (
        jax.ShapeDtypeStruct((groups.num_groups, k, n), dkernel_dtype) if wants_dkernel else None,
        # Every k tile writes its own copy of dbias, so that no two share an output block.
        jax.ShapeDtypeStruct((tiles_k, groups.num_groups, 1, n), jnp.float32) if wants_dbias else None,
    )
    dkernel, dbias_copies = launch(
        functools.partial(_kernel, plan),
        (x, d_out),
        out_shapes,
        name="grouped_dkernel",
        backend=plan.backend,
        grid=(cores, tiles_n, tiles_k, schedule.num_steps()),
        semantics=("parallel", "parallel", "parallel", "arbitrary"),
        in_specs=(
            _block_spec((tm, tk), _x_index) if wants_dkernel else None,
            _block_spec((tm, tn), _d_out_index),
        ),
        out_specs=(
            _block_spec((None, tk, tn), _dkernel_index) if wants_dkernel else None,
            _block_spec((None, None, 1, tn), _dbias_index) if wants_dbias else None,
        ),
        tables=schedule,
        scratch=[pltpu.VMEM((tk, tn), jnp.float32)] if wants_dkernel and dkernel_dtype != jnp.float32 else [],
        cost=pl.CostEstimate(
            flops=2 * m * k * n, transcendentals=0, bytes_accessed=tiling.nbytes(x, d_out, out_shapes)
        ),
    )
    return ParameterGradients(dkernel, dbias_copies[0] if wants_dbias else None)
