"""What `audit` knows of how a value is built up by additions: in a loop, written out, or from step to step.

x + f(x) is a step of a recurrence, such as a residual stream, and not of a sum. So an addition counts only if its new
term does not depend on the total.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pallas_kernels.analysis import primitives
from pallas_kernels.analysis.numerics.audit_sizes import Size
from pallas_kernels.analysis.primitives import ADDS, is_backward, is_narrow
from pallas_kernels.analysis.walker import Eqn, EqnPath, Var

# What can hold a running total. A loop's carry is named by its variable, and a ref by its `Facts`.
Accumulator = Hashable

_RESCALES = primitives.names("div mul")
_KEEPS = primitives.MOVES | primitives.names("abs convert_element_type max min neg reduce_precision")
_SMALL_FACTOR = 1 / 32  # An update that is scaled by less loses most of bfloat16's eight bits.
_LEAST_DECAY = 0.85  # Of a moving average.


class Chain(NamedTuple):
    """Additions that follow each other in straight-line code.

    Attributes:
      bit: its own, in `Sums.chains_read`.
      roundings: how many of its totals were rounded to 16 bits.
      is_rounded: whether the latest has been.
      place: the index at which it last added, if that is a constant.
    """

    bit: int
    roundings: int
    is_rounded: bool
    place: Hashable = None


@dataclasses.dataclass(frozen=True)
class Sums:
    """Of one value.

    Attributes:
      depends_on: the accumulators that it is computed from.
      carries: those that it still contains, after nothing but adding and rescaling.
      rounds: those of them that have passed through 16 bits.
      adds_to: those to which it has added a term that does not depend on them, and where.
      recurs: those to which it has added a term that is another function of them, as a residual block does.
      counts_for: if it is a loop's counter, that loop's accumulators.
      chain: the one whose total it is.
      chains_read: a bit for each chain that it is computed from.
      state: the function's 16-bit arguments that it still contains, by position.
      updates: those to which it has added something small, and where.
      is_gradient: whether it comes from a backward pass.
    """

    depends_on: frozenset[Accumulator] = frozenset()
    carries: frozenset[Accumulator] = frozenset()
    rounds: frozenset[Accumulator] = frozenset()
    adds_to: Mapping[Accumulator, EqnPath] = dataclasses.field(default_factory=dict)
    recurs: frozenset[Accumulator] = frozenset()
    counts_for: frozenset[Accumulator] = frozenset()
    chain: Chain | None = None
    chains_read: int = 0
    state: frozenset[int] = frozenset()
    updates: Mapping[int, EqnPath] = dataclasses.field(default_factory=dict)
    is_gradient: bool = False


def computed_from(*operands: Sums) -> Sums:
    """Of a value that contains none of them any longer."""
    chains_read = 0
    for x in operands:
        chains_read |= x.chains_read
    depends_on = frozenset().union(*(x.depends_on for x in operands))
    return Sums(depends_on, chains_read=chains_read, is_gradient=any(x.is_gradient for x in operands))


def either(*options: Sums) -> Sums:
    """Of a value that may be any of these."""
    return dataclasses.replace(
        computed_from(*options),
        carries=frozenset().union(*(x.carries for x in options)),
        rounds=frozenset().union(*(x.rounds for x in options)),
        recurs=frozenset().union(*(x.recurs for x in options)),
        adds_to={accumulator: path for x in options for accumulator, path in x.adds_to.items()},
        chain=max((x.chain for x in options if x.chain), key=lambda chain: chain.roundings, default=None),
        state=frozenset().union(*(x.state for x in options)),
        updates={position: path for x in options for position, path in x.updates.items()},
    )


def as_accumulator(accumulator: Accumulator, sums: Sums) -> Sums:
    """Of a loop's carry as an iteration begins, or of what is read from a ref."""
    itself = frozenset({accumulator})
    return either(sums, Sums(depends_on=itself, carries=itself))


class Operand(NamedTuple):
    var: Var
    sums: Sums
    size: Size


def of_result(path: EqnPath, operands: Sequence[Operand], out: Var, bits: Iterator[int]) -> Sums:
    """Of `out`, a result of the equation that ends `path`. `bits` gives one for each new chain."""
    eqn = path[-1]
    name = eqn.primitive.name
    computed = computed_from(*(x.sums for x in operands))
    computed = dataclasses.replace(computed, is_gradient=computed.is_gradient or is_backward(path))
    if not primitives.is_float(out):
        return dataclasses.replace(computed, counts_for=_counts_for(name, operands))
    if name not in _KEEPS | ADDS | _RESCALES:
        return computed

    data = [x for x in operands if primitives.is_float(x.var)]
    kept = either(*(x.sums for x in data[: 1 if name == "div" else None]))
    result = dataclasses.replace(
        kept, depends_on=computed.depends_on, chains_read=computed.chains_read, is_gradient=computed.is_gradient
    )
    if name in _RESCALES and not any(x.size.is_scalar for x in data):
        result = dataclasses.replace(result, chain=None, state=frozenset(), updates={})
    if name in ADDS:
        result = _after_addition(path, operands, result, bits)
    return _rounded(result) if _rounds(eqn, out) else result


def _counts_for(name: str, operands: Sequence[Operand]) -> frozenset[Accumulator]:
    """A counter that is shifted, scaled or moved still has another value in each iteration."""
    if name in _KEEPS - {"gather", "dynamic_slice", "min", "max"} or name in ("add", "mul"):
        return frozenset().union(*(x.sums.counts_for for x in operands))
    return frozenset()


def _rounds(eqn: Eqn, out: Var) -> bool:
    return is_narrow(out) or eqn.params.get("mantissa_bits", 23) <= 10


def _rounded(sums: Sums) -> Sums:
    chain = sums.chain
    if chain is not None and not chain.is_rounded:
        chain = chain._replace(roundings=chain.roundings + 1, is_rounded=True)
    return dataclasses.replace(sums, rounds=sums.carries, chain=chain)


def _after_addition(path: EqnPath, operands: Sequence[Operand], merged: Sums, bits: Iterator[int]) -> Sums:
    first, *indices, second = operands  # A scatter has indices in between.
    pairs = [(first, second)] if indices else [(first, second), (second, first)]
    place = indices[0].size.constants if indices else None

    added_to = frozenset().union(*(total.sums.carries - term.sums.depends_on for total, term in pairs))
    if indices:  # At the counter, each iteration adds to other elements.
        added_to -= indices[0].sums.counts_for

    recurs = ((total.sums.carries & term.sums.depends_on) - term.sums.carries for total, term in pairs)

    def continues(chain: Chain | None, term: Operand) -> bool:
        return chain is not None and not chain.bit & term.sums.chains_read and chain.place == place

    continued = [total.sums.chain for total, term in pairs if continues(total.sums.chain, term)]
    chain = max(filter(None, continued), key=lambda x: x.roundings, default=None) or Chain(next(bits), 0, False, place)

    is_forward = not is_backward(path)
    updated = [total.sums.state for total, term in pairs if is_forward and _is_small_update(total, term)]
    return dataclasses.replace(
        merged,
        adds_to={**merged.adds_to, **dict.fromkeys(added_to, path)},
        recurs=merged.recurs.union(*recurs),
        chain=chain._replace(is_rounded=False),
        chains_read=merged.chains_read | chain.bit,
        updates={**dict.fromkeys(frozenset().union(*updated), path), **merged.updates},
    )


def _is_small_update(total: Operand, term: Operand) -> bool:
    """A moving average; or a term that is a gradient, or has a small factor such as a learning rate."""
    if total.size.factor < _LEAST_DECAY or term.size.is_constant:
        return False
    return total.size.factor < 1 or term.size.factor <= _SMALL_FACTOR or term.sums.is_gradient
