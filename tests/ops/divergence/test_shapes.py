"""Shapes, tiles, masks and reductions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.analysis.compiler import lowering
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import check, equations, every_implementation, training_step

NAMES = ("kl_div", "kl_div_with_logits", "jsd")


def shaped(spec, shape, seed=0):
    inputs = spec.inputs((int(np.prod(shape[:-1])), shape[-1]), seed=seed)
    return inputs | {name: inputs[name].reshape(shape) for name in spec.operands}


@pytest.mark.slow
@pytest.mark.structure
@pytest.mark.parametrize(
    ("name", "shape", "config"),
    [
        pytest.param("jsd", (3, 1), None, id="one class"),
        pytest.param("kl_div_with_logits", (2, 262144), None, id="the widest real vocabulary"),
        pytest.param("kl_div_with_logits", (1, 1_000_003), None, id="rows too wide for VMEM"),
        pytest.param("jsd", (9, 700), pk.DivergenceConfig(8, 256, 16, 384), id="rows in parts"),
        pytest.param("kl_div", (2, 67, 130), None, id="a row axis that is not merged"),
        pytest.param("kl_div_with_logits", (43, 256), pk.DivergenceConfig(8, 256, 8, 128), id="slabs"),
    ],
)
def test_boundary(name, shape, config):
    spec = KERNELS[name]
    inputs = shaped(spec, shape)
    check(spec, inputs, implementation="interpret", config=config)
    lowering.lower(*training_step(spec, inputs, config=config), on="v5p")


def test_xla_in_slabs():
    check(KERNELS["kl_div_with_logits"], shaped(KERNELS["kl_div_with_logits"], (11, 70000)), implementation="xla")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@every_implementation
def test_random_shapes_masks_and_options(seed, implementation):
    rng, spec = np.random.default_rng(seed), KERNELS[NAMES[seed % 3]]
    shape = (*rng.integers(1, 7, rng.integers(0, 4)), rng.integers(2, 900))
    inputs = shaped(spec, shape, seed) | {
        "where": np.asarray(rng.random(shape[:-1]) < 0.8),
        "reduction": str(rng.choice(["rows", "sum", "row_mean"])),
        **[{}, {"reverse": True}, {"beta": rng.random()}][seed % 3],
    }
    for name in spec.operands:  # Mask classes on each side, but never the first.
        hidden = (rng.random(shape) < 0.1) & (np.arange(shape[-1]) > 0)
        if name != "log_predictions":
            inputs[name] = jnp.where(hidden, 0 if name == "targets" else -np.inf, inputs[name])
    config = pk.DivergenceConfig(*(rng.integers(1, 5, 4) * [8, 256, 8, 128]).tolist())
    check(spec, inputs, implementation=implementation, config=config)


@every_implementation
def test_every_term_and_log_targets(implementation):
    inputs = shaped(KERNELS["kl_div"], (2, 3, 150)) | {"where": np.eye(2, 3, dtype=bool), "reduction": "none"}
    inputs |= {"targets": jnp.log(inputs["targets"]), "log_target": True}
    assert check(KERNELS["kl_div"], inputs, implementation=implementation).output.shape == (2, 3, 150)


def test_divisors():
    log_q, p = jnp.full((2, 3, 4), -1.0), jnp.ones((2, 3, 4))  # Every term is 1.
    where = np.eye(2, 3, dtype=bool)
    got = {r: float(pk.kl_div(log_q, p, where=where, reduction=r)) for r in ("sum", "row_mean", "mean", "batchmean")}
    assert got == pytest.approx({"sum": 8, "row_mean": 4, "mean": 8 / 24, "batchmean": 4})
    assert pk.kl_div(log_q, p, where=np.zeros_like(where), reduction="row_mean") == 0


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_copy_of_an_input_is_made(name, dtype):
    step, arrays = training_step(
        KERNELS[name], KERNELS[name].abstract_inputs((1001, 50257), dtype), implementation="tpu"
    )
    large = {eqn.primitive.name for eqn in equations(step, arrays) for x in eqn.outvars if x.aval.size >= 1001 * 50257}
    assert large - {"custom_vjp_call"} == {"jit", "pallas_call"}


def test_a_new_temperature_does_not_recompile():
    x = jnp.ones((2, 3))
    pk.jsd(x, x, temperature=2.0)
    with jax.no_tracing():
        pk.jsd(x, x, temperature=3.0)
