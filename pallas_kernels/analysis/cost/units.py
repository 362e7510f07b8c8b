"""What one equation asks of a TPU core's units, and how long that takes."""

import math

import jax.numpy as jnp
import numpy as np

from pallas_kernels.analysis import dots, primitives
from pallas_kernels.analysis.cost.usage import NOTHING, Usage
from pallas_kernels.analysis.walker import Eqn, Var
from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import Shape
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES, SUBLANES

_FREE = (primitives.MOVES - {"select_n", "sort", "top_k", "transpose", "roll"}) | primitives.names("""
    axis_index bitcast bitcast_convert_type broadcast_to debug_callback debug_print delay dma_wait empty empty2 get
    get_barrier_semaphore iota multiple_of random_unwrap random_wrap semaphore_read semaphore_signal semaphore_wait
    swap with_memory_space_constraint
""")
# These take one vector operation for each element that they consume.
_ONE_OP_PER_INPUT = primitives.names("""
    addupdate argmax argmin cummax cummin cumprod cumsum reduce reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum reduce_window_max reduce_window_min reduce_window_sum roll scatter-add scatter-max
    scatter-min scatter-sub transpose
""")
_REGISTER = SUBLANES * LANES  # Elements of 32 bits.


def usage_of(eqn: Eqn, chip: Chip, in_kernel: bool) -> Usage | None:
    """The arithmetic of an equation that has no jaxpr inside, or None if it is not known."""
    name = eqn.primitive.name
    if name in primitives.DOTS:
        return _dot_usage(eqn, chip, in_kernel)
    if name in _FREE:
        return NOTHING
    if name in _ONE_OP_PER_INPUT:
        return Usage(vector_ops=_elements(_consumed(eqn).aval.shape, in_kernel))
    if name in ("sort", "top_k"):  # A sorting network, which has about log²(length) stages.
        keys = eqn.invars[0].aval
        length = keys.shape[eqn.params.get("dimension", -1)]
        return Usage(vector_ops=keys.size * math.log2(max(length, 2)) ** 2)
    if name in primitives.ELEMENTWISE:
        out = eqn.outvars[0].aval
        if name == "convert_element_type" and eqn.invars[0].aval.dtype == out.dtype:
            return NOTHING
        ops = primitives.ELEMENTWISE[name]
        elements = _elements(out.shape, in_kernel)
        return Usage(vector_ops=ops.vector * elements, transcendentals=ops.transcendental * elements)
    return None


def busy_seconds(usage: Usage, chip: Chip) -> dict[str, float]:
    """How long `usage` keeps each unit of one core busy, under the names that `Estimate.busy` shows."""
    return {"hbm": usage.hbm_bytes / chip.sustained_bytes_per_second} | _compute_seconds(usage, chip)


def _compute_seconds(usage: Usage, chip: Chip) -> dict[str, float]:
    rates = chip.rates
    return {
        "mxu": usage.mxu_seconds * chip.hertz / rates.hertz / rates.mxu_share,
        "vector": (usage.vector_ops - usage.spared_ops) / _REGISTER * rates.vector_cycles / rates.hertz,
        "transcendental": usage.transcendentals / _REGISTER * rates.transcendental_cycles / rates.hertz,
        "loads": usage.loads * rates.load_cycles / rates.hertz,
        "stores": usage.stores * rates.store_cycles / rates.hertz,
        "cross-lane": usage.cross_lane * rates.cross_lane_cycles / rates.hertz,
    }


def fusion_seconds(usage: Usage, chip: Chip) -> float:
    """The time of one of XLA's fusions, which all cores share."""
    return max(busy_seconds(usage, chip).values()) / chip.info.num_cores


def overhead_seconds(usage: Usage, chip: Chip) -> float:
    """The time of the scalar unit's work, and of filling and draining the other units."""
    rates = chip.rates
    cycles = (
        usage.scalar_ops * rates.scalar_cycles
        + usage.branches * rates.branch_cycles
        + usage.copies * rates.copy_cycles
        + usage.steps * rates.step_cycles
        + usage.stretches * rates.stretch_cycles
    )
    return cycles / rates.hertz


def work_seconds(usage: Usage, block: Usage, chip: Chip) -> float:
    """The time of a part of some straight-line code, in which the busiest unit hides most of the others' work."""
    overhead = overhead_seconds(usage, chip)
    busy = _compute_seconds(block, chip).values()
    if not any(busy):
        return overhead
    block_seconds = max(busy) + chip.rates.exposed_share * (sum(busy) - max(busy))
    share = sum(_compute_seconds(usage, chip).values()) / sum(busy)
    return overhead + share * block_seconds


def _consumed(eqn: Eqn) -> Var:
    """The operand that a reduction, a permutation or an update works through."""
    if eqn.primitive.name.startswith("scatter"):
        _operand, _indices, updates = eqn.invars
        return updates
    if eqn.primitive.name == "addupdate":
        _ref, addend, *_indices = eqn.invars
        return addend
    return eqn.invars[0]


def _elements(shape: Shape, in_kernel: bool) -> int:
    """A kernel works on whole registers, and leaves scalars to the scalar unit. XLA chooses its own layouts."""
    if not in_kernel:
        return math.prod(shape)
    if not shape:
        return 0
    return tiling.padded_bytes(shape, np.float32) // np.float32().itemsize


def _dot_usage(eqn: Eqn, chip: Chip, in_kernel: bool) -> Usage:
    sizes = dots.sizes(eqn)
    if not in_kernel and sizes.m == sizes.n == 1:  # XLA gives inner products to the vector unit.
        return Usage(matmul_flops=sizes.flops, vector_ops=sizes.flops)
    passes = _mxu_passes(eqn, chip)
    mxu_seconds = _padded_to_mxu(sizes, chip).flops * passes / _mxu_flops_per_second(eqn, chip)
    return Usage(matmul_flops=sizes.flops * passes, mxu_seconds=mxu_seconds)


def _mxu_passes(eqn: Eqn, chip: Chip) -> int:
    """How many times the matrix unit goes over the operands."""
    method = dots.method(eqn, chip.name)
    if method is None:
        passes = 1
    elif method.format.mantissa_bits > dots.TF32.mantissa_bits:  # An algorithm in float32 runs as `HIGHEST` does.
        passes = 6
    else:
        passes = method.passes
    for operand in dots.operands(eqn):
        if jnp.issubdtype(operand.aval.dtype, jnp.complexfloating):
            passes *= 2  # For its real and its imaginary part.
    return passes


def _mxu_flops_per_second(eqn: Eqn, chip: Chip) -> float:
    """One core's peak for these operands. 8-bit ones are faster on the chips that take them as they are."""
    info = chip.info
    lhs, rhs = (x.aval.dtype for x in dots.operands(eqn))
    if not (lhs.itemsize == rhs.itemsize == 1 and info.is_matmul_supported(lhs, rhs)):
        return info.bf16_ops_per_second
    eight_bit_peak = info.int8_ops_per_second if jnp.issubdtype(lhs, jnp.integer) else info.fp8_ops_per_second
    return max(info.bf16_ops_per_second, eight_bit_peak)


def _padded_to_mxu(sizes: dots.Sizes, chip: Chip) -> dots.Sizes:
    """The dot that would fill the matrix unit, and take as long as this one."""
    width = chip.info.mxu_column_size
    # Loading a tile of the right operand takes as long as pushing this many rows through it.
    fewest_rows = 32 if width == 128 else 128
    return dots.Sizes(
        batch=sizes.batch,
        m=max(tiling.round_up(sizes.m, SUBLANES), fewest_rows),
        k=tiling.round_up(sizes.k, width),
        n=tiling.round_up(sizes.n, width),
    )
