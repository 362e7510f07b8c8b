"""`pk.moe` against its reference, fused and not."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.analysis.compiler import lowering
from pallas_kernels.core import calls, chips
from pallas_kernels.ops.moe import dispatch
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.pallas import chain
from tests.helpers import check, equations, small_inputs, training_step, without_gpu

pytestmark = pytest.mark.structure
SPEC = KERNELS["moe"]
TOKENS, D, F, E, K = SPEC.small_shape
RNG = np.random.default_rng(0)
BIASES = {f"{name}_bias": RNG.standard_normal((E, size), "f") for name, size in (("gate", F), ("up", F), ("down", D))}
MATRICES = ("gate", "up", "down")


def clamped(gate, up):
    """That of gpt-oss."""
    gate = jnp.minimum(gate, 7)
    return (jnp.clip(up, -7, 7) + 1) * gate * jax.nn.sigmoid(1.702 * gate)


def kernels(step, arrays):
    return [x.params["name"] for x in equations(step, arrays) if x.primitive.name == "pallas_call"]


def test_the_example_of_dispatch():
    order = dispatch.order_of(jnp.int32([[2, 0], [0, 1], [2, 0]]), experts=3, multiple=2)
    shown = dict(re.findall(r"^ *(\w+_of_\w+)((?: +\d)+?)(?: {7}.*)?$", dispatch.__doc__, re.MULTILINE))
    assert order.choice_of_row[:8].tolist() == [int(x) for x in shown["choice_of_row"].split()]
    assert order.row_of_choice.ravel().tolist() == [int(x) for x in shown["row_of_choice"].split()]


CASES = {
    "biases and an activation of both": BIASES | {"gated_activation": clamped},
    "recomputed, with a mask": {
        "save_activations": False,
        "where": np.arange(TOKENS) % 3 > 0,
        "activation": jax.nn.gelu,
    },
    "all on one expert, twice": {"choices": np.full((TOKENS, K), 2)},
    "master weights": {"policy": pk.BF16},
    "three passes": {"policy": pk.BF16X3},
    "INT8": {"policy": pk.INT8},
    "MXFP8": {"policy": pk.MXFP8},
}


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(name, implementation):
    inputs = small_inputs(SPEC, "float32") | CASES[name]
    check(SPEC, inputs, implementation=implementation, config=SPEC.small_config)


@pytest.mark.slow
def test_ragged_features_and_leading_axes():
    inputs = SPEC.inputs((12, 40, 24, 3, 2))
    inputs |= {name: inputs[name].reshape(2, 6, -1) for name in ("x", "choices", "weights")}
    check(SPEC, inputs, implementation="interpret")


@pytest.mark.slow
def test_rows_too_wide_to_fuse_everything(monkeypatch):
    monkeypatch.setattr(chain, "fits", lambda kernel: len(kernel.stages) == 1)
    monkeypatch.setattr(chain, "runs_well", lambda kernel, groups: False)
    inputs = SPEC.inputs((20, 128, 256, 3, 2)) | {"activation": jax.nn.relu}
    assert kernels(*training_step(SPEC, inputs, implementation="tpu"))[:2] == ["moe_gate_up", "grouped_forward"]
    check(SPEC, inputs, implementation="interpret")


def test_which_kernels_run():
    def of(**options):
        return kernels(*training_step(SPEC, SPEC.abstract_inputs(), implementation="tpu", **options))

    assert of() == ["moe_forward", "moe_backward"] + ["grouped_dkernel"] * 3
    assert of(save_activations=False).count("moe_forward") == 2
    exact_gelu = functools.partial(jax.nn.gelu, approximate=False)  # Mosaic has no erfc.
    assert "moe_forward" not in of(activation=exact_gelu) + of(activation=jax.nn.softmax)
    lowering.lower(*training_step(SPEC, SPEC.abstract_inputs(), activation=exact_gelu), on="v5e", export=False)


@pytest.mark.slow
def test_an_activation_with_a_parameter_of_its_own():
    def total(op, slope):
        return op(**small_inputs(SPEC, "float32"), activation=lambda x: jnp.where(x > 0, x, slope * x)).sum()

    ours = functools.partial(pk.moe, implementation="interpret")
    got, expected = (jax.jit(jax.grad(functools.partial(total, op)))(0.1) for op in (ours, SPEC.reference))
    assert got == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.slow
@without_gpu
def test_nan_in_masked_tokens_and_unused_experts_reaches_nothing(implementation):
    where = np.arange(TOKENS) < 30
    clean = small_inputs(SPEC) | BIASES | {"where": where, "choices": small_inputs(SPEC)["choices"] % 3}
    dirty = clean | {name: jnp.asarray(clean[name]).at[3].set(np.nan) for name in (*MATRICES, *BIASES)}
    dirty |= {name: clean[name].at[30:].set(np.nan) for name in ("x", "weights")}
    dirty["choices"] = np.where(where[:, None], clean["choices"], -5)
    call, _ = calls.bind(pk.moe, clean, implementation=implementation)
    step, cotangent = jax.jit(call.with_gradients), jnp.ones((TOKENS, D))
    got = step(dirty, cotangent.at[30:].set(np.nan))
    assert jax.tree.all(jax.tree.map(jnp.array_equal, got, step(clean, cotangent)))
    assert not got[0][30:].any() and not got[1]["x"][30:].any() and not got[1]["down"][3].any()


def test_an_expert_that_does_not_exist():
    inputs = SPEC.inputs((3, 8, 8, 2, 1)) | {"choices": np.int32([[0], [2], [1]])}
    with pytest.raises(ValueError, match="choices: expected 0 to 1, got 2"):
        pk.moe(**inputs)
    call, arrays = calls.bind(pk.moe, inputs)
    out, gradients = jax.jit(call.with_gradients)(arrays)
    assert np.isnan(out).any(1).tolist() == np.isnan(gradients["weights"]).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"weights": np.ones((TOKENS, 3), "f")}, ValueError, r"weights: expected shape \(37, 2\)"),
        ({"choices": np.zeros(TOKENS, int)}, ValueError, "choices: expected shape"),
        ({"down": np.ones((E, D, 5), "f")}, ValueError, r"down: expected shape \(4, 256, 256\)"),
        (
            {"up": pk.QuantizedWeights(np.ones((E, D, F), "int8"), np.ones((E, 1, F), "f"))},
            TypeError,
            "up: expected float",
        ),
        ({"activation": "silu"}, TypeError, "activation: expected a function"),
    ],
)
def test_bad_argument(wrong, error, message):
    with pytest.raises(error, match=message):
        pk.moe(**small_inputs(SPEC) | wrong)


def test_no_tokens():
    inputs = small_inputs(SPEC)
    assert pk.moe(**inputs | {name: inputs[name][:0] for name in ("x", "choices", "weights")}).shape == (0, D)


@pytest.mark.slow
@without_gpu
def test_a_token_has_the_same_bits_alone_and_in_any_batch(implementation):
    inputs = SPEC.inputs((300, D, F, E, 3)) | {"policy": pk.BF16.with_output(jnp.float32)}

    def of(tokens):
        own = {name: inputs[name][tokens] for name in ("x", "choices", "weights")}
        return pk.moe(**inputs | own, implementation=implementation)

    whole, order = of(slice(None)), RNG.permutation(300)[:70]
    np.testing.assert_array_equal(of(177), whole[177])
    np.testing.assert_array_equal(of(order), whole[order])


def quantised(made_by, by_block):
    inputs = dict(small_inputs(SPEC))
    weights = {name: pk.quantize(inputs.pop(name), made_by, by_block=by_block) for name in MATRICES}
    return inputs, weights


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize(("made_by", "by_block"), [(pk.INT8, False), (pk.FP8, True)], ids=["channels", "blocks"])
def test_weight_only_quantisation(implementation, made_by, by_block):
    inputs, weights = quantised(made_by, by_block)
    op = functools.partial(pk.moe, **weights, policy=pk.BF16, implementation=implementation, config=SPEC.small_config)
    reference = functools.partial(SPEC.reference, **{name: x.dequantize() for name, x in weights.items()})
    testing.assert_matches(op, reference, inputs | BIASES, policy=pk.BF16)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [pk.INT8, pk.FP8], ids=repr)
def test_weights_quantised_beforehand_give_the_policys_result(policy):
    inputs, weights = quantised(policy, by_block=False)
    with chips.targeting("v5p"), testing.strict_interpreter():
        got = np.float32(pk.moe(**inputs, **weights, config=SPEC.small_config))
    expected, exact = (SPEC.reference(**small_inputs(SPEC), policy=x) for x in (policy, None))
    assert np.linalg.norm(got - expected) < 0.3 * np.linalg.norm(exact - expected)
    with pytest.raises(TypeError, match="QuantizedWeights have no gradient"):
        jax.eval_shape(*training_step(SPEC, inputs | weights, implementation="tpu"))


@pytest.mark.slow
def test_inference_gathers_its_rows_in_the_kernel_with_the_same_bits():
    inputs = SPEC.inputs((70, 2048, 128, 4, 3)) | {"where": np.arange(70) % 9 > 0}
    call, arrays = calls.bind(pk.moe, inputs, implementation="interpret")
    (kernel,) = (x for x in equations(call, arrays) if x.primitive.name == "pallas_call")
    assert (70, 8, 128) in [x.aval.shape for x in kernel.invars]
    trained, _ = jax.jit(functools.partial(call.with_gradients, wrt=["weights", "x"]))(arrays)
    np.testing.assert_array_equal(call(arrays), trained)
    with chips.targeting("v5p"), testing.strict_interpreter():
        np.testing.assert_allclose(np.float32(pk.moe(**inputs)), np.float32(trained), atol=2**-6)
