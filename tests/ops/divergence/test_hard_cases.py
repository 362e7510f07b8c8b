"""Inputs on which other libraries have gone wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import check, every_implementation
from tpu_bridge.inputs import SAMPLE

INF = np.inf
pytestmark = every_implementation


@functools.cache
def compiled(implementation, beta):
    def step(*args):
        loss, pull = jax.vjp(
            lambda s, t, T: pk.jsd(s, t, beta=beta, temperature=T, implementation=implementation), *args
        )
        return loss, pull(jnp.ones_like(loss))

    return jax.jit(step)


def run(implementation, student, teacher, beta=0.0):
    """The loss and three gradients. Rows are padded with masked classes, so that all cases share a compilation."""
    rows = (np.float32([*x, -INF][:3]) for x in (student, teacher))
    return jax.tree.map(np.asarray, compiled(implementation, beta)(*rows, 1.0))


@pytest.mark.parametrize(("beta", "expected"), [(0, 0.462117), (1, 0.462117), (0.5, 0.110944)])
def test_a_class_masked_on_both_sides(implementation, beta, expected):
    loss, gradients = run(implementation, [0, 1, -INF], [1, 0, -INF], beta)
    assert loss == pytest.approx(expected, abs=1e-6)
    assert all(np.isfinite(g).all() for g in gradients)
    assert gradients[0][2] == gradients[1][2] == 0 != gradients[0][0]


@pytest.mark.parametrize("low", [-INF, -200, -90, np.finfo(np.float32).min])
def test_a_top_k_teacher(implementation, low):
    loss, gradients = run(implementation, [0, 0], [0, low])
    assert loss == pytest.approx(0.693147, abs=1e-6)
    np.testing.assert_allclose(np.hstack(gradients), [-0.5, 0.5, 0, 0, 0, 0, 0], atol=1e-6)


@pytest.mark.parametrize("student", [[0, -INF], [-INF, -INF]])
def test_teacher_mass_where_the_student_has_none(implementation, student):
    for beta in (0, 0.5):
        loss, gradients = run(implementation, student, [0, 0], beta)
        assert loss == INF if beta == 0 else np.isfinite(loss)
        assert np.isfinite(np.hstack(gradients)).all()


@pytest.mark.parametrize("beta", [0, 0.5])
@pytest.mark.parametrize("row", [[0, -200], [-101.5, -99.25, -100]])
def test_equal_rows_give_exact_zeros(implementation, beta, row):
    loss, gradients = run(implementation, row, row, beta)
    assert loss == 0 and not np.hstack(gradients).any()


@pytest.mark.parametrize(
    ("student", "beta", "expected"),
    [([0.1, 0.9], 0.5, 0.368064), ([0.4, 0.6], 0, 0.550661), ([0.4, 0.6], 0.1, 0.049920), ([0.4, 0.6], 1, 0.750684)],
)
def test_the_meaning_of_beta(implementation, student, beta, expected):
    assert run(implementation, np.log(student), np.log([0.9, 0.1]), beta)[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("beta", [0, 0.5])
def test_nan_in_an_unmasked_row_shows(implementation, beta):
    assert np.isnan(run(implementation, [0, np.nan], [0, -INF], beta)[0])
    assert np.isnan(run(implementation, [0, 0], [0, np.nan], beta)[0])


@pytest.mark.parametrize("log_target", [False, True])
def test_a_target_of_zero(implementation, log_target):
    def loss(a, b):
        return pk.kl_div(a, b, log_target=log_target, implementation=implementation)

    target = jnp.array([1.0, 0, 0])
    value, gradients = jax.value_and_grad(loss, (0, 1))(
        jnp.array([-0.5, -1, -INF]), jnp.log(target) if log_target else target
    )
    assert value == 0.5
    np.testing.assert_array_equal(gradients, [[-1, 0, 0], [1.5, 0, 0]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kl_div", "kl_div_with_logits", "jsd"])
def test_a_masked_row_may_hold_anything(implementation, name):
    spec = KERNELS[name]
    clean = spec.inputs((6, 200)) | {"where": np.array([False, False, False, True, True, True])}
    garbage = jnp.array([[np.nan], [-INF], [INF]])
    dirty = clean | {name: clean[name].at[:3].set(garbage) for name in spec.operands}
    results = [check(spec, inputs, implementation=implementation).rerun() for inputs in (clean, dirty)]
    for a, b in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_array_equal(a, b)
        assert a.ndim == 0 or not a[:3].any()


@pytest.mark.parametrize("op", [pk.kl_div, pk.jsd])
def test_no_rows(implementation, op):
    x = jnp.zeros((2, 0, 5))
    assert op(x, x, implementation=implementation).shape == (2, 0)
    value, gradient = jax.value_and_grad(op)(x, x, reduction="row_mean", implementation=implementation)
    assert value == 0 and gradient.shape == x.shape


def test_gpt2_matches_pytorch_float64(implementation):
    expected, sample = [0.426707011, 0.055935267], np.load(SAMPLE)
    np.testing.assert_allclose(pk.kl_div(**sample, implementation=implementation), expected, rtol=2e-6)
    logits = sample["log_predictions"] - 100, np.log(sample["targets"]) - 90
    np.testing.assert_allclose(pk.kl_div_with_logits(*logits, implementation=implementation), expected, rtol=1e-4)
