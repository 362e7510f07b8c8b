"""Runs cases and turns each into a result: a dict of what the JSON report says about it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_kernels import testing
from pallas_kernels.analysis.compiler import lowering
from pallas_kernels.core import calls, chips, precision
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.spec import Control, KernelSpec
from pallas_kernels.core.types import Keywords
from pallas_kernels.ops.common.reductions import counted_rows
from pallas_kernels.testing import timing, verdicts
from pallas_kernels.testing.command import one_line
from tpu_bridge import devices, mosaic, tuning
from tpu_bridge.inputs import Case
from tpu_bridge.report import Result

_MOST_LOSSES = 1024


@dataclasses.dataclass(frozen=True)
class Runner:
    implementation: Implementation
    policy: precision.PrecisionPolicy | None
    seed: int
    emulate: str | None
    tune: bool
    mosaic: bool = False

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
            given = spec.inputs(case.shape, control.dtype, self.seed) | control.keywords if control else case.load()
            given |= {"policy": self.policy} if self.policy else {}
            result |= self._what_runs(control.function if control else spec.function, given)
            result["policy"] = verdicts.promised(spec, given, result.get("gpu_kernel")).name
            result |= self._judged(spec, control, given, result.get("gpu_kernel"))
            if not control:
                result |= self._lowering(spec, given)
            if self.mosaic:
                result |= mosaic.compiled(spec, given)
            if self.tune:
                result["tuning"] = tuning.search(spec, given, self.implementation)
        except Exception as error:
            result |= {"status": "fail", "error": f"{type(error).__name__}: {one_line(error)}"}
        return result

    def _judged(self, spec: KernelSpec, control: Control | None, given: Keywords, gpu_kernel: str | None) -> Result:
        interpreted = devices.interprets_gpu(self.implementation)
        with testing.gpu_interpreter() if interpreted else contextlib.nullcontext():
            found = self._control(spec, control, given) if control else self._kernel(spec, given, gpu_kernel)
            return timed(found) if interpreted else found

    def _what_runs(self, function: Callable[..., Any], given: Keywords) -> Result:
        """On a GPU this is read from the traced call."""
        if self.implementation not in ("auto", "gpu"):
            return {}
        kernel = verdicts.gpu_kernel(function, given, implementation=self.implementation)
        return {"implementation": "gpu", "gpu_kernel": kernel} if kernel else {"implementation": "xla"}

    def _lowering(self, spec: KernelSpec, given: Keywords) -> Result:
        """For the chips that the kernel is meant for, unless it has just run on one."""
        if self.implementation in ("auto", "gpu"):
            absent = ["h100"] if devices.interprets_gpu(self.implementation) else []
        else:
            absent = [] if chips.current() else list(chips.TPUS)
        lowers = {on: _lowers(spec, given, on) for on in absent}
        if any(outcome is not True for outcome in lowers.values()):
            return {"lowers": lowers, "status": "fail"}
        return {"lowers": lowers} if lowers else {}

    def _control(self, spec: KernelSpec, control: Control, given: Keywords) -> Result:
        caught, found = verdicts.caught(
            spec, control, given, emulate=self.emulate, seed=self.seed, implementation=self.implementation
        )
        invariance = {"batch_invariant": not caught} if control.fails == "invariance" else {}
        return _checks(found) | invariance | {"status": "pass" if caught else "fail"}

    def _kernel(self, spec: KernelSpec, given: Keywords, gpu_kernel: str | None) -> Result:
        policy = verdicts.promised(spec, given, gpu_kernel)
        found = verdicts.compare(
            spec, given, judged_as=policy, emulate=self.emulate, seed=self.seed, implementation=self.implementation
        )
        result = _checks(found)
        if (spec.excerpt or spec.same_bits) and not self.emulate and gpu_kernel != "cuDNN":
            result["batch_invariant"] = verdicts.batch_invariant(
                spec, given, found.output, implementation=self.implementation
            )
        if self.policy and self.policy.scaling:
            result["quantization_error"] = verdicts.quantization_error(spec, given, found.output)
        if "reduction" in spec.signature.arguments:
            losses = found.output[0] if given.get("return_parts") else found.output
            result["loss"] = _loss(np.asarray(losses, np.float64), given)
        if self.emulate or self.implementation == "interpret" or chips.platform() == "cpu":
            what = "emulator" if self.emulate else "cpu" if self.implementation == "xla" else "interpreter"
            result["time"] = lambda: {
                "on": what,
                "seconds": timing.measure({what: found.rerun}, rounds=3)[what].seconds,
            }
        else:
            result["time"] = race(spec, given, self.implementation)
        return result | {"status": _status(found) if result.get("batch_invariant", True) else "fail"}


def _status(found: testing.Comparison) -> str:
    if found.passed:
        return "pass"
    is_wrong = any(not check.passed and check.conclusive for check in found.checks)
    return "fail" if is_wrong else "inconclusive"


def timed(result: Result) -> Result:
    """Takes the timing that `Runner.result` left for later."""
    return result | {"time": result["time"]()} if callable(result.get("time")) else result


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
    counted = counted_rows(given)
    kept = losses if counted is None or not losses.ndim else losses[np.asarray(counted)]
    return {
        "mean": kept.sum() / max(kept.size, 1),
        "count": losses.size,
        "values": losses.ravel()[:_MOST_LOSSES].tolist(),
    }


def _lowers(spec: KernelSpec, given: Keywords, on: str) -> bool | str:
    """True, or why the forward and backward kernels do not lower for that chip."""
    call, arrays = calls.bind(spec.function, given, implementation="gpu" if on == "h100" else "tpu")
    try:
        lowering.lower(functools.partial(call.with_gradients, wrt=spec.wrt), arrays, on=on, export=False)
    except Exception as error:
        return one_line(error)
    return True
