"""What `--mosaic` adds to a result."""

import functools

from pallas_kernels.analysis.compiler.mosaic import check
from pallas_kernels.core import calls, chips
from pallas_kernels.core.spec import KernelSpec
from pallas_kernels.core.types import Keywords
from tpu_bridge.report import Result


def compiled(spec: KernelSpec, given: Keywords) -> Result:
    """The passes' verdict on each forward and backward kernel, for each chip. Only a refusal fails the result."""
    call, arrays = calls.bind(spec.function, given, implementation="tpu")
    step = functools.partial(call.with_gradients, wrt=spec.wrt)
    verdicts = {on: check.of_call(step, arrays, on=on) for on in chips.TPUS}
    result: Result = {"mosaic": {on: list(map(_described, dict.fromkeys(found))) for on, found in verdicts.items()}}
    is_refused = any(verdict.status == "refused" for found in verdicts.values() for verdict in found)
    return result | {"status": "fail"} if is_refused else result


def _described(verdict: check.Verdict) -> Result:
    described: Result = {"name": verdict.name, "status": verdict.status}
    if size := verdict.size:
        described |= {"operations": size.operations, "relayouts": size.relayouts, "mix": size.mix}
    if finding := verdict.finding:
        described |= {"reason": finding.message, "place": finding.inside or f"{finding.file}:{finding.line}"}
    return described
