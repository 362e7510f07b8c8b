"""Tile sizes of the grouped kernels, and how they are picked."""

import dataclasses

import jax.numpy as jnp

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.numerics import mxu
from pallas_kernels.pallas import chain_memory, tiling
from pallas_kernels.pallas.copies import ROW_ALIGNMENT
from pallas_kernels.pallas.tiling import LANES, MIB


@dataclasses.dataclass(frozen=True)
class GroupedConfig:
    """The tile sizes of `grouped_dense` and `matmul`, named for the axes of x `[M, K]` and the kernel `[K, N]`.

    Sizes along M are multiples of 16, and the others of 128. A size beyond the array's means all of it. Only `k`
    decides the order of the output's sums. If K and N are multiples of 128 and the tile of a product's contraction
    divides it, a faster kernel runs, for which the other sizes are upper limits.

    On a GPU only the width of each product's tiles can be chosen, `n`, `dx_k` and `dkernel_n`: at most 256, or 128
    under FP32 and BF16X3. "xla" uses none of the sizes.

    Attributes:
      m: the rows that are copied at a time, for the output and for dx.
      k: the output's tile along K, which it sums over.
      n: the output's tile along N.
      compute_m: the rows that are multiplied at a time, out of the `m`. Slices with none of a group's rows are skipped.
      dx_k: dx's tile along K.
      dx_n: dx's tile along N, which it sums over.
      dkernel_m: the rows that are copied at a time for the gradients of the kernel and the bias, which sum over them.
      dkernel_k: the tile of the kernel's gradient along K.
      dkernel_n: its tile along N.
    """

    m: int
    k: int
    n: int
    compute_m: int
    dx_k: int
    dx_n: int
    dkernel_m: int
    dkernel_k: int
    dkernel_n: int

    def __post_init__(self) -> None:
        row_sizes = dict.fromkeys(("m", "compute_m", "dkernel_m"), ROW_ALIGNMENT)
        lane_sizes = dict.fromkeys(("k", "n", "dx_k", "dx_n", "dkernel_k", "dkernel_n"), LANES)
        tiling.check_multiples(self, **row_sizes, **lane_sizes)


def gpu_default(m: int, x: ShapeAndDtype, kernel: ShapeAndDtype, policy: PrecisionPolicy, chip: Chip) -> GroupedConfig:
    """The widest tiles that the GPU kernel has, whatever the call."""
    return GroupedConfig(
        m=128, k=128, n=256, compute_m=64, dx_k=256, dx_n=128, dkernel_m=64, dkernel_k=128, dkernel_n=256
    )


_BUFFERS = 2  # Pallas copies one block of each array while the kernel uses another.
_F32_BYTES = 4
_BF16_BYTES = 2

_MIN_TILES_M = 4  # With fewer tiles of rows, little copying overlaps with compute.
_MIN_TM = 128
_MIN_TM_UNDER_PRESSURE = 256  # When VMEM is short, columns give way before a tile gets shorter than this.
# Beyond these, a step's fixed cost is already negligible, and a larger first copy only delays the start.
_MAX_TM = 1024
_MAX_TN = 4096
_MAX_WEIGHT_TILE_BYTES = 16 * MIB
# tk leaves room for tiles of this many rows and columns. x is read once for each n tile, so those must stay few.
_RESERVED_TM = 512
_RESERVED_TN = 1024
_MAX_STREAMED_TK = 4096
_MAX_DKERNEL_TN = 2048  # Keeps dkernel's block near square, which reads x and d_out the fewest times.
_MAX_DKERNEL_TK = 4096


def tpu_default(m: int, x: ShapeAndDtype, kernel: ShapeAndDtype, policy: PrecisionPolicy, chip: Chip) -> GroupedConfig:
    """Large tiles that fit the chip's VMEM, for `m` rows of `x` and a [G, K, N] `kernel`.

    Neither `k` nor `compute_m` depends on the rows or the groups, which is what keeps a row's bits the same.
    """
    num_groups, k, n = (max(size, 1) for size in kernel.shape)
    x_bytes = tiling.loaded_itemsize(x)
    kernel_bytes = tiling.loaded_itemsize(kernel)
    out_bytes = max(_BF16_BYTES if policy.output_dtype == jnp.bfloat16 else _F32_BYTES, x_bytes)

    forward = _MatmulFootprint(
        k=k,
        n=n,
        x_bytes=x_bytes,
        weight_bytes=kernel_bytes,
        weight_scratch_bytes=_forward_scratch_bytes(kernel, policy, chip),
        out_bytes=out_bytes,
        chip=chip,
    )
    dx = _MatmulFootprint(
        k=n,
        n=k,
        x_bytes=out_bytes,
        weight_bytes=max(kernel_bytes, _BF16_BYTES),  # Weights that came quantised are multiplied in bfloat16.
        weight_scratch_bytes=mxu.scratch_itemsize(kernel.dtype, policy),
        out_bytes=_F32_BYTES,  # Inside `shard_map`, dx may be float32.
        chip=chip,
    )
    tk, tn = forward.choose_tk_and_tn(policy)
    dx_n, dx_k = dx.choose_tk_and_tn(policy)

    def both_fit(tm: int) -> bool:
        return max(forward.vmem_bytes(tm, tk, tn), dx.vmem_bytes(tm, dx_n, dx_k)) <= chip.vmem_budget

    is_streamed = forward.streams(tk) and dx.streams(dx_n)  # That kernel cuts its spans down to fit.
    tm = min(tiling.floor_power_of_two(max(m // _MIN_TILES_M, _MIN_TM)), _MAX_TM)
    while tm > _MIN_TM_UNDER_PRESSURE and not (is_streamed or both_fit(tm)):
        tm //= 2

    dkernel_m = min(tm, _MAX_TM // 2)
    dkernel_k, dkernel_n = _choose_dkernel_tk_and_tn(dkernel_m, k, n, x_bytes, out_bytes, policy, chip)

    # Two cores share out the tiles of rows, or the groups. If there is only one, they need two tiles of columns.
    if chip.info.num_cores == 2 and m <= tm:
        tn = _at_least_two_tiles(tn, n)
        dx_k = _at_least_two_tiles(dx_k, k)
    if chip.info.num_cores == 2 and num_groups == 1:
        dkernel_n = _at_least_two_tiles(dkernel_n, n)

    return GroupedConfig(
        m=tm,
        k=tk,
        n=tn,
        compute_m=_compute_m(chip),
        dx_k=dx_k,
        dx_n=dx_n,
        dkernel_m=dkernel_m,
        dkernel_k=dkernel_k,
        dkernel_n=dkernel_n,
    )


@dataclasses.dataclass(frozen=True)
class _MatmulFootprint:
    """What the kernel of `tpu_forward.py` keeps in VMEM for x [·, k] times weights [k, n]. Bytes are per element."""

    k: int
    n: int
    x_bytes: int
    weight_bytes: int
    weight_scratch_bytes: int  # For weights that the kernel casts or splits.
    out_bytes: int
    chip: Chip

    def vmem_bytes(self, tm: int, tk: int, tn: int) -> int:
        x_blocks = _BUFFERS * tm * tk * self.x_bytes
        weight_blocks = _BUFFERS * tk * tn * self.weight_bytes
        out_blocks = _BUFFERS * tm * tn * self.out_bytes
        absmax_blocks = _BUFFERS * tm * LANES * _F32_BYTES  # A column is padded to a register's width.
        partial_sums = tm * tn * _F32_BYTES if tk < self.k else 0
        weight_scratch = tk * tn * self.weight_scratch_bytes
        one_slice = 2 * _F32_BYTES * _compute_m(self.chip) * (tk + tn)  # Two copies of its rows, and of its product.
        return x_blocks + weight_blocks + out_blocks + absmax_blocks + partial_sums + weight_scratch + one_slice

    def streams(self, tk: int) -> bool:
        """Whether the streaming kernel is sure to take over, even if it must hold all the columns at once."""
        if self.k % LANES or self.n % LANES or self.k % tk:
            return False
        tn = chain_memory.MOST_WEIGHTS // tk
        stage = chain_memory.StageFootprint(_BF16_BYTES * tk * tn, tiles=1, sum_bytes=_F32_BYTES * min(tn, self.n))
        row_bytes = self.k * self.x_bytes + self.n * self.out_bytes + LANES * _F32_BYTES
        return chain_memory.share_out(self.chip, [stage], row_bytes, 0, _MAX_TM, _compute_m(self.chip)) is not None

    def choose_tk_and_tn(self, policy: PrecisionPolicy) -> tuple[int, int]:
        """All of k if it fits, so that a group's weights are read once, and then the most columns."""
        budget = self.chip.vmem_budget

        # The weights' buffers get up to half of the budget. An accurate dot holds a weight as three bfloat16 terms.
        weight_tile_bytes = min(budget // 2 // _BUFFERS, _MAX_WEIGHT_TILE_BYTES)
        bytes_per_weight = max(self.weight_bytes, _BF16_BYTES) if policy.dot == "bf16" else 3 * _BF16_BYTES
        max_weights = weight_tile_bytes // bytes_per_weight
        # x's buffers get up to a quarter.
        max_x_elements = budget // 4 // _BUFFERS // self.x_bytes

        reserved_tn = min(tiling.round_up(self.n, LANES), _RESERVED_TN)
        max_tk = min(max_weights // reserved_tn, max_x_elements // _RESERVED_TM)
        if self.k > max_tk:  # The weights will be read again anyway, so the room is better spent on columns.
            max_tk //= 2
        tk = tiling.even_tile(self.k, max_tk)
        if self.k % LANES == 0 and self.n % LANES == 0:  # A tile that divides k lets the streaming kernel run.
            tk = chain_memory.contraction_tile(self.k, min(max_tk, _MAX_STREAMED_TK)) or tk

        max_tn = min(max_weights // tk, _MAX_TN)
        while max_tn > LANES and self.vmem_bytes(_MIN_TM_UNDER_PRESSURE, tk, tiling.even_tile(self.n, max_tn)) > budget:
            max_tn -= LANES
        return tk, tiling.even_tile(self.n, max_tn)


def _forward_scratch_bytes(kernel: ShapeAndDtype, policy: PrecisionPolicy, chip: Chip) -> int:
    """The bytes that the forward kernel holds for each weight, beyond the weight itself."""
    if policy.scaling != "channel":
        return mxu.scratch_itemsize(kernel.dtype, policy)
    # The weights are 8-bit by the time that the kernel sees them.
    if chip.info.is_matmul_supported(policy.operand_dtype, policy.operand_dtype):
        return 0
    return mxu.scratch_itemsize(policy.operand_dtype, policy)


def _choose_dkernel_tk_and_tn(
    tm: int, k: int, n: int, x_bytes: int, d_out_bytes: int, policy: PrecisionPolicy, chip: Chip
) -> tuple[int, int]:
    """The largest block of dkernel that fits with two buffers of everything, which divides it if that costs little."""

    def tile(size: int, most: int) -> int:
        divisor = chain_memory.contraction_tile(size, most)
        return divisor if divisor and 2 * divisor >= min(size, most) else tiling.even_tile(size, most)

    tn = tile(n, _MAX_DKERNEL_TN)

    def vmem_bytes(tk: int) -> int:
        row_blocks = _BUFFERS * tm * (tk * x_bytes + tn * d_out_bytes)
        sums = _BUFFERS * tk * tn * _F32_BYTES  # In float32; or in bfloat16, beside an accumulator.
        return row_blocks + sums + dkernel_live_bytes(policy)

    max_tk = _MAX_DKERNEL_TK
    while max_tk > LANES and vmem_bytes(tile(k, max_tk)) > chip.vmem_budget:
        max_tk -= LANES
    return tile(k, max_tk), tn


def dkernel_live_bytes(policy: PrecisionPolicy) -> int:
    """The VMEM for one product of `tpu_sums.py`, and its masked operands."""
    return (17 if policy.dot == "bf16" else 32) * MIB


def dkernel_slice_rows(tm: int, policy: PrecisionPolicy, chip: Chip) -> tuple[int, ...]:
    """The rows that one product of dkernel sums. A shorter one would take as long as the matrix unit's width does."""
    width = chip.info.mxu_column_size
    heights = (2 * width, width) if policy.dot == "bf16" else (width,)
    return tuple(rows for rows in heights if rows <= tm) or (tm,)


def _compute_m(chip: Chip) -> int:
    """Short slices waste little at a group's ends, but a slice must outlast loading weights into the matrix unit."""
    return chip.info.mxu_column_size // 2


def _at_least_two_tiles(tile: int, size: int) -> int:
    """`tile`, or if that covers all of `size`, about half of it."""
    if tile < size:
        return tile
    return tiling.even_tile(size, tiling.round_up(size // 2, LANES))
