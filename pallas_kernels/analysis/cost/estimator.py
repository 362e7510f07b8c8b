"""Counts a function's work on a TPU, and models its time.

This file follows the code outside kernels. Elementwise work fuses into whatever consumes it. A dot, a reduction or a
kernel ends the fusion and stores its result. That is close to what XLA does, but only a kernel's traffic is exact.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from pallas_kernels.analysis import primitives, private, tracing, walker
from pallas_kernels.analysis.cost import lazy_values, memory, pipeline, result, units
from pallas_kernels.analysis.cost.lazy_values import LazyValue
from pallas_kernels.analysis.cost.result import Estimate
from pallas_kernels.analysis.cost.usage import NOTHING, Usage
from pallas_kernels.analysis.walker import Aval, Eqn, Jaxpr, Var
from pallas_kernels.core import chips
from pallas_kernels.pallas import tiling

_ANNOTATIONS = primitives.names("copy device_put as_invariant name pcast pvary sharding_constraint stop_gradient")
_FUSED = primitives.ELEMENTWISE.keys() | primitives.names(
    "bitcast_convert_type broadcast_in_dim concatenate iota pad rev squeeze stack tile"
)
_READS_PART = primitives.names("dynamic_slice gather slice split unstack")


def estimate(fn: Callable[..., PyTree], *args: PyTree, on: str = "v6e", **kwargs: PyTree) -> Estimate:
    """Estimates the work and the time of `fn(*args, **kwargs)` on a TPU, without running it.

    Args:
      fn: any JAX function, with or without Pallas kernels in it.
      *args: its arguments. Arrays may be `ShapeDtypeStruct`s. Pass real values for those that steer a grid, such as
        group sizes.
      on: the TPU: "v5e", "v5p", "v6e" or "7x".
      **kwargs: its keyword arguments.

    Returns:
      The counts for one device, a modelled time, and what bounds it.

    Raises:
      ValueError: if `on` is unknown, or a kernel has more than 4,194,304 grid steps.
    """
    with chips.targeting(on):
        traced = tracing.trace(fn, *args, **kwargs)
    jaxpr = private.without_dead_code(private.expanded(traced.jaxpr))
    chip = chips.named(on)
    pessimist = Estimator(chip, worst_case=True)
    worst = pessimist.estimate(jaxpr, traced.arrays)
    if not pessimist.has_guessed:
        return worst
    best = Estimator(chip, worst_case=False).estimate(jaxpr, traced.arrays)
    return dataclasses.replace(worst, _best=best)


@dataclasses.dataclass
class XlaValue:
    """An array outside kernels.

    Attributes:
      sources: the bytes of each buffer in HBM that a fusion would read to compute it. The keys only tell buffers apart.
      is_stored: whether it is in HBM itself. If not, it is computed inside whatever consumes it.
      contents: how to compute it, if it follows from concrete arguments.
      relayout: the reshape or transpose that made it, if one did.
    """

    sources: dict[object, int]
    is_stored: bool
    contents: LazyValue | None = None
    relayout: "_Relayout | None" = None


class _Relayout(NamedTuple):
    eqn: Eqn
    operand: XlaValue


class _Launch(NamedTuple):
    """One kernel, or one of XLA's fusions."""

    name: str  # Its key in `Estimate.parts`.
    estimate: Estimate


@dataclasses.dataclass
class _Region:
    """The program, a branch or a loop's body, while it is being walked. No fusion crosses its edge."""

    launches: list[_Launch] = dataclasses.field(default_factory=list)
    unfused: Usage = NOTHING  # Arithmetic that will be part of the next fusion.


class Estimator(walker.Walker[XlaValue]):
    """Walks the code outside kernels.

    Attributes:
      chip: the TPU that runs it.
      worst_case: whether what depends on data goes the costliest way, or the cheapest.
      has_guessed: whether anything did, so that the other case may differ.
    """

    def __init__(self, chip: chips.Chip, worst_case: bool) -> None:
        self.chip = chip
        self.worst_case = worst_case
        self.has_guessed = False
        self._unseen: list[str] = []
        self._region = _Region()

    def estimate(self, jaxpr: Jaxpr, arrays: Sequence[tracing.Argument]) -> Estimate:
        """The estimate of `jaxpr` on `arrays`, which begin in HBM."""
        inputs = zip(walker.inputs(jaxpr), arrays, strict=True)
        args = [_stored(var.aval, lazy_values.given(array)) for var, array in inputs]
        by_name: dict[str, list[Estimate]] = {}
        for launch in self._launches(jaxpr, args):
            by_name.setdefault(launch.name, []).append(launch.estimate)
        parts = {name: result.total(estimates) for name, estimates in by_name.items()}
        unseen = tuple(dict.fromkeys(self._unseen))
        return dataclasses.replace(result.total(list(parts.values())), parts=parts, unseen=unseen)

    # Fusions.

    def _launches(self, jaxpr: Jaxpr, args: Sequence[XlaValue]) -> list[_Launch]:
        """Walks `jaxpr` as a region of its own, whose outputs end in HBM."""
        enclosing = self._region
        region = _Region()
        self._region = region
        outputs = self.walk(jaxpr, args)
        self._store(walker.body_of(jaxpr).outvars, outputs)
        if region.unfused != NOTHING:
            self._end_fusion(inputs=[], outputs=[])
        self._region = enclosing
        return region.launches

    def _end_fusion(self, inputs: Sequence[XlaValue], outputs: Sequence[Var]) -> None:
        """Counts a fusion that reads `inputs`, does all the unfused arithmetic, and writes `outputs`."""
        read = sum(_sources(inputs).values())
        written = sum(_nbytes(var.aval) for var in outputs)
        usage = self._region.unfused + Usage(hbm_bytes=read + written)
        self._region.unfused = NOTHING
        on_one_core = units.busy_seconds(usage, self.chip)
        busy = {unit: float(seconds) / self.chip.info.num_cores for unit, seconds in on_one_core.items()}
        self._region.launches.append(_Launch("xla", result.from_usage(usage, max(busy.values()), busy)))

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
            self._end_fusion(new_values, new_variables)
        for var, value in zip(new_variables, new_values, strict=True):
            value.sources = _new_buffer(_nbytes(var.aval))

    # Equations with no jaxpr inside.

    def constant(self, value: ArrayLike) -> XlaValue:
        sources = _new_buffer(getattr(value, "nbytes", 0)) if np.ndim(value) else {}
        return XlaValue(sources, is_stored=True, contents=lazy_values.given(value))

    def primitive(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        name = eqn.primitive.name
        if name in _ANNOTATIONS:
            return args
        if _keeps_layout(eqn):
            operand = args[0]
            (contents,) = _contents(eqn, args)
            return [XlaValue(operand.sources, operand.is_stored, contents)]
        if name in ("reshape", "transpose"):
            return [self._relayout(eqn, args)]

        self._count_arithmetic(eqn)
        if name in _FUSED:
            return [XlaValue(_sources(args), is_stored=False, contents=x) for x in _contents(eqn, args)]
        if name in _READS_PART:
            return _parts(eqn, args)
        if name == "dynamic_update_slice" or name.startswith("scatter"):
            # The operand is updated in place, so only the updates and their indices are moved.
            operand, *updates = args
            operand_var, *update_vars = eqn.invars
            self._store([operand_var], [operand])
            self._end_fusion(updates, update_vars)
        else:
            self._end_fusion(args, eqn.outvars)
        return _stored_results(eqn, args)

    def _count_arithmetic(self, eqn: Eqn) -> None:
        name = eqn.primitive.name
        usage = units.usage_of(eqn, self.chip, in_kernel=False)
        if usage is not None:
            self._region.unfused += usage
        elif name in primitives.COLLECTIVES:
            self._unseen.append(f"the time of the collective `{name}`")
        else:
            self._unseen.append(f"the work inside `{name}`")

    def _relayout(self, eqn: Eqn, args: list[XlaValue]) -> XlaValue:
        """A reshape or transpose that moves data. XLA drops one that undoes the one before."""
        operand = args[0]
        if operand.relayout and _undoes(eqn, operand.relayout.eqn):
            return operand.relayout.operand
        self._region.unfused += Usage(vector_ops=eqn.outvars[0].aval.size)
        (contents,) = _contents(eqn, args)
        return XlaValue(operand.sources, is_stored=False, contents=contents, relayout=_Relayout(eqn, operand))

    # Loops and branches. Their operands and results are in HBM.

    def _repeat(self, body: Jaxpr, consts: list[XlaValue], times: int) -> None:
        varying = [_stored(var.aval) for var in walker.inputs(body)[len(consts) :]]
        for launch in self._launches(body, consts + varying):
            self._region.launches.append(_Launch(launch.name, result.total([launch.estimate], times)))

    def on_scan(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._store(eqn.invars, args)
        self._repeat(eqn.params["jaxpr"], walker.scan_operands(eqn, args).consts, times=eqn.params["length"])
        return _stored_results(eqn, args)

    def on_while(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._unseen.append("all but one iteration of a `while_loop`")
        self._store(eqn.invars, args)
        operands = walker.while_operands(eqn, args)
        self._repeat(eqn.params["cond_jaxpr"], operands.cond_consts, times=1)
        self._repeat(eqn.params["body_jaxpr"], operands.body_consts, times=1)
        return _stored_results(eqn, args)

    def branches(self, eqn: Eqn, which: LazyValue | None) -> Sequence[Jaxpr]:
        """The branches of a `cond` to walk: the one that is taken, if that is known."""
        possible = walker.branches(eqn, self.chip.name)
        if which is None or len(possible) <= 1:
            return possible
        (index,) = lazy_values.evaluate([which])
        return [possible[int(index)]]

    def on_cond(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._store(eqn.invars, args)
        which, *operands = args
        options = [self._launches(branch, operands) for branch in self.branches(eqn, which.contents)]
        self.has_guessed |= len(options) > 1
        choose = max if self.worst_case else min
        self._region.launches += choose(options, key=_expense)
        return _stored_results(eqn, args)

    def on_platform_index(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        return [XlaValue({}, is_stored=True)]

    def on_shard_map(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        """Counts one device. The contents of an operand stay known only if the device has all of it."""
        self._store(eqn.invars, args)
        body = eqn.params["jaxpr"]
        shards = []
        for shard, whole, value in zip(walker.inputs(body), eqn.invars, args, strict=True):
            is_replicated = shard.aval.shape == whole.aval.shape
            shards.append(_stored(shard.aval, value.contents if is_replicated else None))
        self._region.launches += self._launches(body, shards)
        return [_stored(var.aval) for var in walker.body_of(body).outvars]

    # Kernels.

    def on_pallas_call(self, eqn: Eqn, args: list[XlaValue]) -> Sequence[XlaValue]:
        self._store(eqn.invars, args)
        wanted = {position: args[position].contents for position in pipeline.scalar_operands(eqn)}
        known = {position: contents for position, contents in wanted.items() if contents is not None}
        scalars = dict(zip(known, lazy_values.evaluate(list(known.values())), strict=True))
        self.kernel(pipeline.Pipeline(eqn, scalars, self.chip, self.worst_case))
        return [_stored(var.aval) for var in eqn.outvars]

    def kernel(self, call: pipeline.Pipeline) -> None:
        """Counts one `pallas_call`."""
        vmem_bytes = sum(memory.needed(call.kernel, "vmem").values())
        cost = call.cost()
        estimate = result.from_usage(cost.usage, cost.seconds, cost.busy, call.num_steps, vmem_bytes)
        self._region.launches.append(_Launch(pipeline.kernel_name(call.kernel), estimate))
        self._unseen += call.unseen
        self.has_guessed |= call.has_guessed


def _expense(launches: Sequence[_Launch]) -> float:
    """Ranks branches by their time. Between those that take equally long, the units' work decides."""
    return sum(x.estimate.seconds + 1e-6 * sum(x.estimate.busy.values()) for x in launches)


def _nbytes(aval: Aval) -> int:
    is_token = not hasattr(aval, "dtype")
    return 0 if is_token else math.prod(aval.shape) * aval.dtype.itemsize


def _new_buffer(nbytes: int) -> dict[object, int]:
    return {object(): nbytes}


def _stored(aval: Aval, contents: LazyValue | None = None) -> XlaValue:
    return XlaValue(_new_buffer(_nbytes(aval)), is_stored=True, contents=contents)


def _sources(values: Sequence[XlaValue]) -> dict[object, int]:
    """The buffers behind all of `values`. A fusion reads each once."""
    return {buffer: nbytes for value in values for buffer, nbytes in value.sources.items()}


def _contents(eqn: Eqn, args: Sequence[XlaValue]) -> list[LazyValue | None]:
    """The contents of each of the equation's results."""
    return lazy_values.results(eqn, [x.contents for x in args])


def _stored_results(eqn: Eqn, args: Sequence[XlaValue]) -> list[XlaValue]:
    return [_stored(var.aval, contents) for var, contents in zip(eqn.outvars, _contents(eqn, args), strict=True)]


def _parts(eqn: Eqn, args: Sequence[XlaValue]) -> list[XlaValue]:
    """The results of slicing or gathering. Each reads its own share of what the operand is computed from."""
    source_bytes = sum(args[0].sources.values())
    operand_bytes = max(_nbytes(eqn.invars[0].aval), 1)
    parts = []
    for var, contents in zip(eqn.outvars, _contents(eqn, args), strict=True):
        share = _nbytes(var.aval) / operand_bytes
        parts.append(XlaValue(_new_buffer(round(source_bytes * share)), is_stored=False, contents=contents))
    return parts


def _keeps_layout(eqn: Eqn) -> bool:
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


def _undoes(eqn: Eqn, earlier: Eqn) -> bool:
    """Whether a reshape or transpose gives back the operand of an earlier one."""
    if eqn.primitive != earlier.primitive or eqn.outvars[0].aval.shape != earlier.invars[0].aval.shape:
        return False
    order = [earlier.params["permutation"][axis] for axis in eqn.params.get("permutation", ())]
    return order == sorted(order)
