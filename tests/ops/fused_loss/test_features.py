"""The arguments, combined, and the inputs on which other libraries have gone wrong."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.core import chips
from pallas_kernels.ops.divergence import oracle
from tests.helpers import check, training_step, without_gpu
from tests.ops.fused_loss.cases import (
    CASES,
    CE,
    DISTIL,
    INF,
    LABELS,
    MASKED,
    MIXED,
    MODELS,
    TILES,
    TOP_K,
    normal,
    padded,
)


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(name, implementation):
    check(*CASES[name], implementation=implementation, config=TILES)


@pytest.mark.parametrize(("name", "on"), list(zip(CASES, itertools.cycle(chips.TPUS))))
def test_preflight_and_audit(name, on):
    step = training_step(*CASES[name])
    assert pk.preflight(*step, on=on).findings == pk.audit(*step, on=on).findings == []


@pytest.mark.slow
@pytest.mark.structure
def test_two_cores_without_a_race():
    with chips.targeting("v5p"), testing.strict_interpreter():
        check(CE, CE.inputs((20, 8, 600)), config=TILES)


@pytest.mark.slow
@pytest.mark.structure
def test_two_cores_when_one_kernel_has_far_more_padding():
    inputs = DISTIL.inputs((20, 8, 8, 300)) | {"num_classes": 300}
    inputs["student_kernel"] = padded(np.asarray(inputs["student_kernel"]), 1280, 1)
    with chips.targeting("v5p"), testing.strict_interpreter():
        check(DISTIL, inputs, config=TILES)


@pytest.mark.slow
def test_xla_over_several_ragged_tiles_of_its_own():
    check(DISTIL, DISTIL.inputs((1100, 8, 8, 4200)), implementation="xla")


@pytest.mark.slow
@pytest.mark.structure
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_hidden_size_of_several_chunks_with_one_buffer_for_the_weights(dtype):
    inputs = CE.inputs((20, 26000 if dtype == "bfloat16" else 13000, 300), dtype) | {"bias": normal(300)}
    with chips.targeting("7x"), testing.strict_interpreter():
        check(CE, inputs)


@pytest.mark.slow
@without_gpu
def test_bf16_logits_near_100_stay_float32(implementation):
    inputs = CE.inputs()
    inputs |= {"hidden": inputs["hidden"].at[:, 0].set(10), "kernel": inputs["kernel"].at[0].add(10)}
    check(CE, inputs, implementation=implementation, config=TILES)


@functools.cache
def on_logits(implementation, beta):
    """The loss and gradients, with the logits given as biases."""

    def loss(student, teacher):
        hidden, kernel = jnp.zeros((1, 1)), jnp.zeros((1, len(student)))
        options = {"student_bias": student, "teacher_bias": teacher, "implementation": implementation, "config": TILES}
        return pk.distillation_loss(hidden, kernel, hidden, kernel, beta=beta, **options)[0]

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


def spread(*logits):
    """Each class in a tile of its own, after a tile that is wholly masked."""
    row = np.full(4200, -INF, np.float32)
    row[[2100, 4150][: len(logits)]] = logits
    return row


@without_gpu
@pytest.mark.parametrize(
    ("student", "teacher", "beta", "expected"),
    [
        ([0, 1], [1, 0], 0, 0.462117),
        ([0, 0], [0, -INF], 0, 0.693147),
        ([0, 0], [-200, 0], 0, 0.693147),
        ([0, -INF], [0, 0], 0, INF),
        ([0, -INF], [0, 0], 0.1, 0.129201),
        (np.log([0.4, 0.6]), np.log([0.9, 0.1]), 0.1, 0.049920),
    ],
)
def test_masked_classes(implementation, student, teacher, beta, expected):
    loss, gradients = on_logits(implementation, beta)(spread(*student), spread(*teacher))
    assert loss == pytest.approx(expected, abs=1e-6) and np.isfinite(gradients).all()


@without_gpu
@pytest.mark.parametrize("beta", [0, 0.1])
def test_identical_and_nearly_identical_models(implementation, beta):
    student = 3 * normal(4200)
    loss, gradients = on_logits(implementation, beta)(student, student)
    assert loss == 0 and not np.any(gradients)
    teacher = student + np.float32(1e-4) * normal(4200)
    expected = oracle.jsd(student, teacher, beta)
    assert on_logits(implementation, beta)(student, teacher)[0] == pytest.approx(expected, rel=0.01, abs=0)


@without_gpu
def test_a_flat_row_in_which_only_the_maximum_differs(implementation):
    student = np.zeros(4200, np.float32)
    teacher = student + np.float32(0.2) * (np.arange(4200) == 200)
    assert on_logits(implementation, 0)(student, teacher)[0] == pytest.approx(
        oracle.jsd(student, teacher, 0), rel=1e-5, abs=0
    )


@without_gpu
def test_the_gradient_of_a_tiny_kl(implementation):
    student = 3 * np.random.default_rng(0).standard_normal(4200, np.float32)
    teacher = student + np.float32(1e-4) * np.random.default_rng(1).standard_normal(4200, np.float32)
    q, p = (np.exp(oracle.log_softmax(np.float64(x))) for x in (student, teacher))
    gradient = on_logits(implementation, 0)(student, teacher)[1][0]
    assert np.linalg.norm(gradient - (q - p)) < 5e-4 * np.linalg.norm(q - p)


@without_gpu
def test_a_tiny_jsd_beside_an_infinite_kl(implementation):
    student = 3 * normal(4200)
    teacher = student + np.float32(2e-4) * normal(4200)
    student[7], teacher[7] = -INF, -30
    loss = on_logits(implementation, 0.5)(student, teacher)[0]
    assert loss == pytest.approx(oracle.jsd(student, teacher), rel=1e-3, abs=0)


@pytest.mark.slow
@without_gpu
def test_a_repeated_class_adds_up(implementation):
    uniform = np.zeros((1, 1), np.float32), np.zeros((1, 10), np.float32)
    loss = pk.topk_distillation_loss(*uniform, [[7, 4, 7]], np.log([[0.25, 0.5, 0.25]]), implementation=implementation)
    assert loss == pytest.approx(1.609438, abs=1e-6)
    inputs = TOP_K.inputs((20, 8, 300, 9))
    inputs["teacher_indices"] %= 4
    check(TOP_K, inputs, implementation=implementation, config=TILES)


@without_gpu
def test_a_traced_index_outside_the_classes_spoils_its_tokens_gradient(implementation):
    hidden, kernel, indices = normal(3, 4), normal(4, 5), np.int32([1, 5, 2])
    for loss in (
        lambda hidden, indices: pk.linear_cross_entropy(hidden, kernel, indices, implementation=implementation),
        lambda hidden, indices: pk.topk_distillation_loss(
            hidden, kernel, indices[:, None], np.zeros((3, 1)), implementation=implementation
        ),
    ):
        gradient = jax.jit(jax.grad(lambda *args, loss=loss: loss(*args).sum()))(hidden, indices)
        assert np.isnan(gradient).all(1).tolist() == np.isnan(gradient).any(1).tolist() == [False, True, False]


def test_a_traced_hard_weight_without_labels_spoils_the_gradient():
    hidden, kernel = normal(3, 4), normal(4, 5)

    def loss(hidden, weight):
        return pk.distillation_loss(hidden, kernel, hidden[::-1], kernel, hard_weight=weight, reduction="sum")

    gradient = jax.jit(jax.grad(loss))
    assert np.isnan(gradient(hidden, 0.5)).all() and np.isfinite(gradient(hidden, 0.0)).all()


def test_labels_outside_the_vocabulary():
    hidden, kernel, labels = normal(3, 4), normal(4, 5), np.int32([1, 5, -100])
    with pytest.raises(ValueError, match="labels: expected 0 to 4 or -100, got 5"):
        pk.linear_cross_entropy(hidden, kernel, labels)
    traced = jax.jit(pk.linear_cross_entropy)(hidden, kernel, labels)
    assert traced[0] > 0 and np.isnan(traced[1]) and traced[2] == 0
    assert pk.linear_cross_entropy(hidden[:0], kernel, labels[:0], reduction="row_mean") == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_classes": None}, r"num_classes: .*\[640, 384\]"),
        ({"num_classes": 400}, "num_classes: .*1 to 384, got 400"),
        ({"student_tied": False}, r"student_kernel: expected shape \[16, classes\] with student_tied=False"),
        ({"teacher_hidden": normal(40, 24)}, r"teacher_hidden: .*\(2, 20\), got \(40, 24\)"),
        ({"hard_weight": 0.5}, "hard_weight: expected 0, since there are no labels"),
        ({"hard_weight": 2, "labels": LABELS}, "hard_weight: .*0 to 1, got 2"),
    ],
)
def test_bad_argument(keywords, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: pk.distillation_loss(**MODELS | {"num_classes": 300} | keywords))


def test_an_infinite_soft_part_of_weight_zero():
    def loss(temperature):
        options = {
            "temperature": temperature,
            "hard_weight": 1,
            "student_bias": padded(MASKED, 640, 0),
            "reduction": "sum",
        }
        return pk.distillation_loss(**MODELS | MIXED | options)

    assert np.isfinite(jax.jit(jax.value_and_grad(loss))(2.0)).all()
