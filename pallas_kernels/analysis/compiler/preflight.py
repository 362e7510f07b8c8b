"""Says why a function would not compile or fit on a TPU."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from jaxtyping import PyTree

from pallas_kernels.analysis import findings, primitives, private, readable, tracing, walker
from pallas_kernels.analysis.compiler import grids, hazards, lowering
from pallas_kernels.analysis.compiler.grids import Problem
from pallas_kernels.analysis.compiler.mosaic import check as mosaic_check
from pallas_kernels.analysis.compiler.mosaic.result import Preflight
from pallas_kernels.analysis.cost import estimator, liveness, memory, pipeline, pricing, schedule
from pallas_kernels.analysis.cost.lazy_values import Unknown
from pallas_kernels.analysis.cost.pricing import Cases
from pallas_kernels.analysis.cost.stand_ins import Choice
from pallas_kernels.analysis.cost.tally import Tally
from pallas_kernels.analysis.findings import Finding
from pallas_kernels.analysis.walker import Eqn, EqnPath, Jaxpr
from pallas_kernels.core import chips
from pallas_kernels.pallas import tiling

_HOST_CALLS = primitives.names("debug_callback debug_print io_callback pure_callback")
_OTHER_KERNELS = primitives.names("core_map mpmd_map")  # Those that are not a `pallas_call`.


def preflight(
    fn: Callable[..., PyTree], *args: PyTree, on: str = "v6e", mosaic: bool = False, **kwargs: PyTree
) -> Preflight:
    """Lowers `fn(*args, **kwargs)` for a TPU, and checks what lowering does not.

    No findings is no proof: Mosaic's last passes exist only on a TPU.

    Args:
      fn: any JAX function, with or without Pallas kernels in it. It is not run.
      *args: its arguments. Arrays may be `ShapeDtypeStruct`s. Pass real values for those that steer a grid, so that
        its blocks can be checked.
      on: the TPU: "v5e", "v5p", "v6e" or "7x".
      mosaic: whether to run Mosaic's own layout passes on each kernel too, and report its size. Install them first,
        with `python -m tpu_bridge --install-mosaic`.
      **kwargs: its keyword arguments.

    Returns:
      Each reason why it would not compile, fit or write its outputs properly, with its line and a fix. A failure to
      lower comes first.

    Raises:
      ValueError: if `on` is unknown.
      RuntimeError: if `mosaic` is set and the passes are not installed.
    """
    chip = chips.named(on)
    with tracing.for_chip(on), private.own_lines_in_kernels():
        traced = tracing.trace(fn, *args, **kwargs)
    checker = _Checker(estimator.read(traced, chip), chip)
    report = Preflight(on, findings.distinct([*_lowering_failures(traced, checker.kernels, on), *checker.found]))
    return mosaic_check.added_to(report, traced.jaxpr) if mosaic else report


# Lowering.


def _lowering_failures(traced: tracing.Traced, kernels: Sequence[EqnPath], on: str) -> list[Finding]:
    """The first error in lowering, if there is one, at the first kernel that does not lower by itself."""
    try:
        # A call to the host cannot be lowered for a device that is absent, so then only the kernels are.
        if any(eqn.primitive.name in _HOST_CALLS for eqn in walker.equations(traced.jaxpr)):
            for path in kernels:
                _lower_kernel(path[-1], on)
        else:
            _lower_program(traced, on)
    except Exception as error:
        first_line = next(iter(str(error).strip().splitlines()), "")
        message = f"{type(error).__name__}: {first_line}"
        culprit = next((path for path in kernels if not _lowers(path[-1], on)), ())
        return [findings.at(culprit, "lowering", message, "Change what Pallas names here.")]
    return []


def _not_interpreted(eqn: Eqn) -> Eqn:
    if eqn.primitive.name != "pallas_call":
        return eqn
    return eqn.replace(params=eqn.params | {"interpret": False})


def _lower_program(traced: tracing.Traced, on: str) -> None:
    jaxpr = walker.rewrite(traced.jaxpr, _not_interpreted)
    program = functools.partial(jax.core.eval_jaxpr, walker.body_of(jaxpr), walker.consts_of(jaxpr))
    with tracing.for_chip(on):
        lowering.lower(program, *traced.arrays, on=on)


def _lower_kernel(kernel: Eqn, on: str) -> None:
    shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in kernel.invars]
    lowering.lower(lambda *args: walker.bind(_not_interpreted(kernel), args), *shapes, on=on)


def _lowers(kernel: Eqn, on: str) -> bool:
    try:
        _lower_kernel(kernel, on)
    except Exception:
        return False
    return True


# What lowering does not check.


class _Checker(pricing.Pricer):
    """Checks a program. Each kernel is checked once by itself, and again with each table that pricing would follow.

    Attributes:
      found: the findings.
      kernels: every kernel, since one in a branch is compiled whether or not that is taken.
    """

    most_tables = 16

    def __init__(self, program: estimator.Program, chip: chips.Chip) -> None:
        super().__init__(chip)
        self._jaxpr = program.jaxpr
        self.found = list(_hbm_findings(program.peak, chip))
        self.kernels = [kernel.path for kernel in schedule.kernels(program.schedule)]
        for kernel in schedule.kernels(program.schedule):
            self._report(kernel.path, _memory_problems(kernel.path[-1], chip))
            self.call(kernel, scalars={}, has_stand_ins=False)
            self.found += hazards.find(kernel.path, chip)
        self.price(program.schedule, program.mesh)
        self.found += _unseen_findings(program.opaque)

    def _report(self, kernel: EqnPath, problems: Iterable[Problem]) -> None:
        name = pipeline.kernel_name(kernel[-1])
        self.found += [findings.at(kernel, x.kind, f"{name}: {x.message}", x.fix) for x in problems]

    def bounded(
        self, price: pricing.Price, what: str, unknowns: Sequence[Unknown], eqn: Eqn, cases: Cases, chosen: Choice
    ) -> Tally:
        """A fault under stand-ins would say nothing of the real values."""
        return price(cases, chosen)

    def call(self, kernel: schedule.Kernel, scalars: pricing.Scalars, has_stand_ins: bool) -> Tally:
        eqn = kernel.path[-1]
        try:
            call = pipeline.Pipeline(eqn, scalars, self.chip, worst_case=True)
        except ValueError:
            message = f"its blocks were not checked, since its grid has more than {pipeline.MOST_STEPS:,} steps."
            self._report(kernel.path, [Problem("unseen", message, "Check it on a smaller input.")])
            return Tally()
        self._report(kernel.path, grids.problems(call, _caller(kernel.path, self._jaxpr)))
        return Tally()


def _caller(kernel: EqnPath, program: Jaxpr) -> Jaxpr:
    """The jaxpr that holds a kernel's equation."""
    candidates = walker.nested(kernel[-2]) if len(kernel) > 1 else [program]
    return next(x for x in candidates if any(eqn.outvars == kernel[-1].outvars for eqn in walker.body_of(x).eqns))


def _unseen_findings(opaque: Sequence[EqnPath]) -> Iterator[Finding]:
    for path in opaque:
        name = path[-1].primitive.name
        inside = {inner.primitive.name for inner in walker.equations_inside(path[-1])}
        hides_kernel = "pallas_call" in inside or not inside.isdisjoint(_OTHER_KERNELS)
        if primitives.is_foreign(name) or name in _OTHER_KERNELS or hides_kernel:
            yield findings.at(path, "unseen", f"What `{name}` runs was not checked.", "Check that code separately.")


def _hbm_findings(peak: liveness.Peak, chip: chips.Chip) -> Iterator[Finding]:
    """The finding is at the line that makes the largest array."""
    if peak.nbytes <= chip.hbm_capacity_bytes:
        return
    message = (
        f"A device needs about {readable.memory(peak.nbytes)} of HBM at once, and {chip.name} has "
        f"{readable.memory(chip.hbm_capacity_bytes)}. Arguments take {readable.memory(peak.argument_bytes)}"
    )
    if peak.largest_path:
        message += f", and the largest other array, which is made here, {readable.memory(peak.largest_bytes)}"
    fix = (
        "Shard it over more devices, or use a smaller batch, jax.checkpoint or donate_argnums. For logits, use a fused "
        "loss such as pk.linear_cross_entropy."
    )
    yield findings.at(peak.largest_path, "hbm", f"{message}.", fix)


def _memory_problems(kernel: Eqn, chip: chips.Chip) -> Iterator[Problem]:
    capacity = chip.info.vmem_capacity_bytes
    limit = memory.vmem_limit(kernel, chip)
    if limit > capacity:
        message = f"it asks for {_mib(limit)} of VMEM, and {chip.name} has {_mib(capacity)}."
        yield Problem("vmem", message, "Lower vmem_limit_bytes.")
    vmem_fix = f"Use smaller blocks, or raise vmem_limit_bytes towards {_mib(capacity)}."
    yield from _overflow(kernel, "vmem", min(limit, capacity), vmem_fix)
    yield from _overflow(kernel, "smem", chip.info.smem_capacity_bytes, "Keep scalar operands to small tables.")


def _overflow(kernel: Eqn, space: memory.OnChipSpace, limit: int, fix: str) -> Iterator[Problem]:
    uses = memory.needed(kernel, space)
    total = sum(uses.values())
    if total > limit:
        parts = ", ".join(f"{use} {_mib(size)}" for use, size in uses.items() if size)
        yield Problem(space, f"it needs {_mib(total)} of {space.upper()} ({parts}); the limit is {_mib(limit)}.", fix)


def _mib(size: int) -> str:
    return f"{size / tiling.MIB:.1f} MiB"
