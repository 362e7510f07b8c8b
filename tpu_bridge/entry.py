"""The bridge's entry point: from options to cases, and from cases to a report."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from pallas_kernels.analysis.compiler.mosaic import install
from pallas_kernels.core import chips, precision
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.spec import Control, KernelSpec
from pallas_kernels.core.types import Shape
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.testing import verdicts
from tpu_bridge import devices, inputs
from tpu_bridge import mesh as meshes
from tpu_bridge.errors import UsageError
from tpu_bridge.inputs import Case
from tpu_bridge.report import Report, Result
from tpu_bridge.runner import Runner, timed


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
    mosaic: bool = False,
) -> Report:
    """Checks kernels on this machine, as `python -m tpu_bridge` does. A bad argument raises `UsageError`.

    Args:
      kernels: the ops' names. By default all, or all that fit `shape` or `input`.
      shape: the sizes of the generated inputs. By default small ones, or on a TPU real ones.
      policy: the name of a preset, to pass with float32 inputs.
      implementation: by default "tpu" on a TPU, and "interpret" elsewhere.
      input: a `.npz` or `.safetensors` file, whose keys are the op's argument names.
      controls: whether to run deliberately wrong variants instead, which pass if they are caught.
      seed: seeds the generated inputs and the cotangent.
      emulate: on a CPU, a chip whose rounding to imitate.
      tune: on a TPU, whether to search for faster tiles.
      mesh: the sizes of a data × model × sequence mesh to run on, such as "2x4".
      mosaic: whether to run Mosaic's layout passes on the TPU kernels too, for each chip. Install them first, with
        `python -m tpu_bridge --install-mosaic`.

    Returns:
      A `Report` with one result for each kernel and shape.
    """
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
    if mesh and devices.interprets_gpu(chosen):
        raise UsageError("mesh: cannot be combined with 'gpu' unless there are GPUs")
    if mesh and (controls or tune):
        raise UsageError("mesh: cannot be combined with --controls or --tune, which run on one device")
    if mosaic and controls:
        raise UsageError("mosaic: cannot be combined with --controls, which are not the kernels")
    if mosaic:
        try:
            install.require()
        except install.NotInstalledError as error:
            raise UsageError(str(error)) from error
    layout = meshes.make(meshes.parse(mesh)) if mesh else None

    def adapt(spec: KernelSpec) -> KernelSpec:
        return spec if layout is None else meshes.on_mesh(spec, layout)

    runner = Runner(chosen, precision.PRESETS.get((policy or "").upper()), seed, emulate, tune, mosaic)
    if input is not None:
        cases = inputs.from_file(names, Path(os.path.expanduser(input)), adapt)
    else:  # An explicit policy is there to narrow, so it gets float32.
        cases = inputs.generated(names, shape, np.float32 if policy else None, seed, adapt)
    cases = _taking(runner, cases, every=bool(names))
    jobs = [(case, control) for case in cases for control in (case.spec.controls if controls else [None])]
    small = input is None and not shape and not mesh and chips.platform() == "cpu" and chosen != "gpu"
    console = Console(stderr=True)
    quiet = not (console.is_terminal or console.is_jupyter)
    results = track(
        _results(runner, jobs, small), "Checking", len(jobs), console=console, transient=True, disable=quiet
    )
    device = devices.describe() | ({"mesh": dict(layout.shape)} if layout else {})
    return Report(device, [timed(result) for result in list(results)])


def _refusal(runner: Runner, spec: KernelSpec) -> str | None:
    """Why the kernel cannot run with the policy or on the GPU, if it cannot."""
    if runner.policy and runner.policy not in spec.function.policies:
        return f"policy: {spec.name} expects one of {list(spec.function.policies)}, got {runner.policy}"
    if runner.implementation == "gpu":
        try:
            verdicts.gpu_kernel(
                KERNELS[spec.name].function,
                KERNELS[spec.name].abstract_inputs(),
                policy=runner.policy,
                implementation="gpu",
            )
        except ValueError as error:
            return f"{spec.name}: {error}"
    return None


def _taking(runner: Runner, cases: list[Case], every: bool) -> list[Case]:
    """The cases that are not refused. There must be some; and all, if the kernels were named."""
    refusals = [_refusal(runner, case.spec) for case in cases]
    if any(refusals) and (every or all(refusals)):
        raise UsageError(next(filter(None, refusals)))
    return [case for case, refusal in zip(cases, refusals, strict=True) if not refusal]


def _results(runner: Runner, jobs: list[tuple[Case, Control | None]], small: bool) -> Iterator[Result]:
    """Small cases are all compilation, so one traces while another compiles. They are timed once all is quiet."""
    if not small:
        yield from (timed(runner.result(*job)) for job in jobs)
        return
    pool = ThreadPoolExecutor(3)
    try:
        yield from pool.map(lambda job: runner.result(*job), jobs)
    finally:
        pool.shutdown(cancel_futures=True)
