"""Our kernels beside their peers: python -m benchmarks [--kernel jsd] [--sweep 20] [--output json]."""

import importlib.util
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from absl import flags
from rich.console import Console
from rich.progress import track

from pallas_kernels.core import chips
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.testing.command import Command

from . import attention, divergence, fused, grouped, models, moe, paged, ratios, run, tables
from .cases import Case, ours

WORST_SHOWN = 5  # Of each op, after a sweep.
SUITES = (divergence, grouped, moe, attention, paged, fused)
COMMAND = Command("benchmarks", __doc__)
KERNEL = flags.DEFINE_list("kernel", list(KERNELS), "Ops, separated by commas. Default: all.", COMMAND.flags)
CHIP = flags.DEFINE_list("chip", list(chips.TPUS), "Chips to model. Default: all.", COMMAND.flags)
CASE = flags.DEFINE_string("case", "", "Only the cases whose title contains this.", COMMAND.flags)
ONLY = flags.DEFINE_enum("only", None, ["modelled", "measured"], "Default: both.", COMMAND.flags)
SWEEP = flags.DEFINE_integer(
    "sweep", 0, "Models this many seeded shapes instead, and prints the worst ratios.", 0, flag_values=COMMAND.flags
)
SEED = flags.DEFINE_integer("seed", 0, "Picks the sweep's shapes.", 0, flag_values=COMMAND.flags)
OUTPUT = flags.DEFINE_enum("output", "table", ["table", "json"], "What to print.", COMMAND.flags)
ROOFLINE = flags.DEFINE_string("roofline", None, "Draws the modelled results in this file.", COMMAND.flags)


def _cases_at(shapes: Iterable[models.Model]) -> list[Case]:
    return [case for model in shapes for suite in SUITES for case in suite.for_model(model)]


def _all_cases() -> Iterator[Case]:
    """An op that no suite covers runs by itself, at its real shapes."""
    listed = _cases_at(models.MODELS) + [case for suite in SUITES for case in suite.other_cases()]
    yield from listed
    for spec in KERNELS.values():
        if all(case.spec is not spec for case in listed):
            dtype = np.dtype(spec.function.policy.operand_dtype).name
            yield from (Case(spec, shape, dtype, (ours(spec),)) for shape in spec.real_shapes)


def _chosen_cases() -> list[Case]:
    for flag, known in ((KERNEL, KERNELS), (CHIP, chips.TPUS)):
        if unknown := set(flag.value) - set(known):
            COMMAND.refuse(f"--{flag.name}: expected some of {', '.join(known)}, got {', '.join(unknown)}")
    if ROOFLINE.value and (ONLY.value == "measured" or not importlib.util.find_spec("matplotlib")):
        COMMAND.refuse("--roofline: needs the modelled results, and matplotlib")
    if ROOFLINE.value and not Path(ROOFLINE.value).parent.is_dir():
        COMMAND.refuse(f"--roofline: there is no folder for {ROOFLINE.value!r}")
    if SWEEP.value and ONLY.value == "measured":
        COMMAND.refuse("--sweep: it is modelled, so leave out --only measured")
    candidates = _cases_at(models.drawn(SWEEP.value, SEED.value)) if SWEEP.value else _all_cases()
    cases = [case for case in candidates if case.spec.name in KERNEL.value and CASE.value in case.title]
    if not cases:
        COMMAND.refuse(f"--case: no title contains {CASE.value!r}")
    return cases


def _show(modelled: list[run.Row], measured: list[run.Row]) -> None:
    device = jax.devices()[0].device_kind
    to_peers = list(ratios.to_best_peer(modelled))
    if OUTPUT.value == "json":
        results = {"modelled": modelled, "measured": measured, "ratios": to_peers}
        print(json.dumps({"format": 1, "device": device, "jax": jax.__version__} | results, indent=1, allow_nan=False))
        return
    console = Console(width=None if sys.stdout.isatty() else 220)
    for op in KERNEL.value:
        own_ratios = [row for row in to_peers if row["op"] == op]
        if SWEEP.value and own_ratios:
            console.print(tables.worst_ratios(op, own_ratios, WORST_SHOWN))
            continue
        if rows := [row for row in modelled if row["op"] == op]:
            console.print(tables.modelled(op, rows, CHIP.value))
        if own_ratios:
            console.print(tables.ratios(op, own_ratios, CHIP.value))
        if rows := [row for row in measured if row["op"] == op]:
            console.print(tables.measured(op, rows, device))


def main(argv: Sequence[str] | None = None) -> None:
    COMMAND.parse(argv)
    modelled: list[run.Row] = []
    measured: list[run.Row] = []
    progress = Console(stderr=True)
    for case in track(
        _chosen_cases(), "Benchmarking", console=progress, transient=True, disable=not progress.is_terminal
    ):
        if ONLY.value != "measured" and not case.cpu_sized:
            modelled += [row for on in CHIP.value for row in run.modelled(case, on)]
        if ONLY.value != "modelled" and not SWEEP.value and case.cpu_sized == (chips.platform() == "cpu"):
            measured += run.measured(case)
        jax.clear_caches()
    _show(modelled, measured)
    if ROOFLINE.value and modelled:
        from . import roofline

        roofline.draw(modelled, ROOFLINE.value)


if __name__ == "__main__":
    main()
