"""Prices a schedule: computes the tables that steer it on each device and in each iteration, and adds up the work."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from pallas_kernels.analysis import findings
from pallas_kernels.analysis.cost import lazy_values, memory, pipeline, result, schedule, stand_ins, tally
from pallas_kernels.analysis.cost.lazy_evaluation import Distinct, Graph
from pallas_kernels.analysis.cost.lazy_values import Index, LazyValue, Result, Unknown
from pallas_kernels.analysis.cost.result import Estimate
from pallas_kernels.analysis.cost.schedule import Branch, Fusion, Kernel, Loop, Work
from pallas_kernels.analysis.cost.stand_ins import Choice
from pallas_kernels.analysis.cost.tally import Rows, Tally
from pallas_kernels.analysis.walker import Eqn
from pallas_kernels.core.chips import Chip

Scalars = dict[int, np.ndarray]  # The known operands that steer a kernel, by position.

_DEPENDS_ON_DATA = "depends on data"  # In `Pipeline.unseen`, this marks a count that has no limit.
_MOST_ITERATIONS = 2**20  # Of a loop whose iterations differ, over all devices.
_MOST_TABLE_WORK = 2**33  # The elements that may be computed for the tables of those iterations.
_MOST_STAND_IN_EVENTS = 2**21  # Fewer than for real tables, since a search follows a kernel dozens of times.
_SORT_WORK = 256  # Sorting an element takes about as long as computing this many.


class Cases(NamedTuple):
    """Some devices, or some iterations on them. `positions` has each index's value in each of `size` cases."""

    size: int
    positions: dict[Index, Int[np.ndarray, " cases"]]

    def take(self, rows: Rows) -> "Cases":
        return Cases(len(rows), {index: x[rows] for index, x in self.positions.items()})

    def columns(self, indices: Sequence[Index]) -> Int[np.ndarray, "cases indices"]:
        return np.array([self.positions[index] for index in indices], int).reshape(len(indices), self.size).T

    def distinct(self, indices: frozenset[Index]) -> tuple["Cases", Rows]:
        """The cases that differ in `indices`, in order, and which of them each of these is."""
        kept = [index for index in self.positions if index in indices]
        if not kept:
            return Cases(1, {}), np.zeros(self.size, int)
        rows, of_case = np.unique(self.columns(kept), axis=0, return_inverse=True)
        return Cases(len(rows), dict(zip(kept, rows.T, strict=True))), of_case.ravel()


Price = Callable[[Cases, Choice], Tally]


class _ImpossibleError(Exception):
    """Stand-ins have led a kernel outside its arrays, which real values may not do."""


class Pricer:
    """Prices schedules for one chip.

    Attributes:
      chip: the TPU.
      most_tables: how many different tables of one kernel are followed through its grid.
    """

    most_tables = 512

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._graph = functools.cache(Graph)
        self._kernels: dict[Hashable, Tally] = {}
        self._calls: dict[Hashable, Tally] = {}

    def price(self, program: Sequence[Work], mesh: Sequence[Index]) -> Tally:
        """The program's cost on each device. Axes of `mesh` along which all devices do the same count as one case."""
        axes = [axis for axis in mesh if axis in schedule.indices_of(program)]
        devices = math.prod(axis.size for axis in axes)
        positions = np.indices([axis.size for axis in axes]).reshape(len(axes), devices)
        return self._sequence(program, Cases(devices, dict(zip(axes, positions, strict=True))), {})

    def _sequence(self, program: Sequence[Work], cases: Cases, chosen: Choice) -> Tally:
        return tally.total([self._work(work, cases, chosen) for work in program])

    def _work(self, work: Work, cases: Cases, chosen: Choice) -> Tally:
        if isinstance(work, Fusion):
            return tally.of("xla", work.estimate, work.estimate).at(findings.users_line(work.path))
        distinct, of_case = cases.distinct(work.indices)
        if isinstance(work, Kernel):
            cost = self._kernel(work, distinct, chosen).at(findings.users_line(work.path))
        elif isinstance(work, Loop):
            cost = self._loop(work, distinct, chosen)
        else:
            cost = self._branch(work, distinct, chosen)
        return cost.take(of_case)

    def _evaluate(self, wanted: Sequence[LazyValue], cases: Cases, chosen: Choice) -> Distinct:
        graph = self._graph(tuple(wanted))
        return graph.evaluate(cases.columns(graph.indices), [chosen[x].array(x) for x in graph.unknowns])

    def _number(self, value: LazyValue | None, cases: Cases, chosen: Choice) -> Int[np.ndarray, " cases"] | None:
        """A scalar in each case, if it is known."""
        if value is None or not _is_settled(value, chosen):
            return None
        distinct = self._evaluate([value], cases, chosen)
        return np.array([int(x) for (x,) in distinct.values])[distinct.of_case]

    # Branches and loops.

    def _branch(self, branch: Branch, cases: Cases, chosen: Choice) -> Tally:
        which = self._number(branch.which, cases, chosen)
        if which is None:
            return tally.either([self._sequence(option, cases, chosen) for option in branch.options])
        costs = []
        for number in np.unique(which):
            rows = np.flatnonzero(which == number)
            costs.append(self._sequence(branch.options[number], cases.take(rows), chosen).scatter(rows, cases.size))
        return tally.total(costs)

    def _loop(self, loop: Loop, cases: Cases, chosen: Choice) -> Tally:
        unknowns = () if loop.count is None else loop.count.unknowns
        what = f"the length of the `while_loop` at {findings.users_line(loop.path)}"
        return self.bounded(functools.partial(self._all_iterations, loop), what, unknowns, loop.path[-1], cases, chosen)

    def _all_iterations(self, loop: Loop, cases: Cases, chosen: Choice) -> Tally:
        counts = self._number(loop.count, cases, chosen)
        iterations_differ = loop.iteration in schedule.indices_of(loop.body)
        most = _MOST_ITERATIONS if iterations_differ else math.inf
        if counts is None or counts.max() >= min(most, loop.iteration.size + (loop.path[-1].primitive.name == "scan")):
            first = Cases(cases.size, cases.positions | {loop.iteration: np.zeros(cases.size, int)})
            reason = _DEPENDS_ON_DATA if counts is None else "is too great to follow"
            unseen = (
                f"further iterations of the `while_loop` at {findings.users_line(loop.path)}, whose length {reason}"
            )
            return tally.total([self._sequence(loop.body, first, chosen).unbounded(), Tally(unseen=(unseen,))])

        running = np.flatnonzero(counts)
        if not running.size:
            return Tally()
        if not iterations_differ:
            once = self._sequence(loop.body, cases.take(running), chosen)
            return once.map(lambda amounts: amounts * counts[running]).scatter(running, cases.size)

        def one_by_one(rows: Rows) -> Tally:
            owners = np.repeat(np.arange(len(rows)), counts[rows])
            iterations = np.concatenate([np.arange(count) for count in counts[rows]])
            each = Cases(len(owners), cases.take(rows[owners]).positions | {loop.iteration: iterations})
            return self._sequence(loop.body, each, chosen).scatter(owners, len(rows)) if each.size else Tally()

        affordable = min(_MOST_ITERATIONS, _MOST_TABLE_WORK // max(_table_work(loop), 1))
        return _sampled(one_by_one, cases.size, max(affordable // counts.max(), 2), "devices")

    # Kernels.

    def _kernel(self, kernel: Kernel, cases: Cases, chosen: Choice) -> Tally:
        """The layers of a model usually launch the same kernel on tables that are made in the same way."""
        eqn = kernel.path[-1]
        graph = self._graph(tuple(kernel.scalars.values()))
        inputs = (*map(id, graph.arrays), *((x.shape, x.largest, chosen.get(x)) for x in graph.unknowns))
        key = (eqn, graph, tuple(kernel.scalars), inputs, cases.columns(graph.indices).tobytes())
        if key not in self._kernels:
            launch = functools.partial(self._launch, kernel)
            what = f"the tables of `{pipeline.kernel_name(eqn)}`"
            unknowns = lazy_values.unknowns_of(kernel.scalars.values())
            self._kernels[key] = self.bounded(launch, what, unknowns, eqn, cases, chosen)
        return self._kernels[key]

    def _launch(self, kernel: Kernel, cases: Cases, chosen: Choice) -> Tally:
        known = {position: x for position, x in kernel.scalars.items() if _is_settled(x, chosen)}
        distinct = self._evaluate(list(known.values()), cases, chosen)
        has_stand_ins = any(x.unknowns for x in known.values())

        def calls(rows: Rows) -> Tally:
            tables = (dict(zip(known, distinct.values[row], strict=True)) for row in rows)
            return tally.side_by_side([self.call(kernel, scalars, has_stand_ins) for scalars in tables])

        what = f"tables of `{pipeline.kernel_name(kernel.path[-1])}`"
        return _sampled(calls, len(distinct.values), self.most_tables, what).take(distinct.of_case)

    def call(self, kernel: Kernel, scalars: Scalars, has_stand_ins: bool) -> Tally:
        """One launch of a kernel, with these tables."""
        eqn = kernel.path[-1]
        key = (eqn, has_stand_ins, *((position, x.tobytes()) for position, x in scalars.items()))
        if key not in self._calls:
            self._calls[key] = (_call_on_stand_ins if has_stand_ins else _call)(eqn, scalars, self.chip)
        return self._calls[key]

    # What depends on data.

    def bounded(
        self, price: Price, what: str, unknowns: Sequence[Unknown], eqn: Eqn, cases: Cases, chosen: Choice
    ) -> Tally:
        """`price`, with the costliest stand-ins for `unknowns` if it has no limit without them.

        An unknown branch or block needs none, since it can be counted as the costliest at every step.
        """
        as_it_is = price(cases, chosen)
        unknowns = [x for x in unknowns if x not in chosen]
        if not unknowns or as_it_is.expense() < math.inf:
            return as_it_is

        ends = cases.take(np.unique([0, cases.size - 1]))
        tried: list[Tally] = []

        def expense(choice: Choice) -> float:
            try:
                tried.append(price(ends, {**chosen, **choice}))
            except _ImpossibleError:
                return stand_ins.IMPOSSIBLE
            return tried[-1].expense()

        def is_needed(unknown: Unknown) -> bool:
            others = [x for x in unknowns if x is not unknown]
            return not others or not math.isfinite(expense(stand_ins.all_ones(others)))

        needed = [x for x in unknowns if is_needed(x)] or unknowns
        tried.clear()
        sizes = {size for var in (*eqn.invars, *eqn.outvars) for size in getattr(var.aval, "shape", ())}
        costliest = stand_ins.costliest(needed, sizes, expense)
        if costliest is None:
            return as_it_is

        at_the_ends = tally.either(tried)
        options = [at_the_ends.take(np.array([end])) for end in range(ends.size)]
        if cases.size > ends.size:  # A known table may give more work to a device in between.
            options.append(price(cases, {**chosen, **costliest}))
        assumption = f"the costliest values that a search found for {what}"
        if all(math.prod(x.shape) == 1 for x in needed):  # A single number has no arrangements that could be missed.
            return tally.either(options).assuming(assumption)
        return tally.either(options).with_margin(stand_ins.MARGIN).assuming(f"{assumption}, and a tenth more")


def _is_settled(value: LazyValue, chosen: Choice) -> bool:
    return all(unknown in chosen for unknown in value.unknowns)


def _sampled(price: Callable[[Rows], Tally], size: int, most: int, what: str) -> Tally:
    """`price` of `size` cases. If they are more than `most`, some are priced as either of the nearest that are."""
    every_row = np.arange(size)
    if size <= most:
        return price(every_row)
    rows = np.linspace(0, size - 1, most).round().astype(int)
    cost = price(rows)
    before = np.searchsorted(rows, every_row, side="right") - 1
    after = np.searchsorted(rows, every_row, side="left")
    assumption = f"that {most} evenly spaced {what}, of {size}, stand for those between them"
    return tally.either([cost.take(before), cost.take(after)]).assuming(assumption)


def _table_work(loop: Loop) -> int:
    """Roughly how many elements are computed for the tables of one iteration."""
    tables = [x for kernel in schedule.kernels(loop.body) for x in kernel.scalars.values()]
    work = 0
    for value in lazy_values.dependencies_first(tables):
        if isinstance(value, Result) and loop.iteration in value.indices:
            eqn = value.equation.eqn
            work += eqn.outvars[value.position].aval.size * (_SORT_WORK if eqn.primitive.name == "sort" else 1)
    return work


def _call(eqn: Eqn, scalars: Scalars, chip: Chip) -> Tally:
    return _both_cases(pipeline.Pipeline(eqn, scalars, chip, worst_case=True), scalars, chip)


def _call_on_stand_ins(eqn: Eqn, scalars: Scalars, chip: Chip) -> Tally:
    """Stand-ins may be nonsense to a kernel."""
    bounds = range(eqn.params["grid_mapping"].num_dynamic_grid_bounds)
    if any(scalars.get(position, 0) < 0 for position in bounds):
        raise _ImpossibleError
    try:
        call = pipeline.Pipeline(eqn, scalars, chip, worst_case=True, most_events=_MOST_STAND_IN_EVENTS)
        if call.num_steps and any(leaves_array(window) for window in call.windows):
            raise _ImpossibleError
        return _both_cases(call, scalars, chip)
    except ValueError:  # It has more steps than can be followed.
        return _call(eqn, {}, chip)


def leaves_array(window: pipeline.Window) -> bool:
    """Whether a block is known to begin outside its array, as only one with padding may."""
    if not window.is_known or any(any(getattr(dim, "padding", ())) for dim in window.mapping.block_shape):
        return False
    axes = zip(window.known_starts, window.mapping.array_aval.shape, strict=True)
    return any(starts.min() < 0 or starts.max() >= max(size, 1) for starts, size in axes)


def _both_cases(call: pipeline.Pipeline, scalars: Scalars, chip: Chip) -> Tally:
    """`call` is the worst case."""
    worst = _estimate(call)
    best = _estimate(pipeline.Pipeline(call.kernel, scalars, chip, worst_case=False)) if call.has_guessed else worst
    name = pipeline.kernel_name(call.kernel)
    if any(_DEPENDS_ON_DATA in what for what in worst.unseen):
        unseen = tuple(f"in `{name}`, {what}" if _DEPENDS_ON_DATA in what else what for what in worst.unseen)
        worst = dataclasses.replace(result.without_limit(worst), unseen=unseen)
    return tally.of(name, best, worst)


def _estimate(call: pipeline.Pipeline) -> Estimate:
    vmem_bytes = sum(memory.needed(call.kernel, "vmem").values())
    cost = call.cost()
    estimate = result.from_usage(cost.usage, cost.seconds, cost.busy, call.num_steps, vmem_bytes)
    return dataclasses.replace(estimate, unseen=tuple(call.unseen))
