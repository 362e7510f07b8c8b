"""Takes down what one core does while a translated kernel runs."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from pallas_kernels.analysis.cost import timeline
from pallas_kernels.analysis.cost.scalars import UNKNOWN, Scalar
from pallas_kernels.analysis.cost.timeline import Event, Route, Semaphore
from pallas_kernels.analysis.cost.usage import NOTHING, Usage
from pallas_kernels.core.chips import Chip

Table = dict[int, Scalar]  # The known elements of a buffer, by their flat position.
Positions = tuple[Scalar, Sequence[tuple[Scalar, int]]]  # An offset, and the size and the stride of each axis.

MOST_EVENTS = 2**25


def table_of(array: np.ndarray | None) -> Table:
    """The table of an operand, whose values may not be known."""
    return {} if array is None else dict(enumerate(array.ravel().tolist()))


def positions(offset: Scalar, axes: Sequence[tuple[Scalar, int]]) -> Sequence[int] | None:
    """The flat positions of a view's elements, if they are known."""
    if offset is UNKNOWN or any(size is UNKNOWN for size, _ in axes):
        return None
    steps = [[index * stride for index in range(size)] for size, stride in axes]
    return [offset + sum(step) for step in itertools.product(*steps)]


class Recorder:
    """The methods here are what a translated kernel calls.

    Attributes:
      events: what the core has done, in order.
      has_guessed: whether the best and the worst case may differ.
      unseen: the work that could not be counted.
    """

    def __init__(self, chip: Chip, worst_case: bool, most_events: int = MOST_EVENTS) -> None:
        self.events: list[Event] = []
        self.has_guessed = False
        self.unseen: set[str] = set()
        self._chip = chip
        self._worst_case = worst_case
        self._most_events = most_events
        # For each open branch on an unknown value, where in `events` each of its alternatives begins.
        self._guesses: list[list[int]] = []
        # Equal events are one object, so that each is priced once.
        self._start = functools.cache(timeline.Start)
        self._wait = functools.cache(timeline.Wait)
        self._choice = functools.cache(self._choose)

    # Copies.

    def start(self, semaphore: Semaphore, size: Scalar, most: int, route: Route, padding: float) -> None:
        """Starts a copy of `size` bytes, which cannot exceed `most`."""
        self.events.append(self._start(semaphore, self._settled(size, most), route, padding))

    def wait(self, semaphore: Semaphore, size: Scalar, most: int) -> None:
        """Waits for `size` bytes, which cannot exceed `most`."""
        self.events.append(self._wait(semaphore, self._settled(size, most)))

    def _settled(self, size: Scalar, most: int) -> int:
        if size is not UNKNOWN:
            return max(size, 0)
        self.has_guessed = True
        return most if self._worst_case else 0

    # Tables.

    def write(self, table: Table, position: Scalar, value: Scalar) -> None:
        """Stores a scalar."""
        if position is UNKNOWN:
            table.clear()
        else:
            table[position] = UNKNOWN if self._guesses else value

    def copy_contents(self, source: Table, read: Positions, target: Table, written: Positions) -> None:
        """Does to the tables what a copy does."""
        if not source and not target:
            return
        targets = positions(*written)
        if targets is None:
            target.clear()
            return
        sources = None if self._guesses else positions(*read)
        values = [source.get(position, UNKNOWN) for position in sources or ()]
        target.update(zip(targets, itertools.chain(values, itertools.repeat(UNKNOWN)), strict=False))

    # What depends on data.

    def gives_up(self, condition: Scalar) -> bool:
        """Whether to leave a loop after an iteration, although its condition was not false."""
        if condition is UNKNOWN:
            self.unseen.add("further iterations of a kernel's loop, whose length depends on data")
            return True
        self.check_length()
        return False

    def check_length(self) -> None:
        """Stops a kernel that would take too long to follow, or that never ends."""
        most = self._most_events
        if len(self.events) > most:
            raise ValueError(f"fn: expected kernels of at most {most} iterations, branches and copies, got more")

    def begin_guess(self) -> None:
        """The branches that follow all run, one after another."""
        self._guesses.append([len(self.events)])

    def end_branch(self) -> None:
        self._guesses[-1].append(len(self.events))

    def end_guess(self) -> None:
        """Keeps the events of one of those branches."""
        bounds = self._guesses.pop()
        branches = tuple(tuple(self.events[start:stop]) for start, stop in itertools.pairwise(bounds))
        self.events[bounds[0] :] = self._choice(branches)

    def _choose(self, branches: tuple[tuple[Event, ...], ...]) -> Sequence[Event]:
        """The slowest branch, with the most of each count that any has. In the best case, the fastest and the least."""
        choose = max if self._worst_case else min
        totals = [timeline.totals(branch, self._chip) for branch in branches]
        chosen = choose(range(len(branches)), key=lambda index: totals[index].serial_seconds)
        usages = [total.usage for total in totals]
        self.has_guessed |= any(usage != usages[0] for usage in usages)
        extreme = functools.reduce(lambda a, b: Usage.combine(a, choose, b), usages)
        lacking = extreme + usages[chosen] * -1
        counts = Usage(
            hbm_bytes=lacking.hbm_bytes,
            matmul_flops=lacking.matmul_flops,
            vector_ops=lacking.vector_ops,
            transcendentals=lacking.transcendentals,
        )
        return [*branches[chosen], timeline.Work(counts, block=NOTHING)]  # Part of no block, so it takes no time.
