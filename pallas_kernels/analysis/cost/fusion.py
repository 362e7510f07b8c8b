"""What XLA makes of the equations outside kernels: which it fuses into their consumers, and which work in place."""

import math

from pallas_kernels.analysis import primitives
from pallas_kernels.analysis.cost import memory
from pallas_kernels.analysis.walker import Eqn
from pallas_kernels.pallas import tiling

FUSED = primitives.ELEMENTWISE.keys() | primitives.names(
    "bitcast_convert_type broadcast_in_dim concatenate iota pad rev squeeze stack tile"
)
READS_PART = primitives.names("dynamic_slice gather slice split unstack")
RELAYOUTS = primitives.names("reshape transpose")


def updates_in_place(eqn: Eqn) -> bool:
    """Whether the result is the first operand with some elements changed."""
    name = eqn.primitive.name
    return name == "dynamic_update_slice" or name.startswith("scatter")


def keeps_layout(eqn: Eqn) -> bool:
    """Whether the result is its operand's memory under another name."""
    if eqn.primitive.name not in ("broadcast_in_dim", "reshape", "squeeze"):
        return False
    before = eqn.invars[0].aval.shape
    after = eqn.outvars[0].aval.shape
    rows_before, lanes_before = memory.rows_and_lanes(before)
    rows_after, lanes_after = memory.rows_and_lanes(after)
    fills_tiles = rows_before % tiling.SUBLANES == 0 and rows_after % tiling.SUBLANES == 0
    same_tiles = lanes_before == lanes_after and (rows_before == rows_after or fills_tiles)
    return same_tiles and math.prod(before) == math.prod(after)
