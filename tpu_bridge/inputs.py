"""Pairs each kernel with its arguments, generated or from a file."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.core import arguments, calls, chips
from pallas_kernels.core.signature import Kind
from pallas_kernels.core.spec import KernelSpec
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.common.reductions import counted_rows
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.pallas.tiling import nbytes
from tpu_bridge import files
from tpu_bridge.errors import UsageError, blaming

SAMPLE = Path(__file__).parent / "data" / "gpt2_sample.npz"
Adapt = Callable[[KernelSpec], KernelSpec]


@dataclasses.dataclass(frozen=True)
class Case:
    """`load` makes the arguments on demand, so that one case at a time is in memory."""

    spec: KernelSpec
    shape: Shape
    load: Callable[[], Keywords]


def named(names: Sequence[str]) -> list[KernelSpec]:
    for name in names:
        if name not in KERNELS:
            raise UsageError(f"kernel: expected some of {', '.join(KERNELS)}, got {name!r}")
    return [KERNELS[name] for name in dict.fromkeys(names)]


def _check_shapes(spec: KernelSpec, inputs: Keywords) -> None:
    """Lets the op's own checks speak before anything is allocated."""
    abstract = {name: x for name, x in inputs.items() if calls.is_abstract(x)}
    jax.eval_shape(lambda traced: spec.function(**inputs | traced, implementation="xla"), abstract)


def _check_values(spec: KernelSpec, inputs: Keywords) -> None:
    """Runs the op outside `jit`, where its own checks see labels and lengths, and refuses what would check nothing."""
    out = jax.tree.leaves(spec.function(**inputs, implementation="xla"))[0]
    for name in spec.operands:
        if not inputs[name].size:
            raise ValueError(f"{name}: expected something to check, got the empty shape {inputs[name].shape}")
    if spec.is_loss:
        counted = counted_rows(inputs)
        is_masked = counted is not None and not counted.any()
    else:
        is_masked = not out.any() and all(inputs[name].any() for name in spec.operands)
    if is_masked:
        raise ValueError("expected something to check, but every row is masked")


def generated(
    names: Sequence[str], shape: Shape | None, dtype: DTypeLike | None, seed: int, adapt: Adapt
) -> list[Case]:
    """With no names, every kernel whose shapes have as many axes as `shape`."""
    specs = named(names) or [spec for spec in KERNELS.values() if not shape or len(shape) == len(spec.axes)]
    if not specs:
        raise UsageError(f"shape: no kernel takes {len(shape or ())} sizes; see --list-kernels")
    cases = []
    for spec in map(adapt, specs):
        if shape:
            if len(shape) != len(spec.axes) or min(shape) < 1:
                raise UsageError(f"shape: {spec.name} expects positive {' x '.join(spec.axes)}, got {shape}")
            files.check_size("shape", max(shape))
            with blaming("shape", ValueError):
                abstract = spec.abstract_inputs(shape, dtype)
                files.check_size("shape", nbytes(calls.bind(spec.function, abstract)[1]))
                _check_shapes(spec, abstract)
        sizes = [shape] if shape else spec.real_shapes if chips.current() else [spec.small_shape]
        cases += [Case(spec, size, functools.partial(spec.inputs, size, dtype, seed)) for size in sizes]
    return cases


def _required(spec: KernelSpec) -> list[str]:
    parameters = inspect.signature(spec.function).parameters
    return [name for name, parameter in parameters.items() if parameter.default is parameter.empty]


def _missing(spec: KernelSpec, keys: Sequence[str]) -> list[str]:
    return [name for name in _required(spec) if name not in keys]


def _argument(spec: KernelSpec, name: str, x: np.ndarray) -> Any:
    """A stored array as the op wants it. Tensor formats keep flags and masks as numbers, and scalars as [1]."""
    kind, axes = spec.signature.arguments[name].kind, spec.signature.arguments[name].axes
    if kind in (Kind.MASK, Kind.FLAG) and x.dtype != bool and np.isin(x, (0, 1)).all():
        x = x != 0
    may_be_scalar = all(axis.startswith("#") for axis in axes.split()) and len(axes.split()) < 2
    if x.size == 1 and may_be_scalar:
        x = x.reshape(())
    if kind in (Kind.FLAG, Kind.STATIC):
        return tuple(x.tolist()) if x.ndim else x.item()
    with np.errstate(over="ignore"):  # A float64 mask of -1e300 is meant as -inf.
        return arguments.as_jax_array(name, x)


def _check_nan(spec: KernelSpec, inputs: Keywords) -> None:
    """NaN is fine where it is masked. Elsewhere it leaves nothing to compare."""
    call, arrays = calls.bind(spec.reference, inputs)
    holding = [name for name, x in arrays.items() if calls.is_float(x) and jnp.isnan(x).any()]
    if holding and any(jnp.isnan(x).any() for x in jax.tree.leaves(jax.jit(call)(arrays))):
        raise ValueError(f"{', '.join(holding)}: expected numbers, got NaN that reaches the result")


def from_file(names: Sequence[str], path: Path, adapt: Adapt = lambda spec: spec) -> list[Case]:
    """With no names, every kernel whose arguments the file holds."""
    specs = named(names) or list(KERNELS.values())
    arrays, keys = files.read(path, {name for spec in specs for name in spec.signature.arguments})
    fitting = [spec for spec in KERNELS.values() if not _missing(spec, keys)]
    specs = specs if names else fitting or specs[:1]
    cases = []
    for spec in map(adapt, specs):
        if missing := _missing(spec, keys):
            hint = f"They fit --kernel {','.join(s.name for s in fitting)}." if fitting else "See --list-kernels."
            shown = f"{keys[:12]}{' and more' * (len(keys) > 12)}"
            raise UsageError(f"{str(path)!r}: {spec.name} needs the keys {missing}, and the file has {shown}. {hint}")
        with blaming(repr(str(path)), ValueError, TypeError):
            inputs = {name: _argument(spec, name, x) for name, x in arrays.items() if name in spec.signature.arguments}
            _check_values(KERNELS[spec.name], inputs)
            _check_shapes(spec, inputs)  # On a mesh, they must also divide.
            if spec.check_data:
                spec.check_data(inputs)
            _check_nan(spec, inputs)
        cases.append(Case(spec, inputs[spec.operands[0]].shape, inputs.copy))
    return cases


def listing() -> list[dict[str, Any]]:
    return [
        {
            "kernel": spec.name,
            "policy": spec.function.policy.name,
            "shape": list(spec.axes),
            "required": _required(spec),
            "optional": [name for name in spec.signature.arguments if name not in _required(spec)],
        }
        for spec in KERNELS.values()
    ]
