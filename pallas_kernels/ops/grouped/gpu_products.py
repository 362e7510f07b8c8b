"""The three products on a Hopper GPU: their operands as the tensor cores take them, and their tiles.

Each runs the kernel of `gpu_pipeline.py`, which describes the grid and shared memory, with its own A, B and tasks:

    product    A                  B               a task is a tile of    which sums over
    output     x                  weights         one group's rows       K
    dx         d_out              weightsᵀ        one group's rows       N
    dkernel    xᵀ                 d_out           one group's gradient   that group's rows
    dbias      a row of ones      d_out           one group's gradient   that group's rows

Tensor cores round float32 to TF32, so they never see it: it is split into bfloat16 terms first. No tile depends on the
number of rows, and no contraction is shared between blocks, so a row's bits never depend on the other rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.core.precision import FP32, PrecisionPolicy
from pallas_kernels.core.types import Index, Ref, Shape
from pallas_kernels.numerics import mxu
from pallas_kernels.ops.grouped import gpu_pipeline
from pallas_kernels.ops.grouped.gpu_pipeline import SWIZZLE_COLUMNS, TK, TM, Gemm, Task, Tasks, tile_coordinates
from pallas_kernels.ops.grouped.gpu_store import ALL_COPY_HEIGHTS, WGMMA_ROWS, Destination
from pallas_kernels.ops.grouped.groups import GpuRowTile, Groups, gpu_row_tiles
from pallas_kernels.ops.grouped.plan import Operands, ParameterGradients, Plan, product_sizes
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.copies import align_down
from pallas_kernels.pallas.loops import tile_slice

_COPY_ALIGNMENT = 8  # A swizzled copy starts at a multiple of this many rows.
_MAX_TN = 256  # The widest product that the tensor cores take.
_MAX_TN_WITH_FRESH_ACCUMULATOR = 128  # The registers must then hold two sums.


class _MatmulTables(NamedTuple):
    """What the tasks of `grouped_matmul` are made from: arrays, or in the kernel, refs to them."""

    row_tiles: Ref  # [max tiles, 4]: a `GpuRowTile` in each row.
    tiles_m: Ref  # [1]: how many of those are in use.
    addends: Ref  # The result of `_addends`.


def grouped_matmul(
    operands: Operands[jax.Array], groups: Groups, plan: Plan, dtype: DTypeLike, transposed: bool
) -> Float[Array, "m n"]:
    """The output, or dx. `implementations.GroupedMatmul` describes the arguments."""
    m, k, n = product_sizes(operands, transposed)
    padded_m = _padded_rows(m)
    padded_k = tiling.round_up(k, TK)
    padded_n = tiling.round_up(n, SWIZZLE_COLUMNS)
    x = tiling.padded(operands.x, padded_m, padded_k)
    weights_shape = (padded_n, padded_k) if transposed else (padded_k, padded_n)
    weights = tiling.padded(operands.weights, *weights_shape)

    a_terms, b_terms = _split_into_terms(x, weights, plan.policy)
    gemm = Gemm(
        a_terms=len(a_terms),
        b_terms=len(b_terms),
        order=plan.policy.terms,
        tn=_choose_tn(padded_n, plan.config.dx_k if transposed else plan.config.n, plan.policy),
        fresh_accumulator=_needs_fresh_accumulator(plan.policy),
        transpose_a=False,
        transpose_b=transposed,
        store_heights=ALL_COPY_HEIGHTS,
    )
    tiles_n = pl.cdiv(padded_n, gemm.tn)
    row_tiles, tiles_m = gpu_row_tiles(groups, m, TM, _COPY_ALIGNMENT)
    make_tasks = functools.partial(
        _matmul_tasks,
        gemm=gemm,
        tiles_k=padded_k // TK,
        tiles_n=tiles_n,
        num_groups=groups.num_groups,
        has_bias=operands.bias is not None,
    )
    out = gpu_pipeline.run(
        gemm,
        make_tasks,
        a_terms,
        b_terms,
        _MatmulTables(row_tiles, tiles_m[None], _addends(operands.bias, groups, tiles_n * gemm.tn)),
        jax.ShapeDtypeStruct((padded_m, padded_n), dtype),
        name="grouped_dx" if transposed else "grouped_forward",
        max_tasks=len(row_tiles) * tiles_n,
    )
    return out[:m, :n]


def _addends(bias: Float[Array, "G 1 n"] | None, groups: Groups, columns: int) -> jax.Array:
    """What is added to the products: the bias as [G + 1, columns], or without one, the fill value as [1].

    Rows of no group have group number G. They multiply nothing, and get the fill value as their bias.
    """
    fill_value = groups.fill_value()[None]
    if bias is None:
        return fill_value
    with_fill_row = jnp.pad(bias[:, 0], ((0, 1), (0, 0)), constant_values=fill_value[0])
    return tiling.padded(with_fill_row, columns)


def _matmul_tasks(
    tables: _MatmulTables, out_ref: Ref, *, gemm: Gemm, tiles_k: int, tiles_n: int, num_groups: int, has_bias: bool
) -> Tasks:
    """One task for each row tile and n tile."""
    tiles_m = tables.tiles_m[0]

    def task_at(index: jax.Array) -> Task:
        m_i, n_i = tile_coordinates(index, tiles_m, tiles_n, gemm.tn)
        tile = GpuRowTile(*(tables.row_tiles[m_i, field] for field in range(len(GpuRowTile._fields))))
        columns = tile_slice(n_i, gemm.tn)

        def x_tile(ref: Ref, k_i: Index) -> Ref:
            return ref.at[_aligned_slice(tile.first_row, TM, _COPY_ALIGNMENT), tile_slice(k_i, TK)]

        def weights_tile(ref: Ref, k_i: Index) -> Ref:
            if gemm.transpose_b:
                return ref.at[tile.group, columns, tile_slice(k_i, TK)]
            return ref.at[tile.group, tile_slice(k_i, TK), columns]

        def addend(column: jax.Array, shape: Shape) -> jax.Array:
            if not has_bias:
                return tables.addends[0]
            _, width = shape
            bias_ref = tables.addends.at[tile.group, _aligned_slice(column, width, width)]
            bias = plgpu.load(bias_ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
            return lax.broadcast_in_dim(bias, shape, (1,))

        has_group = tile.group < num_groups
        return Task(
            steps=jnp.where(has_group, jnp.int32(tiles_k), jnp.int32(0)),
            a_tile=x_tile,
            b_tile=weights_tile,
            destination=Destination(out_ref, tile.first_row, n_i * gemm.tn, tile.row_start, tile.row_end, addend),
        )

    return Tasks(tiles_m * tiles_n, task_at)


class _GradientTables(NamedTuple):
    """What the tasks of `parameter_gradients` are made from: arrays, or in the kernel, refs to them."""

    offsets: Ref  # [G + 1], as in `Groups`.
    fill_value: Ref  # [1]


def parameter_gradients(
    x: Float[Array, "M K"] | None,
    d_out: Float[Array, "M N"],
    groups: Groups,
    plan: Plan,
    dkernel_dtype: DTypeLike | None,
    wants_dbias: bool,
) -> ParameterGradients:
    """dkernel and dbias, in a launch each. `implementations.ParameterGradientsFunction` describes the arguments."""
    max_tn = plan.config.dkernel_n
    return ParameterGradients(
        dkernel=None if x is None else _sum_over_rows(x, d_out, groups, plan.policy, dkernel_dtype, max_tn),
        dbias=_sum_over_rows(None, d_out, groups, FP32, jnp.float32, max_tn) if wants_dbias else None,
    )


def _sum_over_rows(
    x: Float[Array, "rows m"] | None,
    d_out: Float[Array, "rows n"],
    groups: Groups,
    policy: PrecisionPolicy,
    dtype: DTypeLike | None,
    max_tn: int,
) -> Float[Array, "G m n"]:
    """Each group's xᵀ · d_out. If x is None, it stands for one column of ones, which gives dbias.

    This product's m is the layer's K, and it contracts the rows.
    """
    rows, n = d_out.shape
    padded_rows = _padded_rows(rows)
    padded_n = tiling.round_up(n, SWIZZLE_COLUMNS)
    d_out = tiling.padded(d_out, padded_rows, padded_n)
    if x is None:  # One tile of ones serves every step, and only the first row of the product is stored.
        m = padded_m = 1
        a = jnp.ones((TK, TM), jnp.float16 if d_out.dtype == jnp.float16 else jnp.bfloat16)
    else:
        m = x.shape[1]
        padded_m = max(tiling.round_up(m, SWIZZLE_COLUMNS), TM)
        a = tiling.padded(x, padded_rows, padded_m)

    a_terms, b_terms = _split_into_terms(a, d_out, policy)
    gemm = Gemm(
        a_terms=len(a_terms),
        b_terms=len(b_terms),
        order=policy.terms,
        tn=_choose_tn(padded_n, max_tn, policy),
        fresh_accumulator=_needs_fresh_accumulator(policy),
        transpose_a=True,
        transpose_b=False,
        store_heights=(min(padded_m, WGMMA_ROWS),),  # A consumer stores all of its rows or none, or dbias's one.
    )
    tiles_m = pl.cdiv(padded_m, TM)
    tiles_n = pl.cdiv(padded_n, gemm.tn)
    out = gpu_pipeline.run(
        gemm,
        functools.partial(_gradient_tasks, gemm=gemm, tiles_m=tiles_m, tiles_n=tiles_n, a_is_ones=x is None),
        a_terms,
        b_terms,
        _GradientTables(groups.offsets, groups.fill_value()[None]),
        jax.ShapeDtypeStruct((groups.num_groups, padded_m, padded_n), dtype),
        name="grouped_dbias" if x is None else "grouped_dkernel",
        max_tasks=groups.num_groups * tiles_m * tiles_n,
    )
    return out[:, :m, :n]


def _gradient_tasks(
    tables: _GradientTables, out_ref: Ref, *, gemm: Gemm, tiles_m: int, tiles_n: int, a_is_ones: bool
) -> Tasks:
    """One task for each group, m tile and n tile. Those of an empty group take no steps, and store the fill value."""
    num_groups, padded_m, _ = out_ref.shape
    tiles_per_group = tiles_m * tiles_n

    def task_at(index: jax.Array) -> Task:
        group = lax.div(index, jnp.int32(tiles_per_group))
        m_i, n_i = tile_coordinates(index - group * tiles_per_group, tiles_m, tiles_n, gemm.tn)
        row_start = tables.offsets[group]
        row_end = tables.offsets[group + 1]
        aligned_start = align_down(row_start, _COPY_ALIGNMENT)
        steps = pl.cdiv(row_end - aligned_start, jnp.int32(TK))

        def rows_of(step: Index) -> pl.Slice:
            return _aligned_slice(aligned_start + step * TK, TK, _COPY_ALIGNMENT)

        def x_tile(ref: Ref, step: Index) -> Ref:
            return ref if a_is_ones else ref.at[rows_of(step), tile_slice(m_i, TM)]

        def d_out_tile(ref: Ref, step: Index) -> Ref:
            return ref.at[rows_of(step), tile_slice(n_i, gemm.tn)]

        def addend(column: jax.Array, shape: Shape) -> jax.Array:
            return tables.fill_value[0]

        return Task(
            steps=jnp.where(row_end > row_start, steps, jnp.int32(0)),
            a_tile=x_tile,
            b_tile=d_out_tile,
            destination=Destination(
                ref=out_ref.at[group],
                first_row=m_i * TM,
                first_column=n_i * gemm.tn,
                row_start=0,
                row_end=padded_m - m_i * TM,
                addend=addend,
            ),
            k_range=(row_start - aligned_start, row_end - aligned_start),
        )

    return Tasks(num_groups * tiles_per_group, task_at)


def _padded_rows(rows: int) -> int:
    """An array must hold at least one whole tile, and end where a copy could start."""
    return max(tiling.round_up(rows, _COPY_ALIGNMENT), TM)


def _split_into_terms(a: jax.Array, b: jax.Array, policy: PrecisionPolicy) -> tuple[list[jax.Array], list[jax.Array]]:
    """Each operand as a sum of 16-bit terms, which keep as much of it as the policy asks."""
    if a.dtype == b.dtype == jnp.float16 and policy.dot != "bf16":  # The tensor cores multiply these exactly.
        return [a], [b]
    return mxu.split(a, policy.terms), mxu.split(b, policy.terms)


def _needs_fresh_accumulator(policy: PrecisionPolicy) -> bool:
    """Beside the rounding of operands to bfloat16, the tensor cores' truncation is negligible."""
    return policy.dot != "bf16"


def _choose_tn(padded_n: int, max_tn: int, policy: PrecisionPolicy) -> int:
    hardware_max = _MAX_TN_WITH_FRESH_ACCUMULATOR if _needs_fresh_accumulator(policy) else _MAX_TN
    return tiling.even_tile(padded_n, min(max_tn, hardware_max), SWIZZLE_COLUMNS)


def _aligned_slice(start: jax.Array, size: int, alignment: int) -> pl.Slice:
    """A slice whose `start` Mosaic is told to be a multiple of `alignment`."""
    return pl.ds(pl.multiple_of(start, alignment), size)  # type: ignore[return-value]
