"""Fits the chips' `Rates` to real timings.

What a call does is recorded once, and then timed at many rates. Nothing in the fit knows which kernel a timing is of.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize

from pallas_kernels.analysis import tracing
from pallas_kernels.analysis.cost import estimator, pipeline, pricing, schedule, timeline, units
from pallas_kernels.analysis.cost.tally import Tally
from pallas_kernels.analysis.cost.usage import Usage
from pallas_kernels.core import chips
from pallas_kernels.core.chips import Chip, Rates

from . import timings

# Where the fit begins: the published figures, and otherwise a guess that is the same for all chips.
_GUESS = Rates(
    hertz=0,
    hbm_share=0.85,
    latency_seconds=0.7e-6,
    launch_seconds=2e-6,
    mxu_share=0.97,
    exposed_share=0.2,
    vector_cycles=1 / 4,
    transcendental_cycles=2,
    load_cycles=1 / 3,
    store_cycles=1,
    cross_lane_cycles=4,
    scalar_cycles=1 / 2,
    branch_cycles=10,
    copy_cycles=30,
    step_cycles=600,
    stretch_cycles=150,
)
PRIORS = {
    "v5e": _GUESS._replace(hertz=1.5e9, latency_seconds=1.1e-6),
    "v5p": _GUESS._replace(hertz=1.75e9),
    "v6e": _GUESS._replace(hertz=1.75e9, hbm_share=1373 / 1640, latency_seconds=0.6e-6),
    "7x": _GUESS._replace(hertz=1.9e9, hbm_share=3207 / 3700),
}
_PUBLISHED = ("hertz", "latency_seconds", "vector_cycles", "load_cycles")
_FITTED = [name for name in Rates._fields if name not in _PUBLISHED]
# No core has more than two store slots, or one transcendental unit.
_FASTEST = {"store_cycles": 1 / 2, "transcendental_cycles": 1}
_OUTLIER = 0.05  # An error beyond this counts less than its square.
_PULL = 0.15  # A rate that is e times its prior counts as one timing that is off by this much.


class Recording(NamedTuple):
    """What a timed call does.

    Attributes:
      fusions: the usage of each of XLA's fusions.
      kernels: for each kernel, the events of each core.
    """

    timing: timings.Timing
    fusions: list[Usage]
    kernels: list[list[list[timeline.Event]]]

    def seconds(self, chip: Chip) -> float:
        """The time that `estimate` would give at the chip's rates."""
        outside = sum(units.fusion_seconds(usage, chip) for usage in self.fusions)
        return outside + sum(timeline.kernel_seconds(cores, chip) for cores in self.kernels)


class _Recorder(pricing.Pricer):
    """Keeps the events of each kernel in place of pricing them."""

    def __init__(self, chip: Chip) -> None:
        super().__init__(chip)
        self.kernels: list[list[list[timeline.Event]]] = []

    def call(self, kernel: schedule.Kernel, scalars: pricing.Scalars, has_stand_ins: bool) -> Tally:
        self.kernels.append(pipeline.Pipeline(kernel.path[-1], scalars, self.chip, worst_case=True).events())
        return Tally()


def record(timing: timings.Timing) -> Recording:
    """Follows a timed call, which must launch its kernels outside any loop."""
    chip = chips.named(timing.on)
    function, args = timings.rebuilt(timing)
    with tracing.for_chip(timing.on):
        traced = tracing.trace(function, *args)
    program = estimator.read(traced, chip)
    recorder = _Recorder(chip)
    recorder.price(program.schedule, program.mesh)
    return Recording(timing, list(_fusions(program.schedule)), recorder.kernels)


def _fusions(program: Sequence[schedule.Work]) -> Iterator[Usage]:
    """The loops and branches of these calls only make small tables, and are left out."""
    return (work.usage for work in program if isinstance(work, schedule.Fusion))


def fit(recordings: Sequence[Recording]) -> dict[str, Rates]:
    """The rates of each chip that has recordings."""
    found: dict[str, Rates] = {}
    for on in ("v5p", "v5e", "v6e", "7x"):
        prior = PRIORS[on]
        if on == "v5e" and "v5p" in found:  # It has timings of grouped matmuls only, and a core of the same generation.
            cycles = {name: rate for name, rate in found["v5p"]._asdict().items() if name.endswith("_cycles")}
            prior = prior._replace(**cycles)
        if own := [x for x in recordings if x.timing.on == on]:
            found[on] = _fit_chip(on, prior, own)
    return found


def _fit_chip(on: str, prior: Rates, recordings: Sequence[Recording]) -> Rates:
    """Robust least squares on the logarithms of the times, with each rate pulled gently towards its prior."""
    start = np.array([getattr(prior, name) for name in _FITTED])

    def rates_at(logs: Float[np.ndarray, " rates"]) -> Rates:
        return prior._replace(**dict(zip(_FITTED, (start * np.exp(logs)).tolist(), strict=True)))

    def residuals(logs: Float[np.ndarray, " rates"]) -> Float[np.ndarray, " residuals"]:
        chip = dataclasses.replace(chips.named(on), rates=rates_at(logs))
        errors = np.log([recording.seconds(chip) / recording.timing.seconds for recording in recordings])
        return np.concatenate([errors, _PULL * logs])

    lowest = np.array([_FASTEST.get(name, 1e-12) for name in _FITTED])
    highest = np.array([1 if name.endswith("_share") else np.inf for name in _FITTED])
    bounds = np.log(lowest / start), np.log(highest / start)
    found = optimize.least_squares(
        residuals, np.zeros(len(start)), bounds=bounds, loss="soft_l1", f_scale=_OUTLIER, ftol=1e-3
    )
    return Rates(*(float(f"{rate:.3g}") for rate in rates_at(found.x)))
