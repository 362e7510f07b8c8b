"""Each way through the backward pass gives the reference's gradients. `test_cost.py` shows that it is the way taken."""

import contextlib

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.core import chips
from tests.helpers import check, without_gpu
from tests.ops.fused_loss.cases import CASES, CE, DISTIL, LOG_PROBS, TILES, padded

pytestmark = [pytest.mark.slow, pytest.mark.structure]


@contextlib.contextmanager
def strictly_on_two_cores():
    with chips.targeting("v5p"), testing.strict_interpreter():
        yield


def check_hidden_gradient(spec, inputs, **options):
    """With everything else frozen."""
    frozen = {name: x for name, x in inputs.items() if name != "hidden"}

    def bound(function, **options):
        return lambda hidden: function(hidden=hidden, **frozen, **options)

    found = testing.compare(
        bound(spec.function, **options), bound(spec.reference), [inputs["hidden"]], policy=spec.resolved_policy(inputs)
    )
    assert found.passed, str(found)


@without_gpu
def test_a_frozen_kernel(implementation):
    spec, inputs = CASES["log-probabilities and entropy"]
    check_hidden_gradient(spec, inputs | {"return_entropy": False}, implementation=implementation, config=TILES)


def test_a_frozen_kernel_in_bfloat16_on_two_cores():
    with strictly_on_two_cores():
        check_hidden_gradient(CE, CE.inputs((20, 8, 600)) | {"z_loss": 0.01}, implementation="tpu", config=TILES)


def test_a_frozen_kernel_with_its_classes_split():
    mesh = jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,))
    inputs = LOG_PROBS.inputs((20, 8, 600), "float32")

    def gradient(op, **options):
        return jax.jit(jax.grad(lambda hidden: op(**inputs | {"hidden": hidden}, **options).sum()))(inputs["hidden"])

    split = gradient(LOG_PROBS.sharded, mesh=mesh, class_axis="model")
    np.testing.assert_allclose(split, gradient(LOG_PROBS.reference), atol=1e-5)


@without_gpu
@pytest.mark.parametrize(
    ("name", "scratch_bytes"),
    [
        pytest.param("cross-entropy", 2**20, id="all of the logits"),
        pytest.param("JSD with masked classes", 48 * 256 * 8, id="256 of 300 classes"),
    ],
)
def test_saved_logits(implementation, name, scratch_bytes):
    spec, inputs = CASES[name]
    check(spec, inputs, implementation=implementation, config=TILES, scratch_bytes=scratch_bytes)


@pytest.mark.parametrize("scratch_bytes", [None, 48 * 256 * 4])
def test_a_hidden_size_whose_gradient_has_its_own_product(scratch_bytes):
    """The classes are ragged and padded with NaN, and the second block of tokens is all masked."""
    inputs = CE.inputs((40, 2100, 530)) | {"where": np.arange(40) % 3 == 0, "num_classes": 530}
    inputs["kernel"] = padded(np.asarray(inputs["kernel"]), 640, 1)
    if scratch_bytes is None:
        inputs |= {"kernel": inputs["kernel"].T, "tied": True}
    with strictly_on_two_cores():
        check(CE, inputs, implementation="tpu", config=TILES, scratch_bytes=scratch_bytes)


@without_gpu
def test_every_token_masked(implementation):
    inputs = DISTIL.inputs((20, 8, 8, 200)) | {"where": np.zeros(20, bool)}
    assert not check(DISTIL, inputs, implementation=implementation).output.any()


def test_masked_tokens_in_a_block_of_several_tiles():
    inputs = CE.inputs((100, 8, 200)) | {"where": np.random.default_rng(0).random(100) < 0.4}
    with testing.strict_interpreter():
        check(CE, inputs, implementation="tpu", config=pk.FusedLossConfig(64, 128, 16, 64, 128, 128))


def test_an_enclosing_derivative_wants_the_kernel_that_the_inner_one_froze():
    hidden, kernel, labels = CE.inputs((20, 8, 200), "float32").values()

    def gradient(op):
        inner = jax.value_and_grad(lambda hidden, kernel: op(hidden, kernel, labels).sum())
        return jax.jit(jax.grad(lambda kernel: inner(hidden, kernel)[0]))(kernel)

    np.testing.assert_allclose(gradient(CE.function), gradient(CE.reference), atol=1e-5)


def test_some_saved_logits_with_a_trained_teacher():
    """By default the teacher's gradients take other tiles, and the saved classes must end where those do."""
    check(
        DISTIL, DISTIL.inputs((16, 64, 128, 20000), "float32"), implementation="interpret", scratch_bytes=8 * 16 * 12000
    )
