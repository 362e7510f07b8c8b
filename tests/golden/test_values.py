"""Values, dtypes and gradients of every op against its reference."""

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_kernels.core import calls
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.testing import verdicts
from tests.helpers import GPU, check, every_family, every_kernel, floats_of, skip_unless_offered, small_inputs


@every_kernel
@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [
        ("interpret", "float32"),
        ("interpret", "bfloat16"),
        ("xla", "float32"),
        ("xla", "bfloat16"),
        *(pytest.param("gpu", dtype, marks=GPU.marks) for dtype in ("float32", "bfloat16", "float16")),
    ],
)
def test_matches_reference(spec, implementation, dtype):
    skip_unless_offered(implementation, spec)
    check(spec, small_inputs(spec, dtype), implementation=implementation, config=spec.small_config)


@pytest.mark.slow
@every_family
def test_float16_beside_bfloat16_loses_nothing(spec):
    inputs, first = small_inputs(spec, "bfloat16"), spec.operands[0]
    inputs = inputs | {first: small_inputs(spec, "float16")[first]}
    assert spec.resolved_policy(inputs).name == "FP32"
    check(spec, inputs, implementation="xla")


@pytest.mark.slow
@every_family
def test_an_explicit_policy_narrows(spec):
    inputs, options = small_inputs(spec, "float32"), {"implementation": "interpret", "config": spec.small_config}
    narrowed = check(spec, inputs | {"policy": pk.BF16.with_output(jnp.float32)}, **options).output
    call, arrays = calls.bind(spec.reference, inputs)
    exact = floats_of(jax.jit(call)(arrays))
    assert jnp.abs(floats_of(narrowed) - exact).max() > 1e-4 * jnp.abs(exact).max()


CONTROLS = {f"{spec.name}: {c.name}": (spec, c) for spec in KERNELS.values() for c in spec.controls}


@pytest.mark.parametrize(("spec", "control"), CONTROLS.values(), ids=CONTROLS)
@pytest.mark.parametrize("implementation", ["xla", GPU])
def test_control_is_caught(spec, control, implementation):
    skip_unless_offered(implementation, spec)
    assert verdicts.caught(spec, control, small_inputs(spec, control.dtype), implementation=implementation)[0]


@pytest.mark.slow
@every_kernel
def test_zeros_do_not_pass_for_any_gradient(spec):
    def zeros(**inputs):
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(*calls.bind(spec.function, inputs)))

    assert min(check.budget_used for check in verdicts.compare(spec, small_inputs(spec), zeros).checks) > 10
