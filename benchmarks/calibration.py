"""Compares the cost model with the real TPU timings that tokamax ships: python -m benchmarks.calibration.

The rates in `core/chips.py` are fitted on one half of the timings, and the table is of the other. It needs the
`tokamax` extra. See docs/calibration.md.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from absl import flags
from rich import box
from rich.console import Console
from rich.table import Table

import pallas_kernels as pk
from pallas_kernels.core import chips
from pallas_kernels.testing.command import Command

from . import fitting, timings, tokamax_kernels
from .timings import Half, Timing

T = TypeVar("T")

MOST_MEDIAN_ERROR = 0.10
NEAR = 0.25  # Nine in ten should be at most this far off.


def ratio(timing: Timing) -> float:
    """Modelled over measured time."""
    function, args = timings.rebuilt(timing)
    return pk.estimate(function, *args, on=timing.on).seconds / timing.seconds


def each(function: Callable[[Timing], T], kernel: str, on: str, half: Half, size: int) -> Iterator[T]:
    """`function` of a sample of timings, without those that this version of tokamax refuses to run."""
    for timing in timings.sample(kernel, on, half, size):
        try:
            yield function(timing)
        except NotImplementedError:
            continue
    jax.clear_caches()  # Hundreds of traced kernels would fill the memory.


def summary(ratios: Sequence[float]) -> list[str]:
    """The cells of one row of the table."""
    errors = np.abs(np.array(ratios) - 1)
    near = np.mean(errors <= NEAR)
    is_met = np.median(errors) <= MOST_MEDIAN_ERROR and near >= 0.9
    figures = f"{statistics.median(ratios):.2f}", f"{np.median(errors):.0%}", f"{near:.0%}"
    return [str(len(ratios)), *figures, "met" if is_met else "missed"]


def report(kernels: Sequence[str], tpus: Sequence[str], half: Half, size: int) -> Table:
    """One row for each kernel and chip that has timings, and one for all Pallas kernels and all XLA baselines."""
    columns = "Kernel", "Chip", "Timings", "Modelled / measured", "Median error", f"Within {NEAR:.0%}", "Target"
    table = Table(*columns, box=box.MARKDOWN)
    pooled: dict[str, list[float]] = {}
    for kernel, on in itertools.product(kernels, tpus):
        if ratios := list(each(ratio, kernel, on, half, size)):
            table.add_row(kernel, on, *summary(ratios))
            pooled.setdefault("all XLA baselines" if timings.is_xla(kernel) else "all kernels", []).extend(ratios)
    for name, ratios in pooled.items():
        table.add_row(name, "all", *summary(ratios))
    return table


def fitted(kernels: Sequence[str], tpus: Sequence[str], size: int) -> dict[str, chips.Rates]:
    """Each chip's rates. The XLA baselines take no part, since their errors are those of guessing XLA's fusions."""
    recordings = [
        recording
        for kernel, on in itertools.product(kernels, tpus)
        if not timings.is_xla(kernel)
        for recording in each(fitting.record, kernel, on, "fit", size)
    ]
    return fitting.fit(recordings)


def main(argv: Sequence[str] | None = None) -> None:
    command = Command("benchmarks.calibration", __doc__)
    own = command.flags
    kernels = flags.DEFINE_multi_enum("kernel", None, list(timings.SOURCES), "Only this kernel.", flag_values=own)
    tpus = flags.DEFINE_multi_enum("on", None, list(chips.TPUS), "Only this chip.", flag_values=own)
    size = flags.DEFINE_integer("size", 20, "The most timings of one kernel and chip.", lower_bound=1, flag_values=own)
    half = flags.DEFINE_enum("half", "held out", ["held out", "fit"], "The half to report on.", flag_values=own)
    fit = flags.DEFINE_bool("fit", False, "Fit the rates, and print those in place of the table.", flag_values=own)
    command.parse(argv)
    if not tokamax_kernels.is_installed():
        command.refuse('expected tokamax, which needs Python 3.12: pip install ".[tokamax]"')

    chosen = kernels.value or list(timings.SOURCES), tpus.value or list(chips.TPUS)
    if fit.value:
        Console().print(fitted(*chosen, size.value))
    else:
        Console(width=120).print(report(*chosen, "fit" if half.value == "fit" else "held out", size.value))


if __name__ == "__main__":
    main()
