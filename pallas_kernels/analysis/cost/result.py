"""The result of `estimate`."""

import dataclasses
import linecache
import math
from collections.abc import Mapping, Sequence

from pallas_kernels.analysis import readable
from pallas_kernels.analysis.cost.usage import Usage
from pallas_kernels.analysis.findings import SourceLine
from pallas_kernels.core.types import Keywords

_PRINTED_LINES = 8
_PRINTED_SHARE = 0.005


@dataclasses.dataclass(frozen=True)
class Line:
    """The time that one line of your code takes, forward and backward.

    Attributes:
      file: the file of your own code.
      line: the line in that file.
      seconds: the modelled time of the kernels, fusions and collectives that it leads to.
      share: that as a fraction of the whole time. It is NaN if the whole has no limit.
    """

    file: str
    line: int
    seconds: float
    share: float

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"{self.share:4.0%} {readable.seconds(self.seconds):>8}  {self.file}:{self.line}  {code}".rstrip()


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """Counts for the busiest device, and a modelled time. Where they depend on data, these are the worst case.

    Counts are integers. If nothing limits a loop or a grid, the time and the counts that it adds to are `math.inf`.

    Attributes:
      hbm_bytes: the bytes read from HBM and written to it.
      matmul_flops: the FLOPs of dots and convolutions, times the passes that their precision takes.
      vector_ops: the operations of the vector unit, counted per element.
      transcendentals: the evaluations of exp, log, reciprocal and the like, counted per element.
      steps: the grid steps of all kernels.
      vmem_bytes: the most VMEM that any one kernel needs.
      seconds: the modelled time.
      busy: the modelled seconds for which each unit works. `bound` names the busiest.
      parts: the estimate of each kernel, by name, and of all that XLA does outside them, as "xla".
      unseen: work that could not be counted. If there is any, the finite figures are lower bounds.
      ici_bytes: the bytes sent to other devices.
      peak_hbm_bytes: the most HBM in use at once, with the arguments and the results. It is 0 in `parts`.
      lines: the lines of your code that take the time, the slowest first.
      assumed: what was assumed in place of values that are unknown, or too many to follow.
    """

    hbm_bytes: float = 0
    matmul_flops: float = 0
    vector_ops: float = 0
    transcendentals: float = 0
    steps: float = 0
    vmem_bytes: int = 0
    seconds: float = 0.0
    busy: dict[str, float] = dataclasses.field(default_factory=dict)
    parts: dict[str, "Estimate"] = dataclasses.field(default_factory=dict)
    unseen: tuple[str, ...] = ()
    ici_bytes: float = 0
    peak_hbm_bytes: int = 0
    lines: tuple[Line, ...] = ()
    assumed: tuple[str, ...] = ()
    _best: "Estimate | None" = None

    @property
    def bound(self) -> str:
        """The busiest unit: one of "hbm", "mxu", "vector", "transcendental", "steps" and "ici"."""
        return max(self.busy, key=self.busy.__getitem__, default="hbm")

    @property
    def best(self) -> "Estimate":
        """The estimate if all that depends on data goes the cheapest way."""
        return self._best or self

    @property
    def worst(self) -> "Estimate":
        """The estimate if all that depends on data goes the costliest way, which is this one."""
        return self

    def __repr__(self) -> str:
        if math.isinf(self.seconds):
            rows = ["No figure: the amount of work depends on data, and no limit to it was found."]
        else:
            rows = [self._time(), self._counts()]
        if self._best:
            rows.append(f"Best case: {readable.seconds(self._best.seconds)}.")
        if self.peak_hbm_bytes:
            rows.append(f"Peak HBM: {readable.memory(self.peak_hbm_bytes)}.")
        if self.vmem_bytes:
            rows.append(f"Most VMEM: {readable.memory(self.vmem_bytes)}.")
        if self.ici_bytes and math.isfinite(self.ici_bytes):
            time = readable.seconds(self.busy["ici"])
            rows.append(f"Between devices: {readable.traffic(self.ici_bytes)} sent in {time}, which is not calibrated.")
        rows += [str(line) for line in self.lines[:_PRINTED_LINES] if line.share >= _PRINTED_SHARE]
        rows += [f"Assumed: {what}." for what in self.assumed]
        rows += [f"Not counted: {what}." for what in self.unseen]
        return "\n".join(rows)

    def _time(self) -> str:
        case = "Worst case: " if self._best else ""
        at_least = "at least " if self.unseen else ""
        return f"{case}{at_least}{readable.seconds(self.seconds)} modelled, bound by {self.bound}."

    def _counts(self) -> str:
        return (
            f"Counted: {readable.traffic(self.hbm_bytes)} to and from HBM, {readable.count(self.matmul_flops)} MXU "
            f"FLOPs, {readable.count(self.vector_ops)} vector operations, {readable.count(self.transcendentals)} "
            f"transcendentals, {self.steps:,} grid steps."
        )


_COUNTS = ["hbm_bytes", "matmul_flops", "vector_ops", "transcendentals"]  # Those that a `Usage` has too.
ADDITIVE = [*_COUNTS, "ici_bytes", "steps", "seconds"]


def from_figures(figures: Mapping[str, float], busy: dict[str, float], vmem_bytes: int = 0) -> Estimate:
    """An estimate with these values for some of `ADDITIVE`. Counts are rounded."""
    given = {name: figures[name] for name in ADDITIVE if name in figures}
    fields: Keywords = {name: x if name == "seconds" or math.isinf(x) else round(x) for name, x in given.items()}
    return Estimate(**fields, busy=busy, vmem_bytes=vmem_bytes)


def from_usage(usage: Usage, seconds: float, busy: dict[str, float], steps: int = 0, vmem_bytes: int = 0) -> Estimate:
    """The estimate of one kernel or fusion, whose `usage` is summed over its steps."""
    counts = {name: getattr(usage, name) for name in _COUNTS}
    return from_figures(counts | {"steps": steps, "seconds": seconds}, busy, vmem_bytes)


def without_limit(kernel: Estimate) -> Estimate:
    """The estimate of a kernel that may go on for any time, and in which any unit may then work."""
    figures = dict.fromkeys([*_COUNTS, "steps", "seconds"], math.inf)
    return from_figures(figures, dict.fromkeys(kernel.busy, math.inf), kernel.vmem_bytes)


def total(estimates: Sequence[Estimate]) -> Estimate:
    """The estimate of running these one after another."""
    sums = {name: sum(getattr(x, name) for x in estimates) for name in ADDITIVE}
    busy: dict[str, float] = {}
    for estimate in estimates:
        for unit, seconds in estimate.busy.items():
            busy[unit] = busy.get(unit, 0.0) + seconds
    return from_figures(sums, busy, max((x.vmem_bytes for x in estimates), default=0))


def lines(seconds: Mapping[SourceLine, float]) -> tuple[Line, ...]:
    """The places that take any time, the slowest first."""
    whole = sum(seconds.values())
    found = [Line(*place, x, x / whole if math.isfinite(whole) else math.nan) for place, x in seconds.items() if x]
    return tuple(sorted(found, key=lambda line: -line.seconds))
