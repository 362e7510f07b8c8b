"""Counts a function's work on a TPU, and models its time.

This file follows the code outside kernels, and lists it as a `schedule`. Elementwise work fuses into whatever consumes
it. A dot, a reduction or a kernel ends the fusion and stores its result. That is close to what XLA does, but only a
kernel's traffic is exact.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike
from jaxtyping import PyTree

from pallas_kernels.analysis import primitives, private, tracing, walker
from pallas_kernels.analysis.cost import (
    collectives,
    fusion,
    lazy_flow,
    lazy_values,
    liveness,
    pipeline,
    pricing,
    result,
    schedule,
    tally,
    units,
)
from pallas_kernels.analysis.cost.collectives import Traffic
from pallas_kernels.analysis.cost.lazy_values import Given, Index, LazyValue, TripCount, Unknown
from pallas_kernels.analysis.cost.result import Estimate
from pallas_kernels.analysis.cost.schedule import Work
from pallas_kernels.analysis.cost.splits import Splits, partitions
from pallas_kernels.analysis.cost.tally import Tally
from pallas_kernels.analysis.cost.usage import NOTHING, Usage
from pallas_kernels.analysis.walker import Eqn, EqnPath, Jaxpr, Var
from pallas_kernels.core import chips

_MOST_WHILE_ITERATIONS = 2**22  # A loop that is still going by then is taken to be endless.
_AUTOMATIC_AXES = (
    "the collectives that XLA adds along automatic mesh axes. Work outside `shard_map` was divided among all those "
    "that split any of its operands, which XLA may not manage"
)


def estimate(fn: Callable[..., PyTree], *args: PyTree, on: str = "v6e", **kwargs: PyTree) -> Estimate:
    """Estimates the work and the time of `fn(*args, **kwargs)` on a TPU, without running it.

    Args:
      fn: any JAX function, with or without Pallas kernels in it.
      *args: its arguments. Arrays may be `ShapeDtypeStruct`s. Pass real values for those that steer a grid, such as
        group sizes.
      on: the TPU: "v5e", "v5p", "v6e" or "7x".
      **kwargs: its keyword arguments.

    Returns:
      The counts for the busiest device, its peak of memory, a modelled time, and the lines that take it.

    Raises:
      ValueError: if `on` is unknown, or a kernel has more than 4,194,304 grid steps.
    """
    chip = chips.named(on)
    with tracing.for_chip(on):
        traced = tracing.trace(fn, *args, **kwargs)
    program = read(traced, chip)
    costs = pricing.Pricer(chip).price(program.schedule, program.mesh)
    unseen = [f"the work inside `{path[-1].primitive.name}`" for path in program.opaque]
    if program.has_automatic_work:
        unseen.append(_AUTOMATIC_AXES)
    costs = tally.total([costs, Tally(unseen=tuple(unseen))])
    best = dataclasses.replace(costs.busiest(tally.BEST), peak_hbm_bytes=program.peak.nbytes)
    worst = dataclasses.replace(costs.busiest(tally.WORST), peak_hbm_bytes=program.peak.nbytes)
    return worst if best == worst else dataclasses.replace(worst, _best=best)


class Program(NamedTuple):
    """What can be said of a call before any table is computed.

    Attributes:
      jaxpr: the call, without dead code.
      schedule: what a device goes through.
      mesh: a device's position along each axis that any `shard_map` takes over.
      peak: the most HBM that a device holds.
      opaque: the equations outside kernels whose work could not be counted.
      has_automatic_work: whether any work was divided along automatic mesh axes.
    """

    jaxpr: Jaxpr
    schedule: list[Work]
    mesh: list[Index]
    peak: liveness.Peak
    opaque: list[EqnPath]
    has_automatic_work: bool


def read(traced: tracing.Traced, chip: chips.Chip) -> Program:
    """The program that `chip` would run."""
    jaxpr = private.without_dead_code(private.expanded(traced.jaxpr))
    splits = Splits(jaxpr, traced.arrays)
    estimator = Estimator(chip, splits)
    work = estimator.schedule(jaxpr, traced.arrays)
    peak = liveness.peak(jaxpr, splits, chip.name, traced.updated)
    return Program(jaxpr, work, list(estimator.mesh.values()), peak, estimator.opaque, estimator.has_automatic_work)


@dataclasses.dataclass
class XlaValue:
    """An array outside kernels.

    Attributes:
      sources: the bytes of each buffer in HBM that a fusion would read to compute it. The keys only tell buffers apart.
      is_stored: whether it is in HBM itself. If not, it is computed inside whatever consumes it.
      contents: how to compute it, if it could lead to a table.
      path: the equation that made it, if it is not stored.
      relayout: the reshape or transpose that made it, if one did.
      holds_dot: whether it is a dot's result, or follows from one, within a fusion that is still open.
    """

    sources: dict[object, int]
    is_stored: bool
    contents: LazyValue | None = None
    path: EqnPath = ()
    relayout: "_Relayout | None" = None
    holds_dot: bool = False


class _Relayout(NamedTuple):
    eqn: Eqn
    operand: XlaValue


@dataclasses.dataclass
class _Region:
    """The program, a branch or a loop's body, while it is being walked. No fusion crosses its edge."""

    work: list[Work] = dataclasses.field(default_factory=list)
    unfused: Usage = NOTHING  # Arithmetic that will be part of the next fusion.
    dot_results: dict[object, int] = dataclasses.field(default_factory=dict)  # Of the last fusion, if it held a dot.


class Estimator(walker.Walker[XlaValue]):
    """Walks the code outside kernels.

    Attributes:
      chip: the TPU that runs it.
      mesh: a device's position along each manual axis met so far, by the axis's name and size.
      opaque: as in `Program`.
      has_automatic_work: as in `Program`.
    """

    def __init__(self, chip: chips.Chip, splits: Splits) -> None:
        self.chip = chip
        self.mesh: dict[tuple[str, int], Index] = {}
        self.opaque: list[EqnPath] = []
        self.has_automatic_work = False
        self._splits = splits
        self._manual_axes: lazy_flow.MeshIndices = {}  # Those of the enclosing `shard_map`s.
        self._region = _Region()
        self._fused_onward: set[Var] = set()
        self._returned: set[Var] = set()  # The outputs of the program, of branches and of loops' bodies.

    def walk(self, jaxpr: Jaxpr, args: Sequence[XlaValue]) -> list[XlaValue]:
        self._fused_onward |= fusion.fused_onward(jaxpr)
        return super().walk(jaxpr, args)

    def schedule(self, jaxpr: Jaxpr, arrays: Sequence[tracing.Argument]) -> list[Work]:
        """The work of `jaxpr` on `arrays`, which begin in HBM."""
        inputs = zip(walker.inputs(jaxpr), arrays, strict=True)
        args = [self._stored(var, lazy_values.given(x, var.aval)) for var, x in inputs]
        work, results = self._walk_region(jaxpr, args)
        returned: set[int] = set()
        for var, value in zip(walker.body_of(jaxpr).outvars, results, strict=True):
            if id(value) in returned:  # Each result gets a buffer of its own, so XLA copies one that comes twice.
                self._end_fusion([value], [var], value.path)
            returned.add(id(value))
        return work + self._region.work

    # Fusions.

    def _walk_region(self, jaxpr: Jaxpr, args: Sequence[XlaValue]) -> tuple[list[Work], list[XlaValue]]:
        """Walks `jaxpr` as a region of its own. Gives its work, and its outputs, which end in HBM."""
        enclosing = self._region
        region = _Region()
        self._region = region
        self._returned.update(var for var in walker.body_of(jaxpr).outvars if isinstance(var, core.Var))
        outputs = self.walk(jaxpr, args)
        self._store(walker.body_of(jaxpr).outvars, outputs)
        if region.unfused is not NOTHING:
            self._end_fusion(inputs=[], outputs=[])
        self._region = enclosing
        return region.work, outputs

    def _end_fusion(self, inputs: Sequence[XlaValue], outputs: Sequence[Var], path: EqnPath = ()) -> None:
        """Counts a fusion that reads `inputs`, does all the unfused arithmetic, and writes `outputs`."""
        read = sum(_sources(inputs).values())
        written = sum(map(self._splits.nbytes, outputs))
        usage = self._region.unfused + Usage(hbm_bytes=read + written)
        self._region.unfused = NOTHING
        self._region.dot_results = {}
        on_one_core = units.busy_seconds(usage, self.chip)
        busy = {unit: float(seconds) / self.chip.info.num_cores for unit, seconds in on_one_core.items()}
        estimate = result.from_usage(usage, units.fusion_seconds(usage, self.chip), busy)
        self._region.work.append(schedule.Fusion(path or self.path, estimate, usage))

    def _store(self, variables: Sequence[Var], values: Sequence[XlaValue]) -> None:
        """Writes out those values that are not in HBM yet. From then on they are read from there."""
        new_variables = []
        new_values = []
        for var, value in zip(variables, values, strict=True):
            if not value.is_stored:
                value.is_stored = True  # At once, so that a value that comes twice is written once.
                new_variables.append(var)
                new_values.append(value)
        if new_values:
            largest = max(new_values, key=lambda value: sum(value.sources.values()))
            self._end_fusion(new_values, new_variables, largest.path)
        for var, value in zip(new_variables, new_values, strict=True):
            value.sources = _new_buffer(self._splits.nbytes(var))

    def _send(self, traffic: Traffic) -> None:
        """Counts a collective. It is not taken to overlap other work."""
        if traffic.sent:
            seconds = traffic.busiest_link / self.chip.link_bytes_per_second
            estimate = result.from_figures({"ici_bytes": traffic.sent, "seconds": seconds}, {"ici": seconds})
            self._region.work.append(schedule.Fusion(self.path, estimate))

    def _stored(self, var: Var, contents: LazyValue | None = None) -> XlaValue:
        return XlaValue(_new_buffer(self._splits.nbytes(var)), is_stored=True, contents=contents)

    def _contents(self, eqn: Eqn, args: Sequence[XlaValue]) -> list[LazyValue | None]:
        """The contents of each of the equation's results."""
        return lazy_flow.results(eqn, [x.contents for x in args], self._manual_axes)

    def _stored_results(self, eqn: Eqn, args: Sequence[XlaValue]) -> list[XlaValue]:
        return list(map(self._stored, eqn.outvars, self._contents(eqn, args)))

    # Equations with no jaxpr inside.

    def constant(self, value: ArrayLike) -> XlaValue:
        sources = _new_buffer(getattr(value, "nbytes", 0)) if np.ndim(value) else {}
        return XlaValue(sources, is_stored=True, contents=lazy_values.given(value, jax.typeof(value)))

    def primitive(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        name = eqn.primitive.name
        if name in primitives.ANNOTATIONS:
            return args
        if name in primitives.COLLECTIVES:
            return self._collective(eqn, args)
        self._send(collectives.implied(eqn, self._splits))
        if fusion.keeps_layout(eqn):
            operand = args[0]
            (contents,) = self._contents(eqn, args)
            return [XlaValue(operand.sources, operand.is_stored, contents, operand.path)]
        if name in fusion.RELAYOUTS:
            return [self._relayout(eqn, args)]

        self._count_arithmetic(eqn)
        open_dot = next((x.path for x in args if x.holds_dot), self.path if name in primitives.DOTS else ())
        if open_dot and eqn.outvars[0] in self._fused_onward:
            (contents,) = self._contents(eqn, args)
            return [XlaValue(_sources(args), False, contents, open_dot, holds_dot=True)]
        if name in fusion.FUSED and not open_dot:
            return [XlaValue(_sources(args), False, contents, self.path) for contents in self._contents(eqn, args)]
        if name in fusion.READS_PART:
            return self._parts(eqn, args)
        if name in primitives.REDUCTIONS:  # A dot's fusion can reduce its result too, so that is not read back.
            read = {key: nbytes for key, nbytes in args[0].sources.items() if key not in self._region.dot_results}
            args = [dataclasses.replace(args[0], sources=read)]
        if fusion.updates_in_place(eqn):  # Only the updates and their indices are moved.
            operand, *updates = args
            operand_var, *update_vars = eqn.invars
            self._store([operand_var], [operand])
            self._end_fusion(updates, update_vars)
        elif self._stays_in_vmem(eqn):
            self._end_fusion(args, [], open_dot)
            return [XlaValue({}, False, contents, self.path) for contents in self._contents(eqn, args)]
        else:
            self._end_fusion(args, eqn.outvars, open_dot)
        results = self._stored_results(eqn, args)
        self._region.dot_results = _sources(results if open_dot else [])
        return results

    def _stays_in_vmem(self, eqn: Eqn) -> bool:
        """XLA keeps small results on the chip. They go to HBM only if a kernel, a loop or the caller takes them."""
        fits = sum(map(self._splits.nbytes, eqn.outvars)) <= fusion.VMEM_SHARE * self.chip.info.vmem_capacity_bytes
        return fits and self._returned.isdisjoint(eqn.outvars)

    def _count_arithmetic(self, eqn: Eqn) -> None:
        usage = units.usage_of(eqn, self.chip, in_kernel=False)
        if usage is None:
            self.opaque.append(self.path)
        elif usage is not NOTHING:
            self._region.unfused += usage * (1 / collectives.working_devices(eqn, self._splits))
            self.has_automatic_work |= any(map(self._splits.automatic_axes, eqn.invars))

    def _relayout(self, eqn: Eqn, args: list[XlaValue]) -> XlaValue:
        """A reshape or transpose that moves data. XLA drops one that undoes the one before."""
        operand = args[0]
        if operand.relayout and _undoes(eqn, operand.relayout.eqn):
            return operand.relayout.operand
        elements = eqn.outvars[0].aval.size / collectives.working_devices(eqn, self._splits)
        self._region.unfused += Usage(vector_ops=elements)
        (contents,) = self._contents(eqn, args)
        return XlaValue(operand.sources, False, contents, self.path, _Relayout(eqn, operand))

    def _parts(self, eqn: Eqn, args: Sequence[XlaValue]) -> list[XlaValue]:
        """The results of slicing or gathering. Each reads its own share of what the operand is computed from."""
        source_bytes = sum(args[0].sources.values())
        operand_bytes = max(self._splits.nbytes(eqn.invars[0]), 1)
        parts = []
        for var, contents in zip(eqn.outvars, self._contents(eqn, args), strict=True):
            share = self._splits.nbytes(var) / operand_bytes
            parts.append(XlaValue(_new_buffer(round(source_bytes * share)), False, contents, self.path))
        return parts

    def on_optimization_barrier(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._store(eqn.invars, args)
        return args

    def on_empty(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        return list(map(self._stored, eqn.outvars))

    def on_new_ref(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        """A ref takes over an array's memory, and gives it back. In between, anything may be written to it."""
        self._store(eqn.invars, args)
        return [self._stored(var, lazy_values.unknown(var.aval)) for var in eqn.outvars]

    on_freeze = on_new_ref

    # Loops and branches. Their operands and results are in HBM.

    def _loop_body(
        self, body: Jaxpr, consts: Sequence[XlaValue], varying: Sequence[LazyValue | None]
    ) -> tuple[list[Work], list[XlaValue]]:
        """Walks a jaxpr that takes `consts`, and then arrays that change from one iteration to the next."""
        return self._walk_region(body, [*consts, *map(self._stored, walker.inputs(body)[len(consts) :], varying)])

    def _carried(
        self, body: Jaxpr, consts: Sequence[XlaValue], initial: Sequence[XlaValue], iteration: Index
    ) -> list[LazyValue | None]:
        constant, start = ([x.contents for x in values] for values in (consts, initial))
        return lazy_flow.carried(body, constant, start, iteration, self._manual_axes)

    def on_scan(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._store(eqn.invars, args)
        body = eqn.params["jaxpr"]
        consts, initial, xs = walker.scan_operands(eqn, args)
        iteration = Index(eqn.params["length"])
        slices = [
            lazy_flow.scanned(x.contents, iteration, eqn.params["reverse"], var.aval)
            for x, var in zip(xs, walker.inputs(body)[len(args) - len(xs) :], strict=True)
        ]
        work, outputs = self._loop_body(body, consts, self._carried(body, consts, initial, iteration) + slices)
        self._region.work.append(schedule.Loop(self.path, Given(np.int64(iteration.size)), iteration, work))
        results = self._stored_results(eqn, args)
        for var, stack, part in list(zip(eqn.outvars, results, outputs, strict=True))[len(initial) :]:
            if isinstance(stack.contents, Unknown):  # The whole loop cannot be run.
                stack.contents = lazy_flow.stacked(part.contents, iteration, eqn.params["reverse"], var.aval)
        return results

    def on_while(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._store(eqn.invars, args)
        cond_consts, body_consts, initial = walker.while_operands(eqn, args)
        iteration = Index(_MOST_WHILE_ITERATIONS)
        carry = self._carried(eqn.params["body_jaxpr"], body_consts, initial, iteration)
        test, (continues,) = self._loop_body(eqn.params["cond_jaxpr"], cond_consts, carry)
        work, _ = self._loop_body(eqn.params["body_jaxpr"], body_consts, carry)
        count = None if continues.contents is None else TripCount(continues.contents, iteration)
        self._region.work.append(schedule.Loop(self.path, count, iteration, test + work))
        return self._stored_results(eqn, args)

    def on_cond(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._store(eqn.invars, args)
        which, *operands = args
        options = [self._walk_region(branch, operands)[0] for branch in walker.branches(eqn, self.chip.name)]
        self._region.work.append(schedule.Branch(self.path, which.contents, options))
        return self._stored_results(eqn, args)

    def on_platform_index(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        return [XlaValue({}, is_stored=True)]

    # Devices.

    def on_shard_map(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._store(eqn.invars, args)
        body = eqn.params["jaxpr"]
        enclosing = self._manual_axes
        sizes = {
            axis: size for axis, size in eqn.params["mesh"].shape.items() if axis in eqn.params["newly_manual_axes"]
        }
        axes = {axis: self.mesh.setdefault((axis, size), Index(size)) for axis, size in sizes.items()}
        shards = [
            self._stored(var, lazy_flow.shard(value.contents, partitions(spec), var.aval, axes))
            for var, value, spec in zip(walker.inputs(body), args, eqn.params["in_specs"], strict=True)
        ]
        self._manual_axes = {**enclosing, **axes}
        work, outputs = self._walk_region(body, shards)
        self._manual_axes = enclosing
        self._region.work += work
        wholes = zip(eqn.outvars, outputs, eqn.params["out_specs"], strict=True)
        return [
            self._stored(var, lazy_flow.whole(x.contents, partitions(spec), var.aval, axes)) for var, x, spec in wholes
        ]

    def _collective(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        sizes = {axis: index.size for axis, index in self._manual_axes.items()}
        self._end_fusion(args, eqn.outvars)
        self._send(collectives.of_collective(eqn, sizes, self._splits))
        return self._stored_results(eqn, args)

    def on_reshard(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        traffic = collectives.implied(eqn, self._splits)
        if not traffic.sent:  # Each device keeps a part of what it has.
            is_unchanged = self._splits.nbytes(eqn.outvars[0]) == self._splits.nbytes(eqn.invars[0])
            if is_unchanged:
                return args
            return [dataclasses.replace(part, is_stored=args[0].is_stored) for part in self._parts(eqn, args)]
        self._end_fusion(args, eqn.outvars)
        self._send(traffic)
        return self._stored_results(eqn, args)

    # Kernels.

    def on_pallas_call(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._store(eqn.invars, args)
        wanted = {position: args[position].contents for position in pipeline.scalar_operands(eqn)}
        followed = {position: contents for position, contents in wanted.items() if contents is not None}
        self._region.work.append(schedule.Kernel(self.path, followed))
        return [self._stored(var, lazy_values.unknown(var.aval)) for var in eqn.outvars]


def _new_buffer(nbytes: int) -> dict[object, int]:
    return {object(): nbytes}


def _sources(values: Sequence[XlaValue]) -> dict[object, int]:
    """The buffers behind all of `values`. A fusion reads each once."""
    return {buffer: nbytes for value in values for buffer, nbytes in value.sources.items()}


def _undoes(eqn: Eqn, earlier: Eqn) -> bool:
    """Whether a reshape or transpose gives back the operand of an earlier one."""
    if eqn.primitive != earlier.primitive or eqn.outvars[0].aval.shape != earlier.invars[0].aval.shape:
        return False
    order = [earlier.params["permutation"][axis] for axis in eqn.params.get("permutation", ())]
    return order == sorted(order)
