"""The TPU kernel for rows times their group's weights: the output, and with the weights transposed, dx.

It runs on Pallas's own pipeline, which takes any sizes. Where it can, `tpu_streamed.py` takes over.

The grid is (cores, tiles_n, steps, tiles_k), and the last axis runs fastest. A tile is `tm` rows of x, `tk` of the
contraction and `tn` columns; `tiles_k` and `tiles_n` count them.

Schedule. A tile of `tm` rows may hold several groups, and a group may span several tiles. So the third axis walks a
`TileSchedule`, which has one entry for each (group, row tile) pair; `groups.py` has a worked example. An entry
multiplies its tile of x by its group's weights, and stores only that group's rows. The entries of one tile are
consecutive, so its output block stays in VMEM until they have filled it in. An empty group has no entry.

VMEM. There are two buffers each of x [tm, tk], the weights [tk, tn] and the output [tm, tn]. Pallas copies a block only
when its index changes, so if tk is all of k, a group's weights are fetched once however many tiles it spans.

Slices. Tiles are tall so that copies are large, but only the slices of `compute_m` rows that hold the entry's rows are
multiplied. A tile that several groups share therefore costs little more than one that they do not. Each slice goes
through the columns in chunks, which keeps the code small.

Partial sums. If tiles_k > 1, each slice's float32 sum waits in `partial_ref` from one k tile to the next. The last
k tile adds its part, applies the scales and the bias, and stores. Every slice has the same shape, so a row's bits never
depend on the other rows.

Rows of no group. Those before the first group and after the last have entries too, since an output block starts as
garbage. These entries multiply nothing, and store zeros (or NaN, if the sizes were impossible). Their index maps name
the input blocks of a neighbouring entry, so that at most one k tile is fetched just for them.

Two cores. On a chip that has two, they share the n tiles if there is an even number, and the first axis has length 1.
Otherwise, given several row tiles, that axis has length 2, and the schedule is cut between two row tiles, so no output
block has two writers.

Idle steps. Both cores run the same number of steps, which is traced. The one with fewer entries then stays on its last:
it computes nothing, and no index changes, so nothing is copied.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import Index, Ref
from pallas_kernels.ops.grouped import quantized
from pallas_kernels.ops.grouped.groups import NO_GROUP, Groups, TileSchedule, schedule_every_row
from pallas_kernels.ops.grouped.math import epilogue, float_weights, row_mask, tile_product
from pallas_kernels.ops.grouped.plan import Operands, Plan, product_sizes
from pallas_kernels.pallas import chain_memory, tiling
from pallas_kernels.pallas.copies import ROW_ALIGNMENT, align_down
from pallas_kernels.pallas.launch import launch
from pallas_kernels.pallas.loops import loop, tile_slice
from pallas_kernels.pallas.tiling import LANES

BlockIndex = tuple[Index, ...]
Columns = pl.Slice | slice


def _chunk_width(tk: int, tn: int, chip: Chip) -> int:
    """The columns of one product. What is left over after the whole chunks has code of its own."""
    most = max(chain_memory.MOST_WEIGHTS * 2 // tk, LANES)
    return tn if tn <= most else tiling.even_tile(tn, most, min(chip.info.mxu_column_size, most // LANES * LANES))


def _kernel(
    plan: Plan,
    k: int,
    transposed: bool,
    schedule: TileSchedule,
    refs: Operands[Ref],
    out_ref: Ref,  # [tm, tn]
    partial_ref: Ref = None,  # float32 [slices, compute_m, tn], if tiles_k > 1.
) -> None:
    """One entry of the schedule, for one n tile and one k tile."""
    tm, tk = refs.x.shape
    compute_m = plan.config.compute_m
    tiles_k = pl.cdiv(k, tk)
    last_tk = k - (tiles_k - 1) * tk  # The rest of the last k tile is garbage, and is never read.

    k_i = pl.program_id(3)
    entry, is_active = schedule.entry_at(core=pl.program_id(0), step=pl.program_id(2))
    has_group = schedule.group[entry] != NO_GROUP
    row_start = schedule.row_start[entry]  # Both count from the tile's first row.
    row_end = schedule.row_end[entry]

    tn = out_ref.shape[1]
    chunk = _chunk_width(tk, tn, plan.backend.chip)

    def for_each_slice(body: Callable[[jax.Array, jax.Array, Columns], None]) -> None:
        """Calls `body(i, first_row, columns)` for each chunk of the slices that together cover the entry's rows."""
        aligned_start = align_down(row_start, ROW_ALIGNMENT)

        def run(i: jax.Array) -> None:
            # A slice that would overhang the tile moves up, and repeats some rows of the one before.
            first_row = pl.multiple_of(jnp.minimum(aligned_start + i * compute_m, tm - compute_m), ROW_ALIGNMENT)
            loop(tn // chunk, lambda j: body(i, first_row, slice(None) if chunk == tn else tile_slice(j, chunk)))
            if tn % chunk:
                body(i, first_row, slice(tn - tn % chunk, tn))

        num_slices = pl.cdiv(row_end - aligned_start, jnp.int32(compute_m))
        loop(num_slices, run)

    def multiply(first_row: jax.Array, columns: Columns, k_size: int) -> Float[Array, "compute_m chunk"]:
        rows = pl.ds(first_row, compute_m)
        weights = refs.weights[columns, :k_size] if transposed else refs.weights[:k_size, columns]
        x_absmax = None if refs.x_absmax is None else refs.x_absmax[rows]
        return tile_product(plan, refs.x[rows, :k_size], weights, x_absmax, transposed)

    def store_own_rows(first_row: jax.Array, columns: Columns, value: jax.Array) -> None:
        """The slice's other rows belong to other entries, and keep what they hold, which may still be garbage."""
        rows = pl.ds(first_row, compute_m)
        previous = out_ref[rows, columns].astype(jnp.float32)
        is_own = row_mask(previous.shape, first_row, row_start, row_end)
        out_ref[rows, columns] = jnp.where(is_own, value, previous).astype(out_ref.dtype)

    def accumulate_slice(i: jax.Array, first_row: jax.Array, columns: Columns) -> None:
        # The sums are kept by slice and not by row, or a row that two slices share would be added twice.
        earlier = jnp.where(k_i == 0, 0, partial_ref[i, :, columns])
        partial_ref[i, :, columns] = multiply(first_row, columns, tk) + earlier

    def finish_slice(i: jax.Array, first_row: jax.Array, columns: Columns) -> None:
        total = multiply(first_row, columns, last_tk)
        if tiles_k > 1:
            total += partial_ref[i, :, columns]
        scales = None if refs.scales is None else refs.scales[:, columns]
        bias = None if refs.bias is None else refs.bias[:, columns]
        store_own_rows(first_row, columns, epilogue(total, scales, bias))

    def fill_slice(_: jax.Array, first_row: jax.Array, columns: Columns) -> None:
        store_own_rows(first_row, columns, schedule.fill_value())

    if tiles_k > 1:

        @pl.when(is_active & has_group & (k_i < tiles_k - 1))
        def before_the_last_k_tile() -> None:
            for_each_slice(accumulate_slice)

    should_store = is_active & (k_i == tiles_k - 1)

    @pl.when(should_store & has_group)
    def on_the_last_k_tile() -> None:
        for_each_slice(finish_slice)

    @pl.when(should_store & ~has_group)
    def for_rows_of_no_group() -> None:
        for_each_slice(fill_slice)


def _block_specs(
    operands: Operands[jax.Array], tm: int, tk: int, tn: int, tiles_k: int, transposed: bool
) -> tuple[Operands[pl.BlockSpec], pl.BlockSpec]:
    """The blocks of the operands, and of the output."""

    def block_spec(
        shape: tuple[int | None, ...], block_index: Callable[[TileSchedule, Index, Index, Index], BlockIndex]
    ) -> pl.BlockSpec:
        def index_map(core: Index, n_i: Index, step: Index, k_i: Index, schedule: TileSchedule) -> BlockIndex:
            entry, is_active = schedule.entry_at(core, step)
            # A step that multiplies nothing stays on the last k tile, where any entry before it ended.
            multiplies = is_active & (schedule.group[entry] != NO_GROUP)
            k_i = jnp.where(multiplies, k_i, jnp.int32(tiles_k - 1))
            return block_index(schedule, entry, n_i, k_i)

        return pl.BlockSpec(shape, index_map)

    def x_index(schedule: TileSchedule, entry: Index, n_i: Index, k_i: Index) -> BlockIndex:
        return schedule.load_m_tile[entry], k_i

    def weights_index(schedule: TileSchedule, entry: Index, n_i: Index, k_i: Index) -> BlockIndex:
        group = schedule.load_group[entry]
        return (group, n_i, k_i) if transposed else (group, k_i, n_i)

    def per_column_index(schedule: TileSchedule, entry: Index, n_i: Index, k_i: Index) -> BlockIndex:
        return schedule.load_group[entry], jnp.int32(0), n_i

    def per_row_index(schedule: TileSchedule, entry: Index, n_i: Index, k_i: Index) -> BlockIndex:
        return schedule.load_m_tile[entry], jnp.int32(0)

    def out_index(schedule: TileSchedule, entry: Index, n_i: Index, k_i: Index) -> BlockIndex:
        return schedule.m_tile[entry], n_i

    per_column_spec = block_spec((None, 1, tn), per_column_index)
    in_specs = Operands(
        x=block_spec((tm, tk), x_index),
        weights=block_spec((None, tn, tk) if transposed else (None, tk, tn), weights_index),
        bias=None if operands.bias is None else per_column_spec,
        scales=None if operands.scales is None else per_column_spec,
        x_absmax=None if operands.x_absmax is None else block_spec((tm, 1), per_row_index),
    )
    return in_specs, block_spec((tm, tn), out_index)


def grouped_matmul(
    operands: Operands[jax.Array], groups: Groups, plan: Plan, dtype: DTypeLike, transposed: bool
) -> Float[Array, "m n"]:
    """Launches the kernel. `implementations.GroupedMatmul` describes the arguments."""
    if operands.block_scales is not None:  # Blocks of a ragged matrix are left to XLA.
        operands = operands._replace(weights=float_weights(plan, operands), block_scales=None)
    config = plan.config
    m, k, n = product_sizes(operands, transposed)
    tm = tiling.round_up(min(config.m, m), config.compute_m)
    # The config is named for the layer's axes, and dx contracts the layer's N to give its K.
    tk = min(config.dx_n if transposed else config.k, k)
    tn = min(config.dx_k if transposed else config.n, n)
    tiles_k = pl.cdiv(k, tk)
    tiles_n = pl.cdiv(n, tn)

    cores_share_rows = m > tm and tiles_n % 2 == 1
    cores = plan.backend.chip.info.num_cores if cores_share_rows else 1
    schedule = schedule_every_row(groups, m, tm, cores)

    scratch = []
    if tiles_k > 1:
        scratch.append(pltpu.VMEM((tm // config.compute_m, config.compute_m, tn), jnp.float32))
        if operands.scales is not None and plan.policy.scaling and operands.x_absmax is None:
            # A row of x is quantised with one scale, and no tile sees the whole row.
            operands = operands._replace(x_absmax=quantized.absmax(operands.x, 1))

    in_specs, out_spec = _block_specs(operands, tm, tk, tn, tiles_k, transposed)
    out_shape = jax.ShapeDtypeStruct((m, n), dtype)
    (out,) = launch(
        functools.partial(_kernel, plan, k, transposed),
        [operands],
        [out_shape],
        name="grouped_dx" if transposed else "grouped_forward",
        backend=plan.backend,
        grid=(cores, tiles_n, schedule.num_steps(), tiles_k),
        semantics=("parallel", "parallel", "arbitrary", "arbitrary"),
        in_specs=[in_specs],
        out_specs=[out_spec],
        tables=schedule,
        scratch=scratch,
        cost=pl.CostEstimate(flops=2 * m * k * n, transcendentals=0, bytes_accessed=tiling.nbytes(operands, out_shape)),
    )
    return out
