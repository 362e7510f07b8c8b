"""What straight-line vector code does register by register: its arithmetic, loads, stores and cross-lane work.

A chain of elementwise operations stays in registers. A reduction or a dot ends a pass over the data, so a large value
that a later pass needs goes through VMEM.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.analysis import primitives
from pallas_kernels.analysis.cost import memory, units
from pallas_kernels.analysis.cost.usage import NOTHING, Usage
from pallas_kernels.analysis.walker import Eqn
from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import Shape
from pallas_kernels.pallas.tiling import LANES, SUBLANES

_WORD = np.dtype(np.float32)
_MOST_KEPT = 16  # A value of up to this many registers, of a core's 64, stays in them.
# These only give other names to their operand's registers.
_VIEWS = primitives.names("bitcast bitcast_convert_type reshape slice split squeeze")


@dataclasses.dataclass(eq=False)
class Vector:
    """An array in a kernel.

    Attributes:
      leaves_block: whether it is a result of a branch, or goes into a loop's carry.
      period: the shape of a part that the whole repeats, if it is known to. Equal registers are computed only once.
    """

    shape: Shape
    dtype: np.dtype
    leaves_block: bool = False
    period: Shape | None = None

    @property
    def distinct(self) -> Shape:
        return self.shape if self.period is None else self.period

    @property
    def registers(self) -> int:
        """How many different ones it fills."""
        return _registers(self.distinct, self.dtype)


def _registers(shape: Shape, dtype: np.dtype) -> int:
    rows, lanes = memory.rows_and_lanes(shape)
    rows_per_register = SUBLANES * max(_WORD.itemsize // dtype.itemsize, 1)
    return math.prod(shape[:-2]) * pl.cdiv(rows, rows_per_register) * pl.cdiv(lanes, LANES)


class Traffic:
    """Follows the equations of one block."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._made_in: dict[Vector, int] = {}  # The pass, by number. A value from another block counts as in the first.
        self._unsaved: set[Vector] = set()  # Those that are only in registers.
        self._at_hand: set[tuple[Vector, int]] = set()  # Those that a pass has made or loaded.

    def add(self, eqn: Eqn, args: Sequence[Vector | None], results: Sequence[Vector]) -> Usage:
        """The usage of the next equation. Those of `args` that are not vectors are None."""
        operands = [x for x in args if x is not None]
        if results:
            results[0].period = _period(eqn, operands, results[0].shape)
        usage = units.usage_of(eqn, self._chip, in_kernel=True) or NOTHING
        if eqn.primitive.name in primitives.ELEMENTWISE:
            usage += Usage(spared_ops=usage.vector_ops * (1 - self._share_done(eqn, results[0])))
        return usage + self._loads_and_stores(eqn, operands, results) + Usage(cross_lane=_cross_lane(eqn, operands))

    def _share_done(self, eqn: Eqn, result: Vector) -> float:
        """The registers that an elementwise operation computes, over those of a float32 array of its shape."""
        is_native = result.dtype == jnp.bfloat16 and self._chip.info.generation >= 6
        is_packed = is_native or (eqn.primitive.name == "convert_element_type" and result.dtype != np.bool_)
        return _registers(result.distinct, result.dtype if is_packed else _WORD) / max(
            _registers(result.shape, _WORD), 1
        )

    def _loads_and_stores(self, eqn: Eqn, operands: Sequence[Vector], results: Sequence[Vector]) -> Usage:
        name = eqn.primitive.name
        current = max((self._made_in.get(x, 0) for x in operands), default=0)
        ends_pass = name in primitives.REDUCTIONS or name in primitives.DOTS
        self._made_in |= dict.fromkeys(results, current + ends_pass)

        is_view = name in _VIEWS or (name == "convert_element_type" and operands[0].dtype == results[0].dtype)
        if name == "get" or (is_view and not self._unsaved.intersection(operands)):
            return NOTHING  # It is loaded where it is used.

        loads = 0
        stores = 0
        for operand in operands:
            # The matrix unit goes over each operand several times.
            is_at_hand = (operand, current) in self._at_hand and name not in primitives.DOTS
            is_kept = operand in self._unsaved and operand.registers <= _MOST_KEPT
            if not (is_at_hand or is_kept):
                loads += operand.registers
                stores += operand.registers * (operand in self._unsaved)
                self._unsaved.discard(operand)
                self._at_hand.add((operand, current))

        if name in ("swap", "addupdate"):
            written = sum(_registers(x.shape, x.dtype) for x in operands[:1])
            self._unsaved.difference_update(operands)
            return Usage(loads=loads + written * (name == "addupdate"), stores=stores + written)
        self._unsaved.update(results)
        self._at_hand.update((x, current + ends_pass) for x in results)
        return Usage(loads=loads, stores=stores + sum(x.registers for x in results if x.leaves_block))


def _period(eqn: Eqn, operands: Sequence[Vector], shape: Shape) -> Shape | None:
    """The `period` of the equation's result, which has this shape."""
    name = eqn.primitive.name
    if name == "iota":
        return tuple(size if axis == eqn.params["dimension"] else 1 for axis, size in enumerate(shape))
    if name == "broadcast_in_dim":
        sizes = dict(zip(eqn.params["broadcast_dimensions"], operands[0].distinct if operands else (), strict=False))
        return tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    if name in primitives.ELEMENTWISE or name in ("broadcast_to", "tile"):
        periods = [(1,) * (len(shape) - len(x.shape)) + x.distinct for x in operands]
        return tuple(max((period[axis] for period in periods), default=1) for axis in range(len(shape)))
    return None


def _cross_lane(eqn: Eqn, operands: Sequence[Vector]) -> int:
    """The registers that go through the unit that moves elements between lanes."""
    name = eqn.primitive.name
    if not operands:
        return 0
    operand = operands[0]
    last_axis = len(operand.shape) - 1
    if (
        name in primitives.REDUCTIONS and last_axis in eqn.params["axes"]
    ):  # First the registers of a row are combined into one.
        kept = [1 if axis in eqn.params["axes"] else size for axis, size in enumerate(operand.shape)]
        return _registers(tuple(kept), _WORD)
    if name == "transpose" and eqn.params["permutation"][-1] != last_axis:
        return operand.registers
    if name == "dot_general":  # The matrix unit can transpose only its right operand.
        (lhs_contracted, _), _ = eqn.params["dimension_numbers"]
        return 0 if last_axis in lhs_contracted else operand.registers
    return operand.registers if name == "roll" else 0
