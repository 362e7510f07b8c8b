"""Inputs on which other libraries have gone wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import check, every_implementation, skip_unless_offered

SPEC = KERNELS["grouped_dense"]
SHAPE = (100, 96, 72, 4)  # No tile divides it.
TILES = pk.GroupedConfig(32, 128, 128, 16, 128, 128, 32, 128, 128)
pytestmark = every_implementation


@functools.cache
def step(implementation, policy):
    def run(inputs, cotangent):
        def f(x, kernel, bias):
            given = inputs | {"x": x, "kernel": kernel, "bias": bias}
            return pk.grouped_dense(**given, policy=policy, implementation=implementation, config=TILES)

        out, pull = jax.vjp(f, inputs["x"], inputs["kernel"], inputs["bias"])
        return out, *pull(cotangent.astype(out.dtype))

    return jax.jit(run)


def inputs_with(sizes, **more):
    return SPEC.inputs(SHAPE, "float32") | {"group_sizes": np.int32(sizes)} | more


@pytest.mark.parametrize("sizes", [[25] * 4, [0, 50, 0, 50], [33, 0, 67, 0], [1, 2, 3, 4], [0, 0, 0, 100], [0] * 4])
def test_sizes(implementation, sizes):
    _, gradients = check(SPEC, inputs_with(sizes), implementation=implementation, config=TILES).rerun()
    empty = np.equal(sizes, 0)
    assert not gradients["kernel"][empty].any() and not gradients["bias"][empty].any()


@pytest.mark.parametrize("offset", [0, 2, 3])
def test_a_device_that_holds_some_experts(implementation, offset):
    inputs = inputs_with([20, 13, 0, 9, 40, 0, 11], group_offset=np.int32(offset))
    check(SPEC, inputs, implementation=implementation, config=TILES)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, pk.INT8, pk.MXFP8])
def test_nan_in_unused_rows_and_empty_groups_reaches_nothing(implementation, policy):
    skip_unless_offered(implementation, policy=policy)
    clean, cotangent = inputs_with([30, 0, 41, 0]), jnp.ones((100, 72))
    dirty = clean | {
        "x": clean["x"].at[71:].set(np.nan),
        "kernel": clean["kernel"].at[1::2].set(np.nan),
        "bias": clean["bias"].at[1::2].set(np.nan),
    }
    run = step(implementation, policy)
    got = run(dirty, cotangent.at[71:].set(np.nan))
    for a, b in zip(got, run(clean, cotangent), strict=True):
        assert jnp.array_equal(a, b) and a.any()
    assert not got[0][71:].any() and not got[1][71:].any()


@pytest.mark.parametrize("sizes", [[50, -1, 20, 0], [50, 51, 0, 0], [2**30] * 4])
def test_impossible_sizes(implementation, sizes):
    with pytest.raises(ValueError, match="group_sizes: expected"):
        pk.grouped_dense(**inputs_with(sizes), implementation=implementation)
    assert all(jnp.isnan(x).all() for x in step(implementation, None)(inputs_with(sizes), jnp.ones((100, 72))))


def test_dbias_of_4096_rows(implementation):
    def total(bias):
        x, kernel = jnp.ones((4096, 8), jnp.bfloat16), jnp.ones((1, 8, 8), jnp.bfloat16)
        return pk.grouped_dense(x, kernel, [4096], bias=bias, implementation=implementation).astype(jnp.float32).sum()

    assert (jax.grad(total)(jnp.zeros((1, 8), jnp.bfloat16)) == 4096).all()


@pytest.mark.slow
def test_fp32_keeps_all_24_bits(implementation):
    matmul = functools.partial(pk.matmul, implementation=implementation)
    matmul = matmul if implementation == "gpu" else pk.emulate(matmul, on="v5e")
    assert matmul(np.float32([0.3744, 0.1656]), np.float32([[0.3946], [0.1569]]))[0] == pytest.approx(
        0.17372088, abs=2e-8
    )
    matrix, one_hot = np.float32(1 + np.arange(16 * 24).reshape(16, 24) * 2.0**-23), np.eye(16, dtype=np.float32)[::-1]
    np.testing.assert_array_equal(matmul(one_hot, matrix), matrix[::-1])
    assert (matmul(one_hot, matrix, policy=pk.BF16) == 1).all()


@pytest.mark.parametrize("policy", [pk.FP32, pk.BF16X3], ids=repr)
def test_splitting_the_largest_float_does_not_overflow(implementation, policy):
    x = np.float32([[np.finfo(np.float32).min], [np.inf], [1]])
    np.testing.assert_allclose(
        pk.matmul(x, np.float32([[0.3]]), policy=policy, implementation=implementation), 0.3 * x, rtol=1e-4
    )


def test_nothing_to_multiply(implementation):
    matmul = functools.partial(pk.matmul, implementation=implementation)
    assert matmul(jnp.ones((0, 3)), jnp.ones((3, 2))).shape == (0, 2)
    np.testing.assert_array_equal(matmul(jnp.ones((1, 0)), jnp.ones((0, 2)), bias=jnp.arange(2.0)), [[0, 1]])


@pytest.mark.slow
@pytest.mark.structure
@pytest.mark.parametrize("seed", range(2))
def test_random_shapes_and_tiles(implementation, seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(1, 400, 3).tolist(), int(rng.integers(1, 9)))
    sizes = rng.multinomial(shape[0], rng.dirichlet(np.full(shape[3] + 1, 0.5)))[:-1]
    config = pk.GroupedConfig(*(rng.integers(1, 4, 9) * [48, 128, 128, 16, 128, 128, 144, 128, 128]).tolist())
    inputs = SPEC.inputs(shape, seed=seed) | {"group_sizes": sizes.astype(np.int32), "bias": None}
    check(SPEC, inputs, implementation=implementation, config=config)


@pytest.mark.slow
def test_batched_matmul_with_a_shared_bias(implementation):
    a, b, bias = (
        jnp.asarray(np.random.default_rng(0).normal(size=s), jnp.bfloat16) for s in ((2, 3, 5, 7), (2, 3, 7, 4), (4,))
    )
    kernel = functools.partial(pk.matmul, implementation=implementation)
    testing.assert_matches(kernel, lambda a, b, bias: a @ b + bias, {"a": a, "b": b, "bias": bias}, policy=pk.BF16)
