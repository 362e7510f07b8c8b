"""What XLA makes of the equations outside kernels: which it fuses into their consumers, and which work in place."""

import collections
import math

from jax.extend import core

from pallas_kernels.analysis import primitives, walker
from pallas_kernels.analysis.cost import memory
from pallas_kernels.analysis.walker import Eqn, Jaxpr, Var
from pallas_kernels.pallas import tiling

FUSED = primitives.ELEMENTWISE.keys() | primitives.names(
    "bitcast_convert_type broadcast_in_dim concatenate iota pad rev squeeze stack tile"
)
READS_PART = primitives.names("dynamic_slice gather slice split unstack")
RELAYOUTS = primitives.names("reshape transpose")
VMEM_SHARE = 1 / 2  # A fusion's results stay in VMEM if they take no more of it. Chosen by XLA's real timings.


def fused_onward(jaxpr: Jaxpr) -> set[Var]:
    """The variables whose only use is one elementwise operation, which XLA can append to the dot that makes them."""
    body = walker.body_of(jaxpr)
    readers = [eqn.invars for eqn in body.eqns] + [body.outvars]
    uses = collections.Counter(var for read in readers for var in read if isinstance(var, core.Var))
    return {
        var
        for eqn in body.eqns
        if eqn.primitive.name in primitives.ELEMENTWISE
        for var in eqn.invars
        if var.aval.shape == eqn.outvars[0].aval.shape and isinstance(var, core.Var) and uses[var] == 1
    }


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
