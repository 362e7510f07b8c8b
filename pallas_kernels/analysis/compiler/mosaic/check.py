"""Takes each kernel of a program through the passes, and says what became of it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxtyping import PyTree

from pallas_kernels.analysis import findings, primitives, private, tracing, walker
from pallas_kernels.analysis.compiler.mosaic import export, install, passes
from pallas_kernels.analysis.compiler.mosaic.result import KernelSize, LineSize, Preflight
from pallas_kernels.analysis.findings import Finding, Findings
from pallas_kernels.analysis.walker import Eqn, EqnPath, Jaxpr
from pallas_kernels.core import chips

_KERNELS = primitives.names("core_map mpmd_map pallas_call")
_REFUSAL_FIX = "Write this line another way, or try it on a TPU: a newer compiler may accept it."
_UNSEEN_FIX = "This is no fault of the kernel. Compile it on a TPU."
_NOT_HANDED_OVER_FIX = "Mend any `lowering` finding first. If there is none, compile it on a TPU."


class Verdict(NamedTuple):
    """What the passes made of one kernel: its size if they compiled it, and otherwise a finding."""

    name: str
    status: passes.Status
    size: KernelSize | None = None
    finding: Finding | None = None


class _Kernel(NamedTuple):
    path: EqnPath
    module: export.Module | None  # None if it could not be handed over,
    error: str = ""  # for this reason.


def added_to(report: Findings, jaxpr: Jaxpr) -> Preflight:
    """The report on a program, with the passes' findings and the sizes of its kernels."""
    (found,) = verdicts([jaxpr], report.on)
    problems = findings.distinct([*report.findings, *(x.finding for x in found if x.finding)])
    return Preflight(report.on, problems, list(dict.fromkeys(x.size for x in found if x.size)))


def of_call(fn: Callable[..., PyTree], *args: PyTree, on: str) -> list[Verdict]:
    """A verdict on each kernel of `fn(*args)`, without the other checks of `preflight`."""
    with tracing.for_chip(on), private.own_lines_in_kernels():
        traced = tracing.trace(fn, *args)
    (found,) = verdicts([traced.jaxpr], on)
    return found


def verdicts(programs: Sequence[Jaxpr], on: str) -> list[list[Verdict]]:
    """For each program, which was traced for the TPU called `on`, a verdict on each kernel. All share one process."""
    install.require()
    info = chips.named(on).info

    def job(module: export.Module) -> passes.Job:
        return passes.Job(module.text, info.generation, info.mxu_column_size)

    exported = [list(_exported(program, on)) for program in programs]
    outcomes = passes.run(job(kernel.module) for kernels in exported for kernel in kernels if kernel.module)

    def verdict(kernel: _Kernel) -> Verdict:
        outcome = outcomes[job(kernel.module)] if kernel.module else passes.Outcome("unseen", kernel.error)
        return _verdict(kernel, outcome)

    return [[verdict(kernel) for kernel in kernels] for kernels in exported]


def _exported(program: Jaxpr, on: str) -> Iterator[_Kernel]:
    first_uses: dict[Eqn, _Kernel] = {}  # The layers of a model share their kernels.
    for path in _paths(private.without_dead_code(private.expanded(program)), on):
        call = path[-1]
        if call not in first_uses:
            try:
                first_uses[call] = _Kernel(path, export.module(path, on))
            except Exception as error:  # If the kernel is at fault, `preflight` says so under "lowering".
                first_uses[call] = _Kernel(path, None, f"{type(error).__name__}: {error}")
        yield first_uses[call]._replace(path=path)


def _paths(jaxpr: Jaxpr, on: str, enclosing: EqnPath = ()) -> Iterator[EqnPath]:
    """Every kernel that would be compiled for that chip, whether or not it would run."""
    for eqn in walker.body_of(jaxpr).eqns:
        path = (*enclosing, eqn)
        if eqn.primitive.name in _KERNELS:
            yield path
            continue
        for inner in walker.branches(eqn, on) if eqn.primitive.name == "cond" else walker.nested(eqn):
            yield from _paths(inner, on, path)


def _verdict(kernel: _Kernel, outcome: passes.Outcome) -> Verdict:
    call = kernel.path[-1]
    name = call.params.get("name") or walker.nested(call)[0].debug_info.func_name
    if outcome.status == "compiled":
        return Verdict(name, "compiled", size=KernelSize(name, lines=_lines(kernel, outcome), **outcome.by_kind))

    culprit = _path_to(kernel, outcome.origin)
    reason = outcome.reason.strip().partition("\n")[0]
    if outcome.status == "refused":
        finding = findings.at(culprit, "mosaic", f"{name}: Mosaic refuses this: {reason}", _REFUSAL_FIX)
    else:
        fix = _UNSEEN_FIX if kernel.module else _NOT_HANDED_OVER_FIX
        finding = findings.at(culprit, "unseen", f"{name}: Mosaic's passes gave no verdict: {reason}", fix)
    return Verdict(name, outcome.status, finding=finding)


def _path_to(kernel: _Kernel, origin: str) -> EqnPath:
    return kernel.path + kernel.module.path(origin) if kernel.module else kernel.path


def _lines(kernel: _Kernel, outcome: passes.Outcome) -> tuple[LineSize, ...]:
    operations: Counter[Finding] = Counter()
    relayouts: Counter[Finding] = Counter()
    for origin, count in outcome.by_origin.items():
        place = findings.at(_path_to(kernel, origin), kind="", message="", fix="")
        operations[place] += count
        relayouts[place] += outcome.relayouts_by_origin[origin]
    return tuple(LineSize(x.file, x.line, x.inside, count, relayouts[x]) for x, count in operations.most_common())
