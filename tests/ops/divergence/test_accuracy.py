"""Small divergences, where the float32 reference is no judge, against float64."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.ops.divergence import oracle, reference
from tests.helpers import every_implementation, without_gpu


@functools.cache
def logits(classes=50257):
    """Rows from converged to far apart: near 0, near −100, offset from each other, and sharply peaked."""
    rng = np.random.default_rng(0)
    noise = np.tile([1e-4, 1e-3, 0.03, 0.5, 0.8, 3], 4)[:, None]
    student = 3 * rng.standard_normal((len(noise), classes))
    student[18:, 7] = 30
    teacher = student + noise * rng.standard_normal(student.shape)
    student[6:12] -= 100
    teacher[6:18] -= 100
    return student.astype(np.float32), teacher.astype(np.float32)


def worst_error(loss, beta, temperature):
    expected = oracle.jsd(*logits(), beta, temperature)
    assert expected.min() < 1e-8 and np.all(np.asarray(loss) >= 0)
    judged = expected >= 1e-9 * (beta * (1 - beta) or 1)
    return np.abs(np.asarray(loss) / expected - 1)[judged].max()


@pytest.mark.slow
@every_implementation
@pytest.mark.parametrize(("beta", "temperature"), [(0, 1.0), (1, 0.7), (0.5, 1.0), (0.999, 3.0)])
def test_value_is_within_1e_5_of_float64(implementation, beta, temperature):
    loss = pk.jsd(*logits(), beta=beta, temperature=temperature, implementation=implementation)
    assert worst_error(loss, beta, temperature) < 1e-5


def test_the_plain_formula_is_not():
    assert worst_error(np.abs(reference.jsd(*logits(), beta=0)), 0, 1.0) > 1


@every_implementation
@pytest.mark.parametrize("beta", [0, 0.3])
def test_gradients_near_convergence(implementation, beta):
    """Each gradient against float64 differences, along the direction in which it should point."""

    def exact(student, teacher, temperature):
        return oracle.jsd(student, teacher, beta, temperature).sum()

    student, teacher = (x[[0, 6, 12]] for x in logits(1000))
    args = student, teacher, np.float32(1.5)
    loss = functools.partial(pk.jsd, beta=beta, reduction="sum", implementation=implementation)
    gradients = jax.jit(jax.grad(lambda s, t, T: loss(s, t, temperature=T), (0, 1, 2)))(*args)
    for i, gradient in enumerate(np.asarray(g, np.float64) for g in gradients):
        step = gradient / np.abs(gradient).max() * (1e-4 if i == 2 else 1e-6)
        ahead, behind = (exact(*args[:i], np.float64(args[i]) + sign * step, *args[i + 1 :]) for sign in (1, -1))
        assert np.vdot(gradient, step) == pytest.approx((ahead - behind) / 2, rel=1e-4, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0, 0.5])
def test_accuracy_holds_on_the_roughest_chip(beta):
    loss = jax.jit(pk.emulate(functools.partial(pk.jsd, beta=beta, temperature=0.7), on="v5e"))(*logits())
    assert worst_error(loss, beta, 0.7) < 1e-4


@functools.cache
def narrow_logits():
    """Peaked and flat rows. In the nearest, only a few logits near 0 differ at all.

    The last are uniform but for a few logits of the teacher's, so the maxima say nothing of a typical class.
    """
    rng = np.random.default_rng(0)
    student = np.repeat([3, 0.05], 16)[:, None] * rng.standard_normal((32, 9000))
    teacher = student + np.tile(np.geomspace(1e-4, 3, 16), 2)[:, None] * rng.standard_normal(student.shape)
    raised = np.zeros((6, 9000))
    for row, (count, height) in enumerate(itertools.product((1, 200), (0.05, 0.4, 3))):
        raised[row, :count] = height
    student, teacher = np.vstack([student, np.zeros_like(raised)]), np.vstack([teacher, raised])
    return student.astype(jnp.bfloat16), teacher.astype(jnp.bfloat16)


@pytest.mark.parametrize(
    ("on", "most"), [(None, 1e-5), *(pytest.param(on, 1e-4, marks=pytest.mark.slow) for on in ("v5e", "v6e"))]
)
def test_the_shorter_form_for_bfloat16(on, most):
    loss = functools.partial(pk.kl_div_with_logits, temperature=0.75, implementation="interpret")
    got = jax.jit(pk.emulate(loss, on) if on else loss)(*narrow_logits())
    expected = oracle.jsd(*(x.astype(np.float64) for x in narrow_logits()), 0, 0.75)
    assert expected.min() < 1e-7
    np.testing.assert_allclose(got, expected, rtol=most)


@without_gpu
def test_parts_that_agree_within_themselves(implementation):
    """Only the masses of the blocks differ, and two blocks are masked or negligible."""
    student = np.random.default_rng(0).standard_normal((1, 640)).astype(np.float32)
    student[:, 384:512] = -np.inf
    student[:, 512:] -= 200
    teacher = student + np.float32(2**-10) * (np.arange(640) < 128)
    options = {"implementation": implementation, "config": pk.DivergenceConfig(8, 128, 8, 128)}
    with np.errstate(invalid="ignore"):
        expected = oracle.jsd(student, teacher, 0, 1.0)
    np.testing.assert_allclose(pk.kl_div_with_logits(student, teacher, **options), expected, rtol=1e-5)
