"""The result of `estimate`."""

import dataclasses
from collections.abc import Sequence

from pallas_kernels.analysis.cost.usage import Usage
from pallas_kernels.core.types import Keywords
from pallas_kernels.pallas import tiling


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """Counts for one device, and a modelled time. Where a branch depends on data, these are the worst case.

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
      unseen: work that could not be counted. If there is any, the figures are lower bounds.
    """

    hbm_bytes: int = 0
    matmul_flops: int = 0
    vector_ops: int = 0
    transcendentals: int = 0
    steps: int = 0
    vmem_bytes: int = 0
    seconds: float = 0.0
    busy: dict[str, float] = dataclasses.field(default_factory=dict)
    parts: dict[str, "Estimate"] = dataclasses.field(default_factory=dict)
    unseen: tuple[str, ...] = ()
    _best: "Estimate | None" = None

    @property
    def bound(self) -> str:
        """The busiest unit: one of "hbm", "mxu", "vector", "transcendental" and "steps"."""
        return max(self.busy, key=self.busy.__getitem__, default="hbm")

    @property
    def best(self) -> "Estimate":
        """The estimate if each branch that depends on data goes the cheapest way."""
        return self._best or self

    @property
    def worst(self) -> "Estimate":
        """The estimate if each branch that depends on data goes the costliest way, which is this one."""
        return self

    def __repr__(self) -> str:
        text = (
            f"{self.seconds * 1e6:,.1f} µs modelled, bound by {self.bound}. Counted: {self.hbm_bytes / 1e6:,.1f} MB of "
            f"HBM, {self.matmul_flops:.3g} MXU FLOPs, {self.vector_ops:.3g} vector operations, "
            f"{self.transcendentals:.3g} transcendentals, {self.steps} steps, "
            f"{self.vmem_bytes / tiling.MIB:.1f} MiB of VMEM."
        )
        if self._best:
            text = f"Best case: {self._best!r}\nWorst case: {text}"
        return text + "".join(f"\nNot counted: {what}." for what in self.unseen)


_FIELDS = {field.name for field in dataclasses.fields(Estimate)}
_COUNTS = ["hbm_bytes", "matmul_flops", "vector_ops", "transcendentals"]
_ADDITIVE = [*_COUNTS, "steps", "seconds"]


def from_usage(usage: Usage, seconds: float, busy: dict[str, float], steps: int = 0, vmem_bytes: int = 0) -> Estimate:
    """The estimate of one kernel or fusion, whose `usage` is summed over its steps."""
    counts: Keywords = {name: round(getattr(usage, name)) for name in _COUNTS}
    return Estimate(**counts, steps=steps, vmem_bytes=vmem_bytes, seconds=seconds, busy=busy)


def total(estimates: Sequence[Estimate], times: int = 1) -> Estimate:
    """The estimate of running these one after another, `times` over."""
    sums: Keywords = {name: times * sum(getattr(x, name) for x in estimates) for name in _ADDITIVE}
    busy: dict[str, float] = {}
    for estimate in estimates:
        for unit, seconds in estimate.busy.items():
            busy[unit] = busy.get(unit, 0.0) + times * seconds
    vmem_bytes = max((x.vmem_bytes for x in estimates), default=0)
    return Estimate(**sums, vmem_bytes=vmem_bytes, busy=busy)
