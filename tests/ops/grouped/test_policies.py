"""The split and the quantised policies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.ops.grouped import quantized
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.testing import verdicts
from tests.helpers import (
    check,
    equations,
    every_implementation,
    skip_unless_offered,
    small_inputs,
    training_step,
    without_gpu,
)

SPEC = KERNELS["grouped_dense"]
QUANTIZED = (pk.INT8, pk.FP8, pk.MXFP8)


@pytest.mark.slow
@every_implementation
@pytest.mark.parametrize("policy", [pk.BF16X3, *QUANTIZED], ids=repr)
def test_matches_an_independent_reference(implementation, policy):
    skip_unless_offered(implementation, policy=policy)
    check(
        SPEC,
        small_inputs(SPEC, "float32") | {"policy": policy},
        implementation=implementation,
        config=SPEC.small_config,
    )


@pytest.mark.parametrize("policy", [pk.BF16X3, *QUANTIZED], ids=repr)
def test_plain_bf16_does_not_pass_for_it(policy):
    def bf16(**inputs):
        return pk.grouped_dense(**inputs | {"policy": pk.BF16.with_output(policy.output_dtype)})

    assert verdicts.compare(SPEC, small_inputs(SPEC, "float32") | {"policy": policy}, bf16).checks[0].budget_used > 1


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "on"), [(pk.INT8, "v5e"), (pk.INT8, "7x"), (pk.FP8, "v5p"), (pk.FP8, "7x")])
def test_on_chips_with_and_without_an_8_bit_path(policy, on):
    inputs = small_inputs(SPEC) | {"policy": policy}
    testing.assert_matches(SPEC.function, SPEC.reference, inputs, policy=policy, gradients=False, emulate=on)
    inputs = SPEC.abstract_inputs(SPEC.real_shapes[0]) | {"policy": policy}
    assert pk.preflight(*training_step(SPEC, inputs), on=on).findings == []
    eight, sixteen = (
        pk.estimate(pk.grouped_dense, **inputs | {"policy": p}, on=on).busy["mxu"] for p in (policy, pk.BF16)
    )
    assert sixteen / eight == pytest.approx(2 if (policy == pk.FP8) == (on == "7x") else 1, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "most"), [(pk.BF16, 0), (pk.INT8, 0.015), (pk.FP8, 0.05), (pk.MXFP8, 0.06)], ids=repr
)
def test_large_groups_where_a_bf16_dbias_drifts(policy, most):
    sizes = np.int32([4096, 128, 1024, 256, 512, 128, 2048, 384])
    inputs = SPEC.inputs((int(sizes.sum()), 256, 128, 8)) | {"group_sizes": sizes}
    if not most:
        drift = verdicts.caught(SPEC, SPEC.controls[0], inputs)[1]
        assert [check.name for check in drift.checks if not check.passed] == ["grad bias"]
    found = check(SPEC, inputs | {"policy": policy})
    assert most / 4 < verdicts.quantization_error(SPEC, inputs, found.output) < max(most, 0.003)


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("policy", [pk.INT8, pk.FP8], ids=repr)
def test_weights_quantised_once(implementation, policy):
    inputs = small_inputs(SPEC) | {"implementation": implementation}
    weights = pk.quantize(inputs["kernel"], policy)
    assert weights.values.dtype == policy.operand_dtype
    served = jax.jit(lambda weights: pk.grouped_dense(**inputs | {"kernel": weights}))(weights)
    assert jnp.array_equal(served, pk.grouped_dense(**inputs, policy=policy))


def test_gradients_through_quantised_weights():
    x, weights = jnp.ones((2, 3)), pk.quantize(jnp.array([[1.0], [-1.0], [0.0]]), pk.FP8)
    np.testing.assert_array_equal(jax.grad(lambda x: pk.matmul(x, weights).sum())(x), [[1, -1, 0]] * 2)
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda weights: pk.matmul(x, weights).sum())(weights)


def test_mx_values_by_hand():
    """With a largest value of 7.9 the scale is 2^-6: it saturates at 7, and the smallest step is 2^-15."""
    x = jnp.zeros((1, 33)).at[0, :5].set(jnp.array([7.9, 1.06, 1.19, 2.0**-15, 2.0**-17])).at[0, 32].set(2.0**-17)
    got = quantized.mx_along(x, 1)[0]
    assert [*got[:5].tolist(), got[32]] == [7, 1, 1.25, 2.0**-15, 0, 2.0**-17]


def test_mx_blocks_do_not_mix_groups():
    x = jnp.array([1e6] * 5 + [1e-3] * 20 + [1e9] * 7)[:, None]
    np.testing.assert_allclose(np.float32(quantized.mx_by_group(x, jnp.array([0, 5, 5, 25]))[5:25]), 1e-3, rtol=0.07)


@pytest.mark.parametrize("implementation", ["tpu", "xla"])
def test_master_weights_are_never_copied(implementation):
    inputs = SPEC.abstract_inputs((500, 1000, 700, 16), "float32") | {"policy": pk.BF16}
    step, arrays = training_step(SPEC, inputs, ["x"], implementation=implementation)
    makers = {
        e.primitive.name for e in equations(step, arrays) for x in e.outvars if x.aval.size >= inputs["kernel"].size
    }
    assert makers <= {"jit"}


def test_rounding_to_e4m3_does_not_rely_on_a_cast():
    """XLA may fold a cast to 8 bits and back."""
    values = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    np.testing.assert_array_equal(jax.jit(quantized._round_to_e4m3)(x), x.astype(jnp.float8_e4m3fn).astype(np.float32))
