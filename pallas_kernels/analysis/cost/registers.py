"""The loads, stores and cross-lane work of straight-line vector code, which its equations only imply.

A chain of elementwise operations stays in registers. A reduction or a dot ends a pass over the data, so a large value
that a later pass needs goes through VMEM.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pallas_kernels.analysis import primitives
from pallas_kernels.analysis.cost import memory
from pallas_kernels.analysis.cost.usage import Usage
from pallas_kernels.analysis.walker import Eqn
from pallas_kernels.core.types import Shape
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES, SUBLANES

_MOST_KEPT = 16  # A value of up to this many registers, of a core's 64, stays in them.
_REDUCTIONS = primitives.names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
# These only give other names to their operand's registers.
_VIEWS = primitives.names("bitcast bitcast_convert_type reshape slice split squeeze")
# These are cheaper to make again than to keep.
_REMADE = primitives.names("broadcast_in_dim broadcast_to iota tile")


@dataclasses.dataclass(eq=False)
class Vector:
    """An array in a kernel.

    Attributes:
      leaves_block: whether it is a result of a branch, or goes into a loop's carry.
    """

    shape: Shape
    dtype: np.dtype
    leaves_block: bool = False

    @property
    def registers(self) -> int:
        """How many it fills. A mask counts as 8 bits an element."""
        rows, lanes = memory.rows_and_lanes(self.shape)
        rows_per_register = SUBLANES * max(4 // self.dtype.itemsize, 1)
        tiles = tiling.round_up(rows, rows_per_register) * tiling.round_up(lanes, LANES) // (rows_per_register * LANES)
        return math.prod(self.shape[:-2]) * tiles


class Traffic:
    """Follows the equations of one block."""

    def __init__(self) -> None:
        self._made_in: dict[Vector, int] = {}  # The pass, by number. A value from another block counts as in the first.
        self._unsaved: set[Vector] = set()  # Those that are only in registers.
        self._at_hand: set[tuple[Vector, int]] = set()  # Those that a pass has made or loaded.
        self._remade: set[Vector] = set()

    def add(self, eqn: Eqn, args: Sequence[Vector | None], results: Sequence[Vector]) -> Usage:
        """What the next equation needs beside its arithmetic. Those of `args` that are not vectors are None."""
        name = eqn.primitive.name
        operands = [x for x in args if x is not None]
        current = max((self._made_in.get(x, 0) for x in operands), default=0)
        ends_pass = name in _REDUCTIONS or name in primitives.DOTS
        self._made_in |= dict.fromkeys(results, current + ends_pass)

        is_view = name in _VIEWS or (name == "convert_element_type" and operands[0].dtype == results[0].dtype)
        if name == "get" or (is_view and not self._unsaved.intersection(operands)):
            return Usage()  # It is loaded where it is used.
        if name in _REMADE:
            self._remade.update(results)

        loads = 0
        stores = 0
        for operand in operands:
            # The matrix unit goes over each operand several times.
            is_at_hand = (operand, current) in self._at_hand and name not in primitives.DOTS
            is_kept = operand in self._unsaved and operand.registers <= _MOST_KEPT
            if not (is_at_hand or is_kept or operand in self._remade):
                loads += operand.registers
                stores += operand.registers * (operand in self._unsaved)
                self._unsaved.discard(operand)
                self._at_hand.add((operand, current))

        if name in ("swap", "addupdate"):
            written = sum(x.registers for x in operands[:1])
            self._unsaved.difference_update(operands)
            return Usage(loads=loads + written * (name == "addupdate"), stores=stores + written)
        self._unsaved.update(results)
        self._at_hand.update((x, current + ends_pass) for x in results)
        stores += sum(x.registers for x in results if x.leaves_block)
        return Usage(loads=loads, stores=stores, cross_lane=_cross_lane(eqn, operands))


def _cross_lane(eqn: Eqn, operands: Sequence[Vector]) -> int:
    """The registers that go through the unit that moves elements between lanes."""
    name = eqn.primitive.name
    if not operands:
        return 0
    operand = operands[0]
    last_axis = len(operand.shape) - 1
    if name in _REDUCTIONS and last_axis in eqn.params["axes"]:  # First the registers of a row are combined into one.
        kept = [1 if axis in eqn.params["axes"] else size for axis, size in enumerate(operand.shape)]
        return Vector(tuple(kept), np.dtype(np.float32)).registers
    if name == "transpose" and eqn.params["permutation"][-1] != last_axis:
        return operand.registers
    if name == "dot_general":  # The matrix unit can transpose only its right operand.
        (lhs_contracted, _), _ = eqn.params["dimension_numbers"]
        return 0 if last_axis in lhs_contracted else operand.registers
    return operand.registers if name == "roll" else 0
