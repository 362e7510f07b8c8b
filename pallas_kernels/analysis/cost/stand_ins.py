"""Searches for the costliest values of the unknown integers that set the length of a grid or a loop.

Nothing says what such an array means, so each usual meaning is tried: lengths, sizes that share out a total, the
offsets of such shares, and ids. Each is tried at a ladder of scales, which includes the sizes of the arrays nearby. At
its costliest scale it is then tried in several arrangements: even, misaligned, skewed, and mostly tiny.

If the cost still grows far beyond those sizes, the shapes set no limit. This is a search and not a proof, so a margin
is added to what it finds. Values are taken not to be negative.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int

from pallas_kernels.analysis.cost.lazy_values import Unknown
from pallas_kernels.core.types import Shape

MARGIN = 1.1

_MOST_SHARES = 1024  # A longer axis is not taken for one of group sizes.
_LEAST_HORIZON = 1024
_HUGE = 2**24  # Beyond any length, yet small enough to add up a hundred in int32.

Pattern: TypeAlias = Callable[[Shape, int], np.ndarray]  # Values of a shape, at a scale.
Shares: TypeAlias = Int[np.ndarray, " parts"]
Sharing: TypeAlias = Callable[[int, int], Shares]  # Shares a total out among some parts.


class StandIn(NamedTuple):
    """Values for an unknown array."""

    pattern: Pattern
    scale: int

    def array(self, unknown: Unknown) -> np.ndarray:
        largest = _largest(unknown)
        values = self.pattern(unknown.shape or (1,), min(self.scale, largest))
        return np.minimum(values, largest).astype(unknown.dtype).reshape(unknown.shape)


Choice: TypeAlias = Mapping[Unknown, StandIn]
Expense: TypeAlias = Callable[[Choice], float]  # Infinite if there is no limit, and `IMPOSSIBLE` for such values.
IMPOSSIBLE = -math.inf


def _largest(unknown: Unknown) -> int:
    return min(np.iinfo(unknown.dtype).max, _HUGE) if unknown.largest is None else unknown.largest


# Ways to share out a total.


def _random_shares(total: int, parts: int) -> Shares:
    return np.random.default_rng(0).multinomial(total, np.full(parts, 1 / parts))


def _even_shares(total: int, parts: int) -> Shares:
    return np.diff(np.arange(parts + 1) * total // parts)


def _misaligned_shares(total: int, parts: int) -> Shares:
    """Even, but with each boundary one short of a round number."""
    ends = np.maximum(np.cumsum(_even_shares(total, parts))[:-1] - 1, 0)
    return np.diff(ends, prepend=0, append=total)


def _skewed_shares(total: int, parts: int) -> Shares:
    weights = 1 / np.arange(1, parts + 1)
    return np.random.default_rng(0).multinomial(total, weights / weights.sum())


def _ones_then_the_rest(total: int, parts: int) -> Shares:
    return np.diff(np.minimum(np.arange(parts), total), append=total)


def _the_rest_then_ones(total: int, parts: int) -> Shares:
    return _ones_then_the_rest(total, parts)[::-1]


def _all_in_one(total: int, parts: int) -> Shares:
    return np.pad([total], (0, parts - 1))


_SHARINGS = (
    _random_shares,
    _even_shares,
    _misaligned_shares,
    _skewed_shares,
    _ones_then_the_rest,
    _the_rest_then_ones,
    _all_in_one,
)


# Patterns.


def _constant(shape: Shape, scale: int) -> np.ndarray:
    return np.full(shape, scale)


def _one_less(shape: Shape, scale: int) -> np.ndarray:
    return np.full(shape, max(scale - 1, 0))


def _sizes(sharing: Sharing, shape: Shape, total: int) -> np.ndarray:
    return np.broadcast_to(sharing(total, shape[-1]), shape)


def _offsets(sharing: Sharing, shape: Shape, total: int) -> np.ndarray:
    shares = sharing(total, max(shape[-1] - 1, 1))
    return np.broadcast_to(np.cumsum([0, *shares])[-shape[-1] :], shape)


def _random_ids(shape: Shape, largest: int) -> np.ndarray:
    return np.random.default_rng(0).integers(largest, size=shape, endpoint=True)


def _alternating_ids(shape: Shape, largest: int) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape) % (largest + 1)


def _sorted_ids(sharing: Sharing, shape: Shape, largest: int) -> np.ndarray:
    size = math.prod(shape)
    ids = np.arange(min(largest + 1, size))
    return np.repeat(ids, sharing(size, len(ids))).reshape(shape)


# The patterns for each meaning. The first is the one that climbs the ladder of scales.
_LENGTHS = (_constant, _one_less)
_SIZES = tuple(functools.partial(_sizes, sharing) for sharing in _SHARINGS)
_OFFSETS = tuple(functools.partial(_offsets, sharing) for sharing in _SHARINGS)
_IDS: Sequence[Pattern] = (
    _random_ids,
    _alternating_ids,
    *(functools.partial(_sorted_ids, sharing) for sharing in _SHARINGS[2:]),
)


def _meanings(unknown: Unknown) -> list[Sequence[Pattern]]:
    if math.prod(unknown.shape) == 1:
        return [_LENGTHS]
    if unknown.largest is not None or unknown.shape[-1] > _MOST_SHARES:
        return [_LENGTHS, _IDS]
    return [_LENGTHS, _SIZES, _OFFSETS, _IDS]


# The search.


def all_ones(unknowns: Sequence[Unknown]) -> Choice:
    """The least values that leave no grid or loop empty."""
    return dict.fromkeys(unknowns, StandIn(_constant, 1))


def costliest(unknowns: Sequence[Unknown], sizes: Collection[int], expense: Expense) -> Choice | None:
    """Calls `expense` on many choices: first with all `unknowns` alike, and then with one changed at a time.

    Args:
      unknowns: the arrays to stand in for.
      sizes: the sizes of the arrays that they may index.
      expense: what a choice costs.

    Returns:
      The costliest choice, or None if there is no limit or no choice is possible.
    """
    search = _Search(dict.fromkeys(unknowns, StandIn(_constant, 0)), sizes, expense)
    try:
        search.vary(unknowns)
        if len(unknowns) > 1:
            for unknown in unknowns:
                search.vary([unknown])
    except _NoLimitError:
        return None
    return None if search.highest == IMPOSSIBLE else search.choice


class _NoLimitError(Exception):
    """Ends a search."""


class _Search:
    """Keeps the costliest `choice` so far, whose expense is `highest`."""

    def __init__(self, start: Choice, sizes: Collection[int], expense: Expense) -> None:
        self.choice = start
        self.highest = IMPOSSIBLE
        self._expense = expense
        self._horizon = 8 * max([*sizes, _LEAST_HORIZON // 8])
        powers = (8**n for n in range(math.ceil(math.log(self._horizon, 8))))
        self._ladder = sorted({0, *powers, *sizes, self._horizon})

    def vary(self, unknowns: Sequence[Unknown]) -> None:
        """Tries each pattern for all of `unknowns` at once. The other unknowns keep their values."""
        start = self.choice

        @functools.cache
        def attempt(pattern: Pattern, scale: int) -> float:
            choice = {**start, **dict.fromkeys(unknowns, StandIn(pattern, scale))}
            expense = self._expense(choice)
            if expense == math.inf:
                raise _NoLimitError
            if expense > self.highest:
                self.choice, self.highest = choice, expense
            return expense

        largest = max(map(_largest, unknowns))
        ladder = sorted({min(scale, largest) for scale in self._ladder})
        meanings = dict.fromkeys(patterns for unknown in unknowns for patterns in _meanings(unknown))
        if largest < _HUGE:
            ladder = sorted({*ladder, largest})
        for first, *others in meanings:
            scale = _costliest_scale(functools.partial(attempt, first), ladder)
            if largest == _HUGE and scale == self._horizon:  # At once, since attempts at this scale are slow.
                self._check_growth(functools.partial(attempt, first), 2 * self._horizon)
            for pattern in others:
                attempt(pattern, scale)

        if largest == _HUGE:
            for scale, (first, *_) in itertools.product((2 * self._horizon, _HUGE), meanings):
                self._check_growth(functools.partial(attempt, first), scale)

    def _check_growth(self, expense: Callable[[int], float], scale: int) -> None:
        """Random arrangements differ a little in cost at any scale. Growth is more than that."""
        highest = self.highest
        if expense(scale) > _GROWTH * highest:
            raise _NoLimitError


_GROWTH = 1.02


def _costliest_scale(expense: Callable[[int], float], ladder: Sequence[int]) -> int:
    """Climbs the ladder. If the cost falls after its highest rung, as it does past a valid range, finds where."""
    low = max(ladder, key=expense)
    high = next((scale for scale in ladder if scale > low), low)
    if expense(high) * MARGIN >= expense(low):
        return low
    halfway = (expense(low) + max(expense(high), 0)) / 2
    middle = low + 1  # The edge is usually at an array's size, which is a rung.
    while high - low > 1:
        low, high = (middle, high) if expense(middle) >= halfway else (low, middle)
        middle = (low + high) // 2
    return low
