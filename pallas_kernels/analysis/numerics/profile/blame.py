"""A value, its float64 shadow, and whose fault their difference is.

The difference is held as a few parts, each from one source. An equation is run in float64 on each source's parts alone,
which measures what becomes of them. So an error that is later masked, sliced away or scaled down loses its share, and a
line that only passes one on gets none. The smallest parts are merged, as are all those of a large array. A merged part
remembers only its sources' shares of it.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.analysis.findings import Place
from pallas_kernels.analysis.numerics.profile.retracing import widened

Array = Any  # A NumPy array; or a JAX one, for a dtype such as a random key's.
Evaluate = Callable[[Sequence[Array]], Sequence[Array]]

HUGE = 1e120  # Stands for an error that is not finite. Its square can still be summed.
_MOST_PARTS = 4
_MOST_SPLIT_ELEMENTS = 2**18
_MOST_RUNS = 8  # Of one equation, on parts.
_NEGLIGIBLE = 1e-3  # Of a part or a share, beside the largest.


class Source(NamedTuple):
    """Where some error is made, and why. For a choice that flipped, `choice` is where that was made."""

    place: Place
    cause: str
    is_backward: bool
    choice: Place | None = None


Shares = Mapping[Source, float]  # They add up to 1.


class Part(NamedTuple):
    """Some of a value's error. If it is the only part, `error` is None, to save memory."""

    error: Array | None
    shares: Shares

    @property
    def key(self) -> Hashable:
        """Parts of different operands that have the same key are one error, which may cancel itself."""
        return next(iter(self.shares)) if len(self.shares) == 1 else id(self.shares)


class NonFinite(NamedTuple):
    """Where a NaN or an infinity was made. `order` counts such events."""

    order: int
    place: Place
    what: str


@dataclasses.dataclass(frozen=True)
class Value:
    """One array of the program.

    Attributes:
      chip: as the chip computes it.
      shadow: as float64 does; or None if that is the same.
      parts: of their difference.
      origin: of the earliest NaN or infinity that it holds, if the program made that.
    """

    chip: Array
    shadow: Array | None = None
    parts: tuple[Part, ...] = ()
    origin: NonFinite | None = None

    def exact(self) -> Array:
        return widened(self.chip) if self.shadow is None else self.shadow

    def error_size(self) -> float:
        _, size = difference(widened(self.chip), self.exact())
        return size

    def with_only(self, parts: Sequence[Part]) -> Array:
        """The shadow with some of the error."""
        if not parts or len(parts) == len(self.parts):
            return widened(self.chip) if parts else self.exact()
        return self.shadow + sum(part.error for part in parts)  # type: ignore[misc, operator]

    def shares(self) -> Shares:
        return merged([(x.error, x.shares) for x in self.parts]) if self.parts else {}


def is_inexact(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def norm(x: Array) -> float:
    return math.sqrt(abs(np.vdot(x, x)))


def difference(a: Array, b: Array) -> tuple[Array, float]:
    """a − b and its norm. Integers differ by 1 or not at all, and equal infinities or two NaNs do not differ."""
    if jnp.issubdtype(a.dtype, jax.dtypes.extended):
        return np.zeros(a.shape), 0.0
    error = np.subtract(a, b) if is_inexact(a) else np.not_equal(a, b).astype(np.float64)
    size = norm(error)
    if not size < HUGE:
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        error = np.where(is_same, 0, np.where(np.abs(error) < HUGE, error, HUGE))
        size = norm(error)
    return error, size


def mixed(weighted: Sequence[tuple[float, Shares]]) -> Shares:
    """The shares of a mixture."""
    if len(weighted) == 1:
        return weighted[0][1]
    has_weight = any(weight > 0 for weight, _ in weighted)
    totals: dict[Source, float] = collections.defaultdict(float)
    for weight, shares in weighted:
        for source, share in shares.items():
            totals[source] += (weight if has_weight else 1) * share
    least = max(totals.values(), default=0) * _NEGLIGIBLE**2
    kept = {source: x for source, x in totals.items() if x >= least}
    total = sum(kept.values())
    return {source: x / total for source, x in kept.items()}


def merged(parts: Sequence[tuple[Array, Shares]]) -> Shares:
    """The shares of a sum of errors. Each counts by its projection on the sum, so one that is always alike adds up."""
    if len(parts) == 1:
        return parts[0][1]
    total = sum(error for error, _ in parts)
    return mixed([(abs(np.vdot(error, total)), shares) for error, shares in parts])


class Piece(NamedTuple):
    """A part in the making."""

    error: Array
    size: float
    shares: Shares


def passed_on(
    evaluate: Evaluate, args: Sequence[Value], exact: Sequence[Array], from_chip: Sequence[Array]
) -> list[list[Piece]]:
    """For each result, what the operands' errors have become.

    Args:
      evaluate: the equation, in float64.
      args: its operands.
      exact: its results on their shadows.
      from_chip: its results on their values on the chip.
    """
    totals = list(map(difference, from_chip, exact))
    groups = _groups(args)
    if len(groups) == 1 or len(groups) > _MOST_RUNS:
        shares = mixed([(x.error_size() ** 2 if len(groups) > 1 else 1, x.shares()) for x in args if x.parts])
        return [[Piece(error, size, shares)] if size else [] for error, size in totals]

    pieces: list[list[Piece]] = [[] for _ in exact]
    for group in groups if any(size for _, size in totals) else ():
        results = evaluate([x.with_only(parts) for x, parts in zip(args, group, strict=True)])
        shares = merged_by_size([part for parts in group for part in parts])
        for own, result, expected in zip(pieces, results, exact, strict=True):
            own.append(Piece(*difference(result, expected), shares))
    for own, (error, size) in zip(pieces, totals, strict=True):
        own.sort(key=lambda x: -x.size)
        if size:  # What the parts do only together goes to the largest.
            rest = error - sum(x.error for x in own[1:])
            own[0] = Piece(rest, norm(rest) if size < HUGE else size, own[0].shares)
        else:
            own.clear()
    return pieces


def merged_by_size(parts: Sequence[Part]) -> Shares:
    if len({part.key for part in parts}) == 1:
        return parts[0].shares
    return mixed([(norm(part.error) ** 2, part.shares) for part in parts])


def _groups(args: Sequence[Value]) -> list[list[Sequence[Part]]]:
    """For each run of the equation, the parts of each operand that it gets: by source, or else by operand."""
    keys = dict.fromkeys(part.key for x in args for part in x.parts)
    if len(keys) <= _MOST_RUNS:
        return [[[part for part in x.parts if part.key == key] for x in args] for key in keys]
    return [[x.parts if j == i else () for j, x in enumerate(args)] for i, own in enumerate(args) if own.parts]


def with_pieces(chip: Array, exact: Array, pieces: Sequence[Piece], origin: NonFinite | None) -> Value:
    """A value whose error is the sum of `pieces`."""
    by_key: dict[Hashable, Piece] = {}
    for piece in pieces:
        key = Part(None, piece.shares).key
        if earlier := by_key.get(key):
            error = earlier.error + piece.error
            piece = Piece(error, norm(error), piece.shares)
        by_key[key] = piece
    ranked = sorted((x for x in by_key.values() if x.size), key=lambda x: -x.size)
    if not ranked:
        return Value(chip, origin=origin)

    most = _MOST_PARTS if is_inexact(chip) and chip.size <= _MOST_SPLIT_ELEMENTS and ranked[0].size < HUGE else 1
    if len(ranked) > most:
        smallest = ranked[most - 1 :]
        shares = merged([(x.error, x.shares) for x in smallest])
        ranked[most - 1 :] = [Piece(sum(x.error for x in smallest) if most > 1 else None, 0, shares)]
    parts = tuple(Part(x.error if len(ranked) > 1 else None, x.shares) for x in ranked)
    return Value(chip, exact, parts, origin)
