"""Beside `jax.nn` and splash, where they are right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from benchmarks import attention, peers, run
from benchmarks.cases import PASSES
from pallas_kernels.ops.attention import oracle
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import equations, every_tpu, training_step

SPEC = KERNELS["attention"]
MAIN, SHORT, WIDE = map(attention.case, [(1, 8192, 8, 2, 128), (2, 1024, 32, 32, 64), (8, 8192, 32, 32, 256)])
WINDOWED = attention.case((1, 32768, 8, 2, 128), window=1024)


@pytest.mark.slow
def test_changing_the_import_is_enough():
    rng = np.random.default_rng(0)
    options = {
        "bias": rng.standard_normal((4, 40, 40), np.float32),
        "mask": (rng.random((2, 1, 40, 40)) < 0.7) | np.eye(40, dtype=bool),
        "local_window_size": (9, 3),
        "key_value_seq_lengths": np.int32([40, 40]),
        "is_causal": False,
        "return_residual": True,
    }
    inputs = SPEC.inputs((2, 40, 4, 2, 16), "float32") | options
    for ours, theirs in zip(pk.attention(**inputs), jax.nn.dot_product_attention(**inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=3e-6)


def test_error_is_no_larger_than_splashs():
    inputs = SPEC.inputs((1, 512, 2, 1, 128))
    q, k, v = (inputs[name] for name in SPEC.operands)
    exact = oracle.attention(*(np.asarray(x, np.float64) for x in (q, k, v)), True)
    splash = pk.emulate(peers.splash(2, 512, 256))(*(x[0].swapaxes(0, 1) for x in (q * 128**-0.5, k, v))).swapaxes(0, 1)
    ours = jax.jit(pk.emulate(functools.partial(pk.attention, is_causal=True)))(q, k, v)
    errors = [np.linalg.norm(np.asarray(x, np.float64) - exact) / np.linalg.norm(exact) for x in (ours, splash)]
    assert errors[0] <= errors[1] < 0.01


def cost(case, which, on="v6e"):
    least = SPEC.minimum(case.edit(SPEC.abstract_inputs(case.shape)), which == "training")
    found = run.best_estimate(case, which, case.contenders[0], on)[1]
    return found, found.hbm_bytes / least.hbm_bytes, found.matmul_flops / least.matmul_flops


@pytest.mark.slow
@every_tpu
def test_traffic_and_matrix_work(on):
    (_, hbm, mxu), (both, both_hbm, both_mxu) = (cost(MAIN, which, on) for which in PASSES)
    assert hbm <= 2.5 and mxu <= 1.07 and both_hbm <= 2.5 and both_mxu <= 1.10 and not both.unseen


@pytest.mark.slow
@pytest.mark.parametrize("case", [MAIN, SHORT, WIDE], ids=lambda case: case.title)
def test_fewer_vector_operations_and_less_time_than_splash(case):
    rivals = case.contenders[0], attention.splash(case.shape)
    ours, splash = (run.best_estimate(case, "forward", contender, "v6e")[1] for contender in rivals)
    assert ours.vector_ops < splash.vector_ops and ours.seconds <= splash.seconds


def test_a_window_costs_in_proportion():
    _, hbm, mxu = cost(WINDOWED, "training")
    assert mxu < 1.3 and hbm < 2.5


@pytest.mark.slow
def test_masked_tiles_are_neither_fetched_nor_computed():
    inputs = SPEC.abstract_inputs((1, 16384, 4, 4, 128)) | {"is_causal": False}
    whole, packed, short = (
        pk.estimate(pk.attention, **inputs, **options).parts["attention_forward"]
        for options in (
            {},
            {"segment_ids": np.arange(16384)[None] // 2048},
            {"key_value_seq_lengths": np.int32([2048])},
        )
    )
    for masked in (packed, short):
        assert masked.matmul_flops == whole.matmul_flops / 8 and masked.hbm_bytes < whole.hbm_bytes / 4


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["tpu", "xla"])
def test_memory_is_linear_at_128k_tokens(implementation):
    inputs = SPEC.abstract_inputs((1, 2**17, 2, 1, 128))
    inputs |= {
        "bias": jax.ShapeDtypeStruct((2**17,), jnp.float32),
        "segment_ids": jax.ShapeDtypeStruct((1, 2**17), jnp.int32),
    }
    step, arrays = training_step(SPEC, inputs, implementation=implementation)
    assert (
        max(getattr(x.aval, "size", 0) for eqn in equations(step, arrays) for x in eqn.outvars) <= inputs["query"].size
    )
    assert implementation == "xla" or pk.preflight(step, arrays, on="7x").findings == []


@pytest.mark.slow
def test_a_causal_mask_array_skips_tiles():
    inputs = SPEC.abstract_inputs((1, 4096, 8, 2, 128))
    step, arrays = training_step(SPEC, inputs | {"is_causal": False, "mask": np.tri(4096, dtype=bool)})
    assert pk.estimate(step, arrays).matmul_flops <= 1.15 * SPEC.minimum(inputs, True).matmul_flops


@pytest.mark.slow
def test_heads_of_64_move_no_padding():
    assert max(cost(SHORT, which)[1] for which in PASSES) <= 1.2
