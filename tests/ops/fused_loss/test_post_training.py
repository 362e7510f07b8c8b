"""`token_log_probs`, `linear_top_k`, and the tails of a top-k teacher."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.ops.divergence import oracle
from tests.helpers import check, without_gpu
from tests.ops.fused_loss.cases import INF, LOG_PROBS, RANKING, TILES, normal


@pytest.mark.parametrize("implementation", [pytest.param("interpret", marks=pytest.mark.slow), "xla"])
def test_a_token_has_the_same_bits_alone_and_in_a_batch(implementation):
    hidden, kernel, tokens = normal(300, 40, dtype="bfloat16"), normal(40, 2500, dtype="bfloat16"), np.arange(300) * 8

    @jax.jit
    def log_probs(hidden, tokens):
        return pk.token_log_probs(hidden, kernel, tokens, temperature=0.7, implementation=implementation)

    whole = log_probs(hidden, np.where(tokens % 3, tokens, -100))
    np.testing.assert_array_equal(log_probs(hidden[263:264], tokens[263:264]), whole[263:264])
    np.testing.assert_array_equal(log_probs.__wrapped__(hidden[251::3], tokens[251::3]), whole[251::3])  # Eagerly.


@without_gpu
def test_a_confident_token_keeps_its_digits(implementation):
    """The plain formula gives 0 for all three."""
    logits = np.float32([30, 0, 1, -INF])

    def results(bias):
        options = {"bias": bias, "return_entropy": True, "implementation": implementation}
        return jnp.concatenate(pk.token_log_probs(np.zeros((1, 1)), np.zeros((1, 4)), [0], **options))

    (log_prob, entropy), pull_back = jax.vjp(jax.jit(results), logits)
    others = np.exp(-30) + np.exp(-29)
    assert log_prob == pytest.approx(-others, rel=1e-5, abs=0)
    assert entropy == pytest.approx(31 * np.exp(-30) + 30 * np.exp(-29), rel=1e-5, abs=0)
    np.testing.assert_allclose(pull_back(np.float32([1, 0]))[0], [others, -np.exp(-30), -np.exp(-29), 0], rtol=1e-5)


def test_a_lone_class_and_a_masked_token():
    def results(bias, temperature):
        options = {"bias": bias, "temperature": temperature, "return_entropy": True}
        return pk.token_log_probs(np.zeros((2, 1)), np.zeros((1, 2)), [0, 1], **options)

    (log_probs, entropy), pull_back = jax.vjp(results, np.float32([3, -INF]), 2.0)
    assert log_probs.tolist() == [0, -INF] and entropy.tolist() == [0, 0]
    assert np.isfinite(np.hstack(pull_back((jnp.ones(2), jnp.ones(2))))).all()


@pytest.mark.slow
@pytest.mark.structure
def test_log_probabilities_with_default_tiles():
    check(LOG_PROBS, LOG_PROBS.inputs((300, 24, 9000)), implementation="interpret")


@without_gpu
def test_ties_go_to_the_lowest_class_and_masked_ones_are_padding(implementation):
    bias = np.full(600, -INF, np.float32)
    bias[[599, 3, 300, 130, 131]] = 1, 1, 2, 1, -50
    options = {"bias": bias, "where": [True, False], "implementation": implementation, "config": TILES}
    indices, log_probs = pk.linear_top_k(np.float32([[0], [np.nan]]), np.zeros((1, 600)), 7, **options)
    assert indices.tolist() == [[300, 3, 130, 599, 131, -1, -1], [-1] * 7]
    np.testing.assert_allclose(log_probs[0], oracle.log_softmax(np.float64([2, 1, 1, 1, -50, -INF, -INF])), rtol=1e-6)
    assert np.all(log_probs[1] == -INF)


@pytest.mark.slow
@pytest.mark.structure
def test_more_classes_than_a_register_or_a_tile_holds():
    inputs = RANKING.inputs((5, 16, 400, 150), "float32") | {"hidden": normal(5, 16)}
    check(RANKING, inputs, implementation="interpret", config=pk.FusedLossConfig(16, 128, 16, 16, 256, 128))


@pytest.mark.parametrize(("tail", "beta"), [("bucket", 0), ("bucket", 1), ("renormalize", 0.5), ("ignore", 0)])
def test_a_student_that_equals_its_teacher(tail, beta):
    """The last tokens are so sure that their tails are lost in the rounding of the stored log-probabilities."""
    hidden, kernel = normal(6, 8) * np.float32([[0.3], [1], [1], [3], [30], [100]]), normal(8, 200)
    teacher = pk.linear_top_k(hidden, kernel, 8)
    loss = functools.partial(pk.topk_distillation_loss, tail=tail, beta=beta, temperature=2.0, reduction="sum")
    value, gradient = jax.jit(jax.value_and_grad(loss))(hidden, kernel, *teacher)
    if tail == "ignore":
        assert value > 1
    else:
        assert value < 1e-6 and np.abs(gradient).max() < 1e-4


def test_a_bucket_by_hand():
    """The student is uniform over 10 classes. The teacher gives 0.5 and 0.25 to two, which leaves 0.25 for eight."""
    uniform = np.zeros((1, 1)), np.zeros((1, 10))
    loss = functools.partial(pk.topk_distillation_loss, *uniform, [[7, 4]], np.log([[0.5, 0.25]]))
    assert loss(tail="bucket") == pytest.approx(0.5 * np.log(5) + 0.25 * np.log(2.5) + 0.25 * np.log(0.25 / 0.8))
    assert loss(tail="renormalize") == pytest.approx(2 / 3 * np.log(4 / 3) + 1 / 3 * np.log(2 / 3), rel=1e-5)


def test_logits_are_not_taken_for_a_bucket():
    loss = functools.partial(pk.topk_distillation_loss, np.zeros((2, 1)), np.zeros((1, 5)), [[0, 1]] * 2, tail="bucket")
    stored = np.float32([[-1, -2], [2, 1]])
    with pytest.raises(ValueError, match=r"teacher_log_probs: expected log-probabilities.*sum to 10\.1"):
        loss(stored)
    assert np.isnan(jax.jit(loss)(stored)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("op", "arguments", "options", "message"),
    [
        (pk.linear_top_k, (6,), {}, "k: expected a static integer from 1 to 5, got 6"),
        (pk.token_log_probs, ([0, 5],), {}, "tokens: expected 0 to 4 or -100, got 5"),
        (
            pk.token_log_probs,
            ([0, 1],),
            {"scratch_bytes": 1e9},
            "scratch_bytes: expected a static integer of at least 0",
        ),
        (pk.topk_distillation_loss, ([[0], [0]], np.zeros((2, 1))), {"tail": "drop"}, "tail: expected one of"),
        (pk.topk_distillation_loss, ([[0], [0]], np.zeros((2, 1))), {"beta": 1}, "tail: expected 'bucket' or"),
    ],
)
def test_bad_argument(op, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        op(np.zeros((2, 3)), np.zeros((3, 5)), *arguments, **options)


def test_a_bucket_with_no_class_left_for_it():
    """Rounded log-probabilities leave a tail, but the student has nowhere to put one."""
    hidden, kernel = normal(6, 8), normal(8, 20)
    indices, log_probs = pk.linear_top_k(hidden, kernel, 20)
    assert (
        pk.topk_distillation_loss(hidden, kernel, indices, log_probs.astype(jnp.bfloat16), tail="bucket").max() < 1e-3
    )


def test_a_large_bias_does_not_overflow_in_the_padding_of_a_tile():
    hidden, kernel, tokens = normal(5, 8), normal(8, 40), np.int32([1, 20, -100, 3, 4])

    def gradient(op):
        options = {"bias": 10 * np.eye(40, dtype=np.float32)[20], "temperature": 0.1}
        return jax.jit(jax.grad(lambda kernel: op(hidden, kernel, tokens, **options).sum()))(kernel)

    np.testing.assert_allclose(gradient(pk.token_log_probs), gradient(LOG_PROBS.reference), atol=1e-3, equal_nan=False)
