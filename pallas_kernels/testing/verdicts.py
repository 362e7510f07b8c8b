"""Applies the checker to an op of the registry. The tests and the bridge both judge by these."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from pallas_kernels.analysis import primitives, walker
from pallas_kernels.core import calls, chips
from pallas_kernels.core.precision import FP16, PrecisionPolicy
from pallas_kernels.core.spec import Control, KernelSpec
from pallas_kernels.core.types import Keywords
from pallas_kernels.testing import checker
from pallas_kernels.testing.checker import Comparison

Function = Callable[..., PyTree]


class ControlVerdict(NamedTuple):
    is_caught: bool  # By the check that the control is aimed at.
    comparison: Comparison


def gpu_kernel(function: Function, inputs: Keywords, **options: object) -> str | None:
    """Whose GPU kernel the call traces to: "cuDNN", "Mosaic GPU", or None."""
    call, arrays = calls.bind(function, inputs, **options)
    equations = list(walker.equations(jax.make_jaxpr(call)(arrays)))
    if any(eqn.primitive.name.startswith("dot_product_attention") for eqn in equations):
        return "cuDNN"
    return "Mosaic GPU" if any(map(primitives.is_gpu_kernel, equations)) else None


def promised(spec: KernelSpec, inputs: Keywords, kernel: str | None) -> PrecisionPolicy:
    """The policy of a call that runs that GPU `kernel`. cuDNN multiplies float16 as it is, where we would widen it."""
    policy = spec.resolved_policy(inputs)
    return FP16 if kernel == "cuDNN" and policy.output_dtype == jnp.float16 else policy


def compare(
    spec: KernelSpec,
    inputs: Keywords,
    function: Function | None = None,
    *,
    judged_as: PrecisionPolicy | None = None,
    emulate: str | None = None,
    seed: int = 0,
    **options: Any,
) -> Comparison:
    """The op, or `function` in its place, against the op's reference. `options` go to the former alone."""
    if judged_as is None:
        may_be_cudnn = spec.gpu_library == "cuDNN" and chips.card() is not None
        judged_as = promised(spec, inputs, gpu_kernel(spec.function, inputs, **options) if may_be_cudnn else None)
    return checker.compare(
        function or spec.function,
        spec.reference,
        inputs,
        policy=judged_as,
        output_dtypes=spec.output_dtypes(inputs, judged_as) if spec.output_dtypes else None,
        gradients=bool(spec.trained),
        seed=seed,
        options=options,
        emulate=emulate,
    )


def batch_invariant(
    spec: KernelSpec, inputs: Keywords, whole: PyTree, function: Function | None = None, **options: object
) -> bool:
    """Whether the spec's excerpt, run by itself, has the very bits that it has in `whole`, the output for `inputs`.

    If the spec has `same_bits` instead, whether those agree.
    """
    if spec.same_bits:
        first, *others = spec.same_bits(function or spec.function, inputs, options)
        return all(jnp.array_equal(first, other) for other in others)
    assert spec.excerpt is not None
    excerpt = spec.excerpt(inputs)
    call, arrays = calls.bind(function or spec.function, excerpt.inputs, **options)
    pairs = zip(jax.tree.leaves(jax.jit(call)(arrays)), jax.tree.leaves(whole), strict=True)
    return all(jnp.array_equal(alone, together[excerpt.place]) for alone, together in pairs)


def caught(
    spec: KernelSpec, control: Control, inputs: Keywords, *, emulate: str | None = None, seed: int = 0, **options: Any
) -> ControlVerdict:
    inputs = inputs | control.keywords
    found = compare(spec, inputs, control.function, emulate=emulate or control.emulate, seed=seed, **options)
    match control.fails:
        case "invariance":
            call, arrays = calls.bind(control.function, inputs, **options)
            is_caught = not batch_invariant(spec, inputs, jax.jit(call)(arrays), control.function, **options)
        case "dtype":
            is_caught = any(check.dtype != check.expected_dtype for check in found.checks)
        case "all numbers":
            is_caught = all(check.budget_used > 1 for check in found.checks)
        case "numbers":
            is_caught = found.budget_used > 1
    return ControlVerdict(is_caught, found)


def quantization_error(spec: KernelSpec, inputs: Keywords, output: jax.Array) -> float:
    """The distance of `output` from the unquantised float32 result, relative to that result's norm."""
    call, arrays = calls.bind(spec.reference, inputs | {"policy": None})
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(call)(arrays)
    return float(jnp.linalg.norm(output - exact) / jnp.linalg.norm(exact))
