"""A program as the fusions, kernels, loops and branches that a device goes through, before any table is computed."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from pallas_kernels.analysis.cost.lazy_values import Index, LazyValue
from pallas_kernels.analysis.cost.result import Estimate
from pallas_kernels.analysis.cost.usage import NOTHING, Usage
from pallas_kernels.analysis.walker import EqnPath


@dataclasses.dataclass(eq=False)
class Fusion:
    """One of XLA's fusions, or a collective. It costs the same whatever the data."""

    path: EqnPath
    estimate: Estimate
    usage: Usage = NOTHING  # What the estimate was made from, for fitting the rates.

    @property
    def indices(self) -> frozenset[Index]:
        return frozenset()


@dataclasses.dataclass(eq=False)
class Kernel:
    """A `pallas_call`, with those of its `pipeline.scalar_operands` that are followed, by position."""

    path: EqnPath
    scalars: dict[int, LazyValue]

    @functools.cached_property
    def indices(self) -> frozenset[Index]:
        return indices_of(self.scalars.values())


@dataclasses.dataclass(eq=False)
class Loop:
    """A `scan` or a `while`. Its `count` of iterations is None if that is not followed."""

    path: EqnPath
    count: LazyValue | None
    iteration: Index
    body: list["Work"]

    @functools.cached_property
    def indices(self) -> frozenset[Index]:
        return indices_of([self.count, *self.body]) - {self.iteration}


@dataclasses.dataclass(eq=False)
class Branch:
    """A `cond`. `which` of its `options` is taken is None if that is not followed."""

    path: EqnPath
    which: LazyValue | None
    options: list[list["Work"]]

    @functools.cached_property
    def indices(self) -> frozenset[Index]:
        return indices_of([self.which, *(work for option in self.options for work in option)])


Work: TypeAlias = Fusion | Kernel | Loop | Branch


def indices_of(parts: Iterable[Work | LazyValue | None]) -> frozenset[Index]:
    """The devices' positions and the iterations that any of `parts` depends on."""
    return frozenset().union(*(part.indices for part in parts if part is not None))


def kernels(schedule: Sequence[Work]) -> Iterator[Kernel]:
    """Every kernel, whether or not it is reached."""
    for work in schedule:
        if isinstance(work, Kernel):
            yield work
        elif isinstance(work, Loop):
            yield from kernels(work.body)
        elif isinstance(work, Branch):
            for option in work.options:
                yield from kernels(option)
