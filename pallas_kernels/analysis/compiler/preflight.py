"""Says why a function's kernels would not compile or fit on a TPU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from pallas_kernels.analysis import findings, primitives, private, tracing, walker
from pallas_kernels.analysis.compiler import hazards, lowering
from pallas_kernels.analysis.compiler.mosaic import check as mosaic_check
from pallas_kernels.analysis.compiler.mosaic.result import Preflight
from pallas_kernels.analysis.cost import estimator, memory, pipeline
from pallas_kernels.analysis.cost.lazy_values import LazyValue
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
      Each reason why it would not compile or fit, with its line and a fix. A failure to lower comes first.

    Raises:
      ValueError: if `on` is unknown, or a kernel has more than 4,194,304 grid steps.
      RuntimeError: if `mosaic` is set and the passes are not installed.
    """
    chip = chips.named(on)
    with chips.targeting(on), private.own_lines_in_kernels():
        traced = tracing.trace(fn, *args, **kwargs)
    checker = _KernelChecker(chip)
    checker.estimate(private.without_dead_code(private.expanded(traced.jaxpr)), traced.arrays)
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


class _Problem(NamedTuple):
    """A finding about a whole kernel, before that kernel's name and place are added."""

    kind: str
    message: str
    fix: str


class _KernelChecker(estimator.Estimator):
    """Checks each kernel instead of counting it. The estimator's walk finds them, with the tables that steer them."""

    def __init__(self, chip: chips.Chip) -> None:
        super().__init__(chip, worst_case=True)
        self.found: list[Finding] = []
        self.kernels: list[EqnPath] = []

    def branches(self, eqn: Eqn, which: LazyValue | None) -> Sequence[Jaxpr]:
        """A branch is compiled whether or not it is taken."""
        return walker.branches(eqn, self.chip.name)

    def kernel(self, call: pipeline.Pipeline) -> None:
        self.kernels.append(self.path)
        problems = list(_memory_problems(call.kernel, self.chip))
        for window in call.windows:
            problems += _block_problems(window, call.num_steps)
        name = pipeline.kernel_name(call.kernel)
        for problem in problems:
            self.found.append(findings.at(self.path, problem.kind, f"{name}: {problem.message}", problem.fix))
        self.found += hazards.find(self.path, self.chip)

    def primitive(self, eqn: Eqn, args: list[estimator.XlaValue]) -> Sequence[estimator.XlaValue]:
        name = eqn.primitive.name
        inside = {inner.primitive.name for inner in walker.equations_inside(eqn)}
        hides_kernel = "pallas_call" in inside or not inside.isdisjoint(_OTHER_KERNELS)
        if primitives.is_foreign(name) or name in _OTHER_KERNELS or hides_kernel:
            message = f"What `{name}` runs was not checked."
            self.found.append(findings.at(self.path, "unseen", message, "Check that code separately."))
        return super().primitive(eqn, args)


def _memory_problems(kernel: Eqn, chip: chips.Chip) -> Iterator[_Problem]:
    capacity = chip.info.vmem_capacity_bytes
    limit = memory.vmem_limit(kernel, chip)
    if limit > capacity:
        message = f"it asks for {_mib(limit)} of VMEM, and {chip.name} has {_mib(capacity)}."
        yield _Problem("vmem", message, "Lower vmem_limit_bytes.")
    vmem_fix = f"Use smaller blocks, or raise vmem_limit_bytes towards {_mib(capacity)}."
    yield from _overflow(kernel, "vmem", min(limit, capacity), vmem_fix)
    yield from _overflow(kernel, "smem", chip.info.smem_capacity_bytes, "Keep scalar operands to small tables.")


def _overflow(kernel: Eqn, space: memory.OnChipSpace, limit: int, fix: str) -> Iterator[_Problem]:
    uses = memory.needed(kernel, space)
    total = sum(uses.values())
    if total > limit:
        parts = ", ".join(f"{use} {_mib(size)}" for use, size in uses.items() if size)
        yield _Problem(space, f"it needs {_mib(total)} of {space.upper()} ({parts}); the limit is {_mib(limit)}.", fix)


def _mib(size: int) -> str:
    return f"{size / tiling.MIB:.1f} MiB"


def _block_problems(window: pipeline.Window, num_steps: int) -> Iterator[_Problem]:
    operand = window.mapping.origin
    if _splits_a_1d_register(window):
        message = f"the 1-D block of {operand} is not a whole number of registers."
        yield _Problem("1d-block", message, "Make the array 2-D.")

    # A block with padding may begin outside the array.
    is_padded = any(any(getattr(dim, "padding", ())) for dim in window.mapping.block_shape)
    if not window.is_known or num_steps == 0 or is_padded:
        return
    if _leaves_array(window):
        message = f"the index map of {operand} leaves the array."
        yield _Problem("block-index", message, "Clamp the index, or shorten the grid.")
    if window.is_output and _revisits_a_block(window, num_steps):
        message = f"it leaves a block of {operand} and later returns to it."
        yield _Problem("output-revisit", message, "Put reduction axes last.")


def _splits_a_1d_register(window: pipeline.Window) -> bool:
    shape = window.mapping.array_aval.shape
    if len(shape) != 1 or memory.space_of(window.mapping.block_aval) != "vmem":
        return False
    (size,) = window.sizes
    return size < shape[0] and size % (tiling.SUBLANES * tiling.LANES) != 0


def _leaves_array(window: pipeline.Window) -> bool:
    axes = zip(window.known_starts, window.mapping.array_aval.shape, strict=True)
    return any(starts.min() < 0 or starts.max() >= max(size, 1) for starts, size in axes)


def _revisits_a_block(window: pipeline.Window, num_steps: int) -> bool:
    if not window.starts:  # A scalar.
        return False
    arrivals = window.moves(np.arange(num_steps), if_unknown=False)
    visits = np.stack(window.known_starts, axis=1)[arrivals]
    return len(np.unique(visits, axis=0)) < len(visits)
