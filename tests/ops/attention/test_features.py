"""The arguments, combined, and the inputs on which other libraries have gone wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.core import chips
from pallas_kernels.ops.attention import tpu_blocks
from tests.helpers import check, training_step, without_gpu
from tests.ops.attention.cases import CASES, SPEC, normal, qkv, tiles


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(name, implementation):
    check(SPEC, CASES[name][0], implementation=implementation, config=CASES[name][1])


@pytest.mark.slow
@pytest.mark.parametrize(("index", "on"), [(0, "v5p"), (1, "v5e"), (2, "v6e"), (3, "7x")])
def test_preflight(index, on):
    inputs, config = list(CASES.values())[index]
    assert pk.preflight(*training_step(SPEC, inputs, config=config), on=on).findings == []


@pytest.mark.slow
@pytest.mark.structure
def test_strict_interpreter_on_v5e_with_a_bias_and_a_cap():
    inputs = qkv(2, 130, 140, 2, 2, 16) | {"bias": normal(2, 130, 1), "logits_soft_cap": 3.0, "sinks": normal(2)}
    with chips.targeting("v5e"), testing.strict_interpreter():
        check(SPEC, inputs, config=tiles(1))


@pytest.mark.slow
@pytest.mark.structure
def test_strict_interpreter_where_shorter_examples_idle():
    """The fast interpreter reads an aliased block afresh at every step, which a chip does not."""
    inputs = qkv(2, 300, 300, 1, 1, 8) | {"query_seq_lengths": np.int32([300, 100])}
    with testing.strict_interpreter():
        check(SPEC, inputs, implementation="tpu", config=tiles(1, span=256))


@without_gpu
def test_nan_past_the_lengths_and_fully_masked_rows(implementation):
    clean = qkv(2, 200, 200, 2, 1, 16)
    mask = np.ones((200, 1), bool)
    mask[5] = False
    options = {"query_seq_lengths": np.int32([200, 150]), "key_value_seq_lengths": np.int32([0, 131]), "mask": mask}

    @jax.jit
    def step(arrays, cotangent):
        out, pull = jax.vjp(lambda arrays: pk.attention(**arrays, **options, implementation=implementation), arrays)
        return out, pull(cotangent)

    dirty, cotangent = jax.tree.map(np.copy, clean), normal(2, 200, 2, 16)
    expected = step(clean, cotangent)
    dirty["query"][1, 150:] = cotangent[1, 150:] = np.nan
    for name in ("key", "value"):
        dirty[name][0] = dirty[name][1, 131:] = np.nan
    for a, b in zip(*map(jax.tree.leaves, (step(dirty, cotangent), expected)), strict=True):
        assert jnp.array_equal(a, b) and a[1].any() and not a[0].any()
    assert not expected[0][1, 5].any() and not expected[0][1, 150:].any()


@pytest.mark.slow
@without_gpu
def test_an_example_has_the_same_bits_in_any_batch(implementation):
    inputs = qkv(3, 300, 300, 2, 2, 64) | {"key_value_seq_lengths": np.int32([300, 77, 10])}
    attention = functools.partial(pk.attention, is_causal=True, implementation=implementation)
    np.testing.assert_array_equal(attention(**inputs)[1], attention(**{k: x[1:2] for k, x in inputs.items()})[0])


def test_nan_in_padded_queries_that_share_a_key_head():
    inputs = qkv(1, 16, 16, 4, 2, 8) | {"query_seq_lengths": np.int32([10])}
    inputs["query"][:, 10:] = np.nan
    check(SPEC, inputs)


def test_an_additive_mask_that_hides_a_whole_row():
    inputs = qkv(1, 8, 8, 1, 1, 4) | {"bias": np.float32(np.tri(8, k=-1) - 1) * np.float32(1e30)}
    check(SPEC, inputs)


@without_gpu
def test_a_tile_that_a_mask_hides_is_not_read(implementation):
    clean = qkv(1, 8, 384, 1, 1, 8) | {"mask": np.arange(384) // 128 != 1}
    dirty = clean | {"value": np.where(clean["mask"][:, None, None], clean["value"], np.nan)}
    options = {"implementation": implementation, "config": tiles(1)}
    np.testing.assert_array_equal(pk.attention(**dirty, **options), pk.attention(**clean, **options))


@pytest.mark.slow
def test_examples_take_turns_if_their_tables_do_not_fit(monkeypatch):
    monkeypatch.setattr(tpu_blocks, "_MOST_TILES", 2)
    inputs = qkv(3, 9, 9, 2, 1, 8) | {"key_value_seq_lengths": np.int32([9, 2, 5]), "bias": normal(9, 9)}
    check(SPEC, inputs | {"sinks": normal(2)}, implementation="interpret")


def test_very_many_short_examples_fit_smem():
    inputs = SPEC.abstract_inputs((40000, 8, 1, 1, 128))
    inputs["key_value_seq_lengths"] = jax.ShapeDtypeStruct((40000,), jnp.int32)
    with chips.targeting("v6e"):
        assert jax.eval_shape(*training_step(SPEC, inputs))[0].shape == (40000, 8, 1, 128)


@pytest.mark.parametrize(("saved", "launches"), [("attention", 1), ("something else", 2)])
def test_a_remat_policy_can_keep_the_output(saved, launches, capsys):
    inputs = qkv(1, 16, 16, 2, 2, 8)

    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(saved))
    def loss(inputs):
        return jnp.sin(pk.attention(**inputs, checkpoint_name="attention")).sum()

    parts = pk.estimate(jax.value_and_grad(loss), inputs).parts
    once = pk.estimate(loss, inputs).parts["attention_forward"]
    assert parts["attention_forward"].steps == launches * once.steps
    expected = jax.grad(lambda inputs: jnp.sin(pk.attention(**inputs)).sum())(inputs)
    assert jax.tree.all(jax.tree.map(functools.partial(np.allclose, atol=1e-6), jax.grad(loss)(inputs), expected))
    print_saved_residuals(loss, inputs)
    assert capsys.readouterr().out.count("f32[1,2,16,8]") == 2 - launches  # The output, once.
