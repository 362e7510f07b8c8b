"""Checks a kernel, ours or yours, against a plain float32 reference.

The tolerance is not a setting. It is derived from the reference and the policy; see `docs/precision.md`. This file
decides which trials to run, and runs the kernel in each. `trials` runs the reference, and `scoring` judges the two.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.analysis import primitives, walker
from pallas_kernels.core import arguments, calls
from pallas_kernels.core.calls import Inputs
from pallas_kernels.core.precision import FP32, PrecisionPolicy
from pallas_kernels.core.types import Keywords
from pallas_kernels.testing import trials
from pallas_kernels.testing.comparison import Check, Comparison
from pallas_kernels.testing.trials import Results, Trial

_COTANGENT_STREAM = 0x5EED  # Keeps the cotangent apart from inputs that were drawn with the same seed.


def compare(
    kernel: Callable[..., PyTree],
    reference: Callable[..., PyTree],
    inputs: Inputs,
    *,
    policy: PrecisionPolicy = FP32,
    output_dtypes: PyTree[DTypeLike] | None = None,
    gradients: bool = True,
    seed: int = 0,
    options: Keywords | None = None,
    emulate: str | None = None,
) -> Comparison:
    """Compares values, dtypes and the gradient of every float input.

    Args:
      kernel: the function under test. It runs under `jit`, with whatever matmul precision is ambient.
      reference: the plain formula in `jax.numpy`. It gets float32 inputs, and matmul precision "highest".
      inputs: a tuple of positional or a dict of keyword arguments for both. Those that are not arrays are static.
        If both can also differentiate a Python float, its gradient is checked in a run of its own.
      policy: the rounding that `kernel` is allowed.
      output_dtypes: the dtype of each output, if not all are the policy's. A gradient has its input's dtype.
      gradients: False for a kernel that has no backward pass.
      seed: seeds the random cotangent.
      options: keywords for `kernel` alone.
      emulate: a chip on which both are emulated, to see what the check would say there.

    Returns:
      A check of each output and gradient, with the share of its tolerance that it used. Wrong values or dtypes do not
      raise.

    Raises:
      AssertionError: if the outputs of the two differ in structure or shape.
      NotImplementedError: if the reference has an operation through which no tolerance can be derived.
    """
    bound_kernel, arrays = calls.bind(kernel, inputs, **options or {})
    bound_reference, _ = calls.bind(reference, inputs)
    arrays = jax.tree.map(functools.partial(arguments.as_jax_array, "inputs"), arrays)

    def reference_in_float32(arrays: calls.Arrays) -> PyTree:
        return bound_reference(trials.in_float32(arrays))

    with jax.default_matmul_precision("highest"):
        reference_jaxpr, shapes = jax.make_jaxpr(reference_in_float32, return_shape=True)(arrays)
    chex.assert_trees_all_equal_shapes(jax.eval_shape(bound_kernel, arrays), shapes)

    trial = Trial(
        kernel=bound_kernel,
        reference=bound_reference,
        arrays=arrays,
        cotangent=_random_cotangent(shapes, policy.output_dtype if output_dtypes is None else output_dtypes, seed),
        wrt=None if gradients else (),
        policy=policy,
        has_dots=any(eqn.primitive.name in primitives.DOTS for eqn in walker.equations(reference_jaxpr)),
        emulate=emulate,
    )
    results = _run_kernel(trial)
    checks = trial.judge(results)
    if gradients:
        aligned = trial.aligned_with(results.outputs)
        checks = _with_sums_rechecked(checks, aligned) + _python_float_checks(aligned)
    return Comparison(tuple(checks), results.outputs, rerun=functools.partial(_run_kernel, trial))


def assert_matches(
    kernel: Callable[..., PyTree], reference: Callable[..., PyTree], inputs: Inputs, **keywords: Any
) -> Comparison:
    """Asserts that a kernel passes every check of `compare`.

    Args:
      kernel: the function under test.
      reference: the plain formula in `jax.numpy`.
      inputs: a tuple of positional or a dict of keyword arguments for both.
      **keywords: those of `compare`, such as `policy`.

    Returns:
      The comparison, which shows how much of its tolerance each check used.

    Raises:
      AssertionError: unless all checks pass. Its message lists them all.
    """
    comparison = compare(kernel, reference, inputs, **keywords)
    message = "The kernel does not match its reference:\n" + str(comparison)
    for check in comparison.checks:
        chex.assert_equal(check.dtype, check.expected_dtype, custom_message=message, include_default_message=False)
        chex.assert_scalar_in(check.budget_used, 0, 1, custom_message=message, include_default_message=False)
        chex.assert_equal(check.conclusive, True, custom_message=message, include_default_message=False)
    return comparison


_run = jax.jit(trials.evaluate, static_argnums=(0, 1, 2))  # The tests swap in one that compiles faster.


def _run_kernel(trial: Trial) -> Results:
    return _run(trial.kernel, trial.wrt, trial.emulate, trial.arrays, trial.cotangent)


def _random_cotangent(shapes: PyTree[jax.ShapeDtypeStruct], float_dtypes: PyTree[DTypeLike], seed: int) -> PyTree:
    """Standard normal, in the dtype that each output should have. `float_dtypes` may be a prefix of `shapes`."""
    rng = np.random.default_rng([seed, _COTANGENT_STREAM])

    def draw(output: jax.ShapeDtypeStruct, float_dtype: DTypeLike) -> jax.Array:
        dtype = np.dtype(float_dtype) if calls.is_float(output) else output.dtype
        return jnp.asarray(rng.standard_normal(output.shape).astype(dtype))

    return jax.tree.map(draw, shapes, jax.tree.broadcast(float_dtypes, shapes))


def _with_sums_rechecked(checks: list[Check], aligned: Trial) -> list[Check]:
    """`checks`, where each scalar and vector has also been checked with a cotangent that does not cancel."""
    if not any(calls.is_float(x) and x.ndim < 2 for x in jax.tree.leaves(aligned.arrays)):
        return checks
    results = _run_kernel(aligned)
    pairs = zip(checks, aligned.judge(results), jax.tree.leaves(results), strict=True)
    return [_stricter(first, second) if array.ndim < 2 else first for first, second, array in pairs]


def _stricter(first: Check, second: Check) -> Check:
    """The check that used more of its tolerance. It is enough if either is conclusive."""
    worse = max(first, second, key=lambda check: check.budget_used)
    return dataclasses.replace(worse, conclusive=first.conclusive or second.conclusive)


def _python_float_checks(aligned: Trial) -> list[Check]:
    """The checks of the gradients in arguments that were given as Python floats."""
    trial = aligned.with_python_floats()
    if trial is None:
        return []
    results = _run_kernel(trial)
    num_outputs = len(jax.tree.leaves(results.outputs))
    return trial.judge(results)[num_outputs:]
