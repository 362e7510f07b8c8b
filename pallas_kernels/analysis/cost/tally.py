"""Costs that are still being added up: for the best and the worst case, and for many devices or iterations at once."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from pallas_kernels.analysis.cost import result
from pallas_kernels.analysis.cost.result import Estimate
from pallas_kernels.analysis.findings import SourceLine

BEST = 0
WORST = 1
# A row for `BEST` and one for `WORST`. There is a column for each case, or one for all of them.
Amounts: TypeAlias = Float[np.ndarray, "2 #cases"]
Rows: TypeAlias = Int[np.ndarray, " cases"]  # Some cases, by number.

_BUSY = "busy "  # The figure "busy mxu" is `Estimate.busy["mxu"]`.


class Entry(NamedTuple):
    """What an amount is of."""

    figure: str  # One of `result.ADDITIVE`, or a unit's busy time.
    part: str  # Its key in `Estimate.parts`.
    place: SourceLine | None  # None until the caller says which line is to blame.


@dataclasses.dataclass(frozen=True)
class Tally:
    """The costs of some work.

    Attributes:
      amounts: what adds up.
      vmem_bytes: the most VMEM that each part needs.
      unseen: as in `Estimate`.
      assumed: as in `Estimate`.
    """

    amounts: dict[Entry, Amounts] = dataclasses.field(default_factory=dict)
    vmem_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    unseen: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()

    def map(self, function: Callable[[Amounts], Amounts]) -> "Tally":
        """`function` of each amount."""
        return dataclasses.replace(self, amounts={entry: function(x) for entry, x in self.amounts.items()})

    def take(self, rows: Rows) -> "Tally":
        """The tally of some cases, which may repeat."""
        return self.map(lambda x: x if x.shape[1] == 1 else x[:, rows])

    def scatter(self, rows: Rows, cases: int) -> "Tally":
        """A tally of `cases` cases, in which each of this one's is added to that of its number in `rows`."""

        def scattered(amounts: Amounts) -> Amounts:
            return np.stack([np.bincount(rows, np.broadcast_to(x, rows.shape), cases) for x in amounts])

        return self.map(scattered)

    def at(self, place: SourceLine) -> "Tally":
        """With all of it blamed on one line."""
        return dataclasses.replace(self, amounts={entry._replace(place=place): x for entry, x in self.amounts.items()})

    def assuming(self, what: str) -> "Tally":
        return dataclasses.replace(self, assumed=(*self.assumed, what))

    def sum_of(self, figure: str) -> Amounts:
        """One figure, over all parts and lines."""
        return sum((x for entry, x in self.amounts.items() if entry.figure == figure), np.zeros((2, 1)))

    def expense(self) -> float:
        """Ranks worst cases. Work counts even while it hides behind another unit's."""
        times = (x for entry, x in self.amounts.items() if entry.figure == "seconds" or entry.figure.startswith(_BUSY))
        return float(sum(x[WORST].mean() for x in times))

    def unbounded(self) -> "Tally":
        """With no limit to how often it is done."""
        return self.map(lambda x: np.stack([x[BEST], np.where(x[WORST] > 0, math.inf, 0)]))

    def with_margin(self, factor: float) -> "Tally":
        """With the worst case multiplied by `factor`, in those figures that differ from the best case."""
        varies = {figure: np.any(np.diff(self.sum_of(figure), axis=0)) for figure in _figures([self])}
        amounts = {entry: x * [[1], [factor]] if varies[entry.figure] else x for entry, x in self.amounts.items()}
        return dataclasses.replace(self, amounts=amounts)

    def busiest(self, end: int) -> Estimate:
        """The estimate of the case that takes longest, at the `BEST` or the `WORST` end."""
        case = self.take(np.argmax(self.sum_of("seconds")[end], keepdims=True))
        figures: dict[str, dict[str, float]] = {}
        seconds: dict[SourceLine, float] = {}
        for entry, amounts in case.amounts.items():
            amount = amounts[end].item()
            of_part = figures.setdefault(entry.part, {})
            of_part[entry.figure] = of_part.get(entry.figure, 0) + amount
            if entry.figure == "seconds" and entry.place:
                seconds[entry.place] = seconds.get(entry.place, 0) + amount
        parts = {name: _as_estimate(x, self.vmem_bytes.get(name, 0)) for name, x in figures.items()}
        whole = result.total(list(parts.values()))
        lines = result.lines(seconds)
        return dataclasses.replace(whole, parts=parts, lines=lines, unseen=self.unseen, assumed=self.assumed)


def of(part: str, best: Estimate, worst: Estimate) -> Tally:
    """One launch, which is the same in all cases."""
    least, most = _as_figures(best), _as_figures(worst)
    amounts = {Entry(figure, part, None): np.array([[least.get(figure, 0)], [x]], float) for figure, x in most.items()}
    return Tally(amounts, {part: worst.vmem_bytes}, worst.unseen)


def total(tallies: Sequence[Tally]) -> Tally:
    """All of these, one after another."""
    amounts: dict[Entry, Amounts] = {}
    vmem_bytes: dict[str, int] = {}
    for tally in tallies:
        for entry, x in tally.amounts.items():
            amounts[entry] = amounts[entry] + x if entry in amounts else x
        for part, nbytes in tally.vmem_bytes.items():
            vmem_bytes[part] = max(nbytes, vmem_bytes.get(part, 0))
    return Tally(amounts, vmem_bytes, _each_once(x.unseen for x in tallies), _each_once(x.assumed for x in tallies))


def side_by_side(tallies: Sequence[Tally]) -> Tally:
    """A tally with one case for each of these, which have one case each."""
    if len(tallies) == 1:
        return tallies[0]
    return total([x.scatter(np.array([case]), len(tallies)) for case, x in enumerate(tallies)])


def either(options: Sequence[Tally]) -> Tally:
    """One of these. For each figure, the worst case is the option with the most of it, and the best has the least."""
    chosen = {}
    for figure in _figures(options):
        sums = np.stack(np.broadcast_arrays(*(option.sum_of(figure) for option in options)))
        chosen[figure] = np.stack([sums[:, BEST].argmin(axis=0), sums[:, WORST].argmax(axis=0)])

    def where_chosen(number: int, option: Tally) -> Tally:
        amounts = {entry: np.where(chosen[entry.figure] == number, x, 0) for entry, x in option.amounts.items()}
        return dataclasses.replace(option, amounts=amounts)

    return total([where_chosen(number, option) for number, option in enumerate(options)])


def _figures(tallies: Sequence[Tally]) -> set[str]:
    return {entry.figure for tally in tallies for entry in tally.amounts}


def _each_once(groups: Iterable[Sequence[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for group in groups for text in group))


def _as_figures(estimate: Estimate) -> dict[str, float]:
    busy = {_BUSY + unit: seconds for unit, seconds in estimate.busy.items()}
    return {name: getattr(estimate, name) for name in result.ADDITIVE} | busy


def _as_estimate(figures: dict[str, float], vmem_bytes: int) -> Estimate:
    busy = {figure.removeprefix(_BUSY): x for figure, x in figures.items() if figure.startswith(_BUSY)}
    return result.from_figures(figures, busy, vmem_bytes)
