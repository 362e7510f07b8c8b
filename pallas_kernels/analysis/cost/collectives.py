"""What a device sends to others: in a collective, or where an equation's explicit shardings call for one.

The devices of a collective are taken to form one ring, with a link each way between neighbours. Nothing here has been
compared with real timings.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from pallas_kernels.analysis import primitives
from pallas_kernels.analysis.cost.splits import Axes, Splits, devices, explicit_axes, unreduced_axes
from pallas_kernels.analysis.walker import Eqn, Var

# These add up, or pick from, the elements along some dimensions. Each device does that for its own.
_REDUCTIONS = primitives.names("""
    argmax argmin conv_general_dilated gather reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    reduce_xor scatter-add scatter-max scatter-min scatter-sub
""")


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Bytes between devices.

    Attributes:
      sent: what one device sends.
      busiest_link: what one link carries one way, including what it passes on for others. This sets the time.
    """

    sent: float = 0
    busiest_link: float = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.sent + other.sent, self.busiest_link + other.busiest_link)


def _all_gather(shard_bytes: float, ring: int) -> Traffic:
    sent = shard_bytes * (ring - 1)
    return Traffic(sent, busiest_link=sent / 2)


def _reduce_scatter(operand_bytes: float, ring: int) -> Traffic:
    return _all_gather(operand_bytes / ring, ring)


def _all_reduce(operand_bytes: float, ring: int) -> Traffic:
    return _reduce_scatter(operand_bytes, ring) + _all_gather(operand_bytes / ring, ring)


def _all_to_all(operand_bytes: float, ring: int) -> Traffic:
    """Each piece goes the shorter way round, which is a quarter of the ring on average."""
    piece = operand_bytes / ring
    hops = sum(_distance(0, target, ring) for target in range(ring))
    return Traffic(piece * (ring - 1), busiest_link=piece * hops / 2)


def _permute(operand_bytes: float, ring: int, pairs: Sequence[tuple[int, int]]) -> Traffic:
    """A shift by several places makes each link carry that many devices' arrays."""
    distances = [_distance(source, target, ring) for source, target in pairs if source != target]
    if not distances:
        return Traffic()
    return Traffic(operand_bytes, busiest_link=operand_bytes * min(max(distances), len(distances)))


def _distance(source: int, target: int, ring: int) -> int:
    return min((target - source) % ring, (source - target) % ring)


# Collectives that the program names.


def axis_names(eqn: Eqn) -> list[str]:
    """The mesh axes of a collective or of `axis_index`. Under `vmap` a sum may name dimensions too."""
    named = jax.tree.leaves(eqn.params.get("axis_name", eqn.params.get("axes")))
    return [axis for axis in named if not isinstance(axis, int)]


def of_collective(eqn: Eqn, mesh: Axes, splits: Splits) -> Traffic:
    """The traffic of one of `primitives.COLLECTIVES`."""
    name = eqn.primitive.name
    groups = eqn.params.get("axis_index_groups")
    ring = len(groups[0]) if groups else devices({axis: mesh[axis] for axis in axis_names(eqn)})
    if name == "ragged_all_to_all":  # Its sizes are data. A device may send all that it has, or get all that it holds.
        operand, output, *_offsets_and_sizes = map(splits.nbytes, eqn.invars)
        most = max(operand, output) if ring > 1 else 0
        return Traffic(most, busiest_link=max(most / 2, _all_to_all(most, ring).busiest_link))
    operand_bytes = sum(map(splits.nbytes, eqn.invars))
    if name == "ppermute":
        return _permute(operand_bytes, ring, eqn.params["perm"])
    if name == "all_to_all":
        return _all_to_all(operand_bytes, ring)
    if name.startswith("all_gather"):
        return _all_gather(operand_bytes, ring)
    if name.endswith("reduce_scatter"):
        return _reduce_scatter(operand_bytes, ring)
    return _all_reduce(operand_bytes, ring)


# Those that explicit axes imply.


def summed_axes(eqn: Eqn) -> dict[str, int]:
    """The explicit axes along which each device works out a part of the result, which must then be added up."""
    name = eqn.primitive.name
    if name == "dot_general":
        contracted, _ = eqn.params["dimension_numbers"]
        lhs, rhs = (explicit_axes(var.aval, dimensions) for var, dimensions in zip(eqn.invars, contracted, strict=True))
        return {axis: size for axis, size in lhs.items() if axis in rhs}
    if name in _REDUCTIONS:
        return _without(_axes_of(eqn.invars), _axes_of(eqn.outvars))
    return {}


def working_devices(eqn: Eqn, splits: Splits) -> int:
    """How many devices share an equation's arithmetic. Along any other axis, all of them repeat it."""
    automatic = {axis: size for var in eqn.invars for axis, size in splits.automatic_axes(var).items()}
    return devices(_axes_of(eqn.outvars) | summed_axes(eqn) | automatic)


def implied(eqn: Eqn, splits: Splits) -> Traffic:
    """What it takes to get from the shardings of an equation's operands to that of its result."""
    if not eqn.outvars:
        return Traffic()
    result = eqn.outvars[0]
    result_axes = _axes_of(eqn.outvars)
    summed = summed_axes(eqn)
    traffic = Traffic()
    for position, operand in enumerate(eqn.invars):
        lost = _without(explicit_axes(operand.aval), summed, _kept_axes(eqn, position))
        moved = {axis: size for axis, size in lost.items() if axis in result_axes and eqn.primitive.name == "reshard"}
        traffic += _all_to_all(splits.nbytes(operand), devices(moved))
        traffic += _all_gather(splits.nbytes(operand), devices(_without(lost, moved)))

    pending = {axis: size for var in eqn.invars for axis, size in unreduced_axes(var.aval).items()}
    to_add = _without(summed | pending, unreduced_axes(result.aval))
    scattered = devices({axis: size for axis, size in to_add.items() if axis in result_axes})
    traffic += _reduce_scatter(splits.nbytes(result) * scattered, scattered)
    return traffic + _all_reduce(splits.nbytes(result), devices(to_add) // scattered)


def _kept_axes(eqn: Eqn, position: int) -> Axes:
    """The axes of an operand that split the same dimension of the result."""
    operand = eqn.invars[position].aval
    if not explicit_axes(operand):
        return {}
    if eqn.primitive.name == "dot_general":
        destinations = _dimensions_in_product(eqn, position)
    elif eqn.primitive.name == "reshard":
        destinations = {dimension: dimension for dimension in range(operand.ndim)}
    else:
        return _axes_of(eqn.outvars)
    return {
        axis: size
        for dimension, destination in destinations.items()
        for axis, size in explicit_axes(operand, [dimension]).items()
        if axis in explicit_axes(eqn.outvars[0].aval, [destination])
    }


def _dimensions_in_product(eqn: Eqn, position: int) -> Mapping[int, int]:
    """Where an operand's dimensions are in a dot's result, which has the batch, then the left's, then the right's."""
    contracted, batch = (pair[position] for pair in eqn.params["dimension_numbers"])
    free = [x for x in range(eqn.invars[position].aval.ndim) if x not in (*contracted, *batch)]
    first_free = len(batch) if position == 0 else eqn.outvars[0].aval.ndim - len(free)
    return {x: i for i, x in enumerate(batch)} | {x: i for i, x in enumerate(free, first_free)}


def _axes_of(variables: Sequence[Var]) -> dict[str, int]:
    return {axis: size for var in variables for axis, size in explicit_axes(var.aval).items()}


def _without(axes: Axes, *others: Axes) -> dict[str, int]:
    return {axis: size for axis, size in axes.items() if not any(axis in other for other in others)}
