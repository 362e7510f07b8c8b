"""Runs cases and turns each into a result: a dict of what the JSON report says about it."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from pallas_kernels import calls, chips, precision, testing, timing, verdicts
from pallas_kernels.analysis import lowering
from pallas_kernels.backend import Implementation
from pallas_kernels.spec import Control, KernelSpec, Keywords, Shape
from tpu_bridge import devices, inputs, tuning
from tpu_bridge import mesh as meshes
from tpu_bridge.errors import UsageError, one_line
from tpu_bridge.inputs import Case
from tpu_bridge.report import Report, Result

_MOST_LOSSES = 1024


def run(
    kernels: str | Sequence[str] = (),
    *,
    shape: Shape | None = None,
    policy: str | None = None,
    implementation: Implementation | None = None,
    input: str | os.PathLike[str] | None = None,
    controls: bool = False,
    seed: int = 0,
    emulate: str | None = None,
    tune: bool = False,
    mesh: str | None = None,
) -> Report:
    """What `python -m tpu_bridge` does; the arguments are its flags. A bad one raises `UsageError`."""
    names = kernels.split(",") if isinstance(kernels, str) else kernels
    if policy is not None and policy.upper() not in precision.PRESETS:
        raise UsageError(f"policy: expected one of {', '.join(precision.PRESETS)}, got {policy!r}")
    if seed < 0:
        raise UsageError(f"seed: expected a number that is not negative, got {seed}")
    if input is not None and (shape or controls):
        raise UsageError(f"input: cannot be combined with --{'shape' if shape else 'controls'}, which generates inputs")
    if controls and policy:
        raise UsageError("policy: cannot be combined with --controls, which are wrong for the declared policy")
    chosen = devices.implementation(implementation, emulate)
    if tune and (chosen != "tpu" or controls):
        raise UsageError("tune: needs the compiled kernels on a TPU, and no --controls. Elsewhere, use pk.estimate.")
    if mesh and (controls or tune):
        raise UsageError("mesh: cannot be combined with --controls or --tune, which run on one device")
    layout = meshes.make(meshes.parse(mesh)) if mesh else None

    def adapt(spec: KernelSpec) -> KernelSpec:
        return spec if layout is None else meshes.on_mesh(spec, layout)

    runner = _Runner(chosen, precision.PRESETS.get((policy or "").upper()), seed, emulate, tune)
    if input is not None:
        cases = inputs.from_file(names, Path(input).expanduser(), adapt)
    else:  # An explicit policy is there to narrow, so it gets float32.
        cases = inputs.generated(names, shape, np.float32 if policy else None, seed, adapt)
    if runner.policy:
        able = [case for case in cases if runner.policy in case.spec.function.policies]
        if not able or (names and able != cases):
            unable = next(case.spec for case in cases if case not in able)
            raise UsageError(f"policy: {unable.name} expects one of {list(unable.function.policies)}, got {policy!r}")
        cases = able
    jobs = [(case, control) for case in cases for control in (case.spec.controls if controls else [None])]
    console = Console(stderr=True)
    shown = track(
        jobs,
        "Checking",
        console=console,
        transient=True,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    return Report(
        devices.describe() | ({"mesh": dict(layout.shape)} if layout else {}),
        [runner.result(case, control) for case, control in shown],
    )


@dataclasses.dataclass(frozen=True)
class _Runner:
    implementation: Implementation
    policy: precision.PrecisionPolicy | None
    seed: int
    emulate: str | None
    tune: bool

    def result(self, case: Case, control: Control | None) -> Result:
        """A kernel that fails to compile or run is a failed result, and the rest go on."""
        spec = case.spec
        result: Result = {
            "kernel": spec.name,
            "policy": (self.policy or spec.function.policy).name,
            "implementation": self.implementation,
            "shape": list(case.shape),
            "status": "fail",
            "budget_used": None,
        }
        if control:
            result["control"] = control.name
        if emulate := self.emulate or (control and control.emulate):
            result["emulate"] = emulate
        try:
            given = spec.inputs(case.shape, control.dtype, self.seed) if control else case.load()
            given |= {"policy": self.policy} if self.policy else {}
            result["policy"] = spec.resolved_policy(given).name
            result |= self._control(spec, control, given) if control else self._kernel(spec, given)
            if self.tune:
                result["tuning"] = tuning.search(spec, given, self.implementation)
        except Exception as error:
            result["error"] = f"{type(error).__name__}: {one_line(error)}"
        return result

    def _control(self, spec: KernelSpec, control: Control, given: Keywords) -> Result:
        caught, found = verdicts.caught(
            spec, control, given, emulate=self.emulate, seed=self.seed, implementation=self.implementation
        )
        invariance = {"batch_invariant": not caught} if control.fails == "invariance" else {}
        return _checks(found) | invariance | {"status": "pass" if caught else "fail"}

    def _kernel(self, spec: KernelSpec, given: Keywords) -> Result:
        found = verdicts.compare(spec, given, emulate=self.emulate, seed=self.seed, implementation=self.implementation)
        result = _checks(found)
        if spec.excerpt and not self.emulate:
            result["batch_invariant"] = verdicts.batch_invariant(
                spec, given, found.output, implementation=self.implementation
            )
        if self.policy and self.policy.scaling:
            result["quantization_error"] = verdicts.quantization_error(spec, given, found.output)
        if spec.is_loss:
            result["loss"] = _loss(np.asarray(found.output, np.float64), given)
        if self.emulate or self.implementation == "interpret" or chips.platform() == "cpu":
            what = "emulator" if self.emulate else "interpreter" if self.implementation == "interpret" else "cpu"
            result["time"] = {
                "on": what,
                "seconds": timing.measure({what: found.rerun}, rounds=3)[what].seconds,
            }
        else:
            result["time"] = race(spec, given, self.implementation)
        if not chips.current():
            result["lowers"] = {on: _lowers(spec, given, on) for on in chips.TPUS}
        passed = (
            found.passed
            and result.get("batch_invariant", True)
            and all(x is True for x in result.get("lowers", {}).values())
        )
        return result | {"status": "pass" if passed else "fail"}


def _checks(found: testing.Comparison) -> Result:
    return {"budget_used": found.budget_used, "checks": [dataclasses.asdict(check) for check in found.checks]}


def race(spec: KernelSpec, given: Keywords, implementation: str) -> Result:
    """Times a training step's forward and backward pass beside the "xla" implementation's."""
    times = timing.measure(
        {name: tuning.training_step(spec, given, implementation=name) for name in (implementation, "xla")}
    )
    seconds = times[implementation].seconds
    return {
        "on": chips.platform(),
        "seconds": seconds,
        "speedup_over_xla": times["xla"].seconds / seconds,
        "share_of_peak": devices.share_of_peak(spec.minimum(given, True), seconds),
    }


def _loss(losses: np.ndarray, given: Keywords) -> Result:
    where = given.get("where")
    kept = losses[np.asarray(where)] if where is not None and losses.ndim else losses
    return {
        "mean": kept.sum() / max(kept.size, 1),
        "count": losses.size,
        "values": losses.ravel()[:_MOST_LOSSES].tolist(),
    }


def _lowers(spec: KernelSpec, given: Keywords, on: str) -> bool | str:
    """True, or why the forward and backward kernels do not lower for that chip."""
    call, arrays = calls.bind(spec.function, given, implementation="tpu")
    try:
        lowering.lower(call.with_gradients, arrays, on=on)
    except Exception as error:
        return one_line(error)
    return True
