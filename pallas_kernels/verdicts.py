"""Applies the checks in `testing` to an op of the registry. The tests and the bridge both judge by these."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import calls, testing
from pallas_kernels.spec import Control, KernelSpec, Keywords


def compare(
    spec: KernelSpec,
    inputs: Keywords,
    function: Callable[..., Any] | None = None,
    *,
    emulate: str | None = None,
    seed: int = 0,
    **options: Any,
) -> testing.Comparison:
    """The op, or `function` in its place, against the op's reference."""
    policy = spec.resolved_policy(inputs)
    outputs = (policy.output_dtype, jnp.float32) if inputs.get("return_residual") else None
    return testing.compare(
        function or spec.function,
        spec.reference,
        inputs,
        policy=policy,
        output_dtypes=outputs,
        seed=seed,
        options=options,
        emulate=emulate,
    )


def batch_invariant(
    spec: KernelSpec, inputs: Keywords, whole: Any, function: Callable[..., Any] | None = None, **options: Any
) -> bool:
    """Whether the spec's excerpt, run by itself, has the very bits that it has in `whole`, the output for `inputs`."""
    assert spec.excerpt is not None
    fewer, index = spec.excerpt(inputs)
    call, arrays = calls.bind(function or spec.function, fewer, **options)
    pairs = zip(jax.tree.leaves(jax.jit(call)(arrays)), jax.tree.leaves(whole), strict=True)
    return all(jnp.array_equal(part, x[index]) for part, x in pairs)


def caught(
    spec: KernelSpec, control: Control, inputs: Keywords, *, emulate: str | None = None, seed: int = 0, **options: Any
) -> tuple[bool, testing.Comparison]:
    """Whether the check that `control` is aimed at rejects it."""
    inputs = inputs | control.keywords
    found = compare(spec, inputs, control.function, emulate=emulate or control.emulate, seed=seed, **options)
    if control.fails == "invariance":
        call, arrays = calls.bind(control.function, inputs, **options)
        return not batch_invariant(spec, inputs, jax.jit(call)(arrays), control.function, **options), found
    if control.fails == "dtype":
        return any(check.dtype != check.expected_dtype for check in found.checks), found
    return found.budget_used > 1, found


def quantization_error(spec: KernelSpec, inputs: Keywords, output: jax.Array) -> float:
    """The distance of `output` from the unquantised float32 result, relative to that result's norm."""
    call, arrays = calls.bind(spec.reference, inputs | {"policy": None})
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(call)(arrays)
    return float(jnp.linalg.norm(output - exact) / jnp.linalg.norm(exact))
