import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx

import pallas_kernels as pk
from pallas_kernels.nnx import GroupedDense, MixtureOfExperts, attention_fn

X = np.random.default_rng(0).standard_normal((4, 6, 16), np.float32)


def experts(seed=0, **options):
    return MixtureOfExperts(16, 24, 4, router_init=nnx.initializers.normal(1), rngs=nnx.Rngs(seed), **options)


def shapes(module):
    return {"/".join(path): (x.shape, x.dtype.name) for path, x in nnx.to_flat_state(nnx.state(module))}


def test_the_stored_format():
    assert shapes(GroupedDense(3, 5, 2, rngs=nnx.Rngs(0))) == {
        "kernel": ((2, 3, 5), "float32"),
        "bias": ((2, 5), "float32"),
    }
    assert shapes(experts()) == {
        "router": ((16, 4), "float32"),
        "gate": ((4, 16, 24), "float32"),
        "up": ((4, 16, 24), "float32"),
        "down": ((4, 24, 16), "float32"),
    }


def test_orbax_round_trip(tmp_path):
    def model(seed):
        return nnx.List([experts(seed), GroupedDense(3, 5, 2, rngs=nnx.Rngs(seed))])

    saved, other = nnx.state(model(0)), model(1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        nnx.update(other, checkpointer.restore(tmp_path / "step", nnx.state(other)))
    assert jax.tree.all(jax.tree.map(jnp.array_equal, saved, nnx.state(other)))


def test_master_weights_are_multiplied_in_bf16_and_audit_clean():
    layer = GroupedDense(16, 5, 2, rngs=nnx.Rngs(0))
    assert jax.eval_shape(lambda: layer(X[0], jnp.array([2, 4]))).dtype == jnp.bfloat16
    gradient = jax.grad(lambda layer, x: layer(x)[0].astype(jnp.float32).sum(), (0, 1))
    assert pk.audit(gradient, experts(), X.astype(jnp.bfloat16)).findings == []


@jax.jit
def step(layer, x, where):
    def loss(layer, x):
        out, balance = layer(x, where)
        return (out * X).sum() + balance, (out, balance)

    return jax.grad(loss, (0, 1), has_aux=True)(layer, x)


def test_experts_against_numpy_with_masked_tokens():
    layer, where = experts(policy=None), np.arange(24).reshape(4, 6) % 5 > 0
    gradients, (out, balance) = step(layer, np.where(where[..., None], X, np.nan), where)
    router, gate, up, down = (np.float64(getattr(layer, name)[...]) for name in ("router", "gate", "up", "down"))
    load, mass = np.zeros((2, 4))
    for x, got in zip(X[where], np.asarray(out)[where], strict=True):
        p = np.exp(x @ router) / np.exp(x @ router).sum()
        best = np.argsort(p)[-2:]
        each = [((x @ gate[e]) / (1 + np.exp(-x @ gate[e])) * (x @ up[e])) @ down[e] for e in best]
        np.testing.assert_allclose(got, p[best] @ each / p[best].sum(), atol=1e-5)
        load[best] += 0.5 / where.sum()
        mass += p / where.sum()
    assert balance == pytest.approx(4 * load @ mass, rel=1e-5) and not np.asarray(out)[~where].any()
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(gradients))


def test_a_token_has_the_same_bits_alone():
    run = jax.jit(lambda layer, x: layer(x)[0])
    np.testing.assert_array_equal(run(experts(), X)[2, 3], run(experts(), X[2, 3]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_experts_on_a_mesh(kind):
    where = np.arange(24).reshape(4, 6) % 5 > 0
    expected = step(experts(policy=None), X, where)
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("data", "expert", "model"), (jax.sharding.AxisType[kind],) * 3)):
        layer = experts(policy=None, row_axis="data", expert_axis="expert", tensor_axis="model")
        assert layer.gate[...].sharding.spec == jax.P("expert", None, "model")
        got = step(layer, X, where)
        dense = GroupedDense(16, 6, 2, expert_axis="expert", column_axis="model", rngs=nnx.Rngs(0))
        assert dense(X[0], jnp.array([2, 4])).sharding.spec == jax.P(None, "model")
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def heads(**options):
    return nnx.MultiHeadAttention(2, 16, rngs=nnx.Rngs(0), **{"decode": False} | options)


def test_nnx_attention_with_masks_and_decoding():
    x = X.reshape(2, 2, 6, 16)
    mask = nnx.make_causal_mask(x[..., 0])
    expected = heads()(x, mask=mask)
    np.testing.assert_allclose(heads(attention_fn=attention_fn)(x, mask=mask), expected, atol=1e-5)
    decoder = heads(attention_fn=attention_fn, decode=True)
    decoder.init_cache(x.shape)
    steps = [decoder(x[:, :, i : i + 1], is_causal=True) for i in range(6)]
    np.testing.assert_allclose(jnp.concatenate(steps, 2), expected, atol=1e-5)
    assert jax.eval_shape(lambda: attention_fn(X, X, X, dtype=jnp.bfloat16)).dtype == jnp.bfloat16


def test_linen_attention_with_masks_and_decoding():
    layer, mask = functools.partial(linen.MultiHeadDotProductAttention, 2), linen.make_causal_mask(X[..., 0])
    variables = layer(decode=True).init(jax.random.key(0), X)
    expected = layer().apply(variables, X, mask=mask)
    np.testing.assert_allclose(layer(attention_fn=attention_fn).apply(variables, X, mask=mask), expected, atol=1e-5)
    for i in range(3):
        out, cache = layer(attention_fn=attention_fn, decode=True).apply(variables, X[:, i : i + 1], mutable="cache")
        variables |= cache
        np.testing.assert_allclose(out, expected[:, i : i + 1], atol=1e-5)


def test_what_attention_refuses():
    with pytest.raises(NotImplementedError, match="dropout_rate"):
        heads(attention_fn=attention_fn, dropout_rate=0.1)(X, deterministic=False)
    with pytest.raises(NotImplementedError, match="sow_weights"):
        heads(attention_fn=attention_fn)(X, sow_weights=True)


@pytest.mark.parametrize("keyword", ["causal", "is_causal"])
def test_causality_can_be_bound(keyword):
    """NNX passes `is_causal=False` over a bound one."""
    bound = heads(attention_fn=functools.partial(attention_fn, **{keyword: True}))
    np.testing.assert_allclose(nnx.jit(lambda layer: layer(X))(bound), heads()(X, is_causal=True), atol=1e-5)


WINDOWED = functools.partial(attention_fn, is_causal=True, local_window_size=2)
WINDOW = np.tri(6, dtype=bool) & ~np.tri(6, k=-3, dtype=bool)
IS_KEPT = np.arange(6) != 3  # A padding mask, under which one step cannot see its own key.


def test_a_window_while_nnx_decodes():
    decoder = heads(attention_fn=WINDOWED, decode=True)
    decoder.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x, mask=IS_KEPT.reshape(1, 1, 1, 6)))
    steps = [step(decoder, X[:, i : i + 1]) for i in range(6)]
    np.testing.assert_allclose(jnp.concatenate(steps, 1), heads()(X, mask=WINDOW & IS_KEPT), atol=1e-5)


def test_a_window_while_linen_decodes():
    decoder = linen.MultiHeadDotProductAttention(2, attention_fn=WINDOWED, decode=True)
    variables = decoder.init(jax.random.key(0), X)
    expected = linen.MultiHeadDotProductAttention(2).apply(variables, X, mask=WINDOW)
    for i in range(6):
        out, cache = decoder.apply(variables, X[:, i : i + 1], mutable="cache")
        variables |= cache
        np.testing.assert_allclose(out, expected[:, i : i + 1], atol=1e-5)


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.parametrize("masked", [False, True])
def test_unequal_lengths_need_an_offset_whatever_the_mask(queries, masked):
    args, options = (X[-queries:], X, X), {"mask": np.ones((queries, 4), bool) if masked else None, "causal": True}
    with pytest.raises(ValueError, match="q_offset"):
        attention_fn(*args, **options)
    expected = pk.attention(X, X, X, is_causal=True)[-queries:]
    np.testing.assert_allclose(attention_fn(*args, **options, q_offset=4 - queries), expected, atol=1e-5)


def test_an_annotated_initializer_beside_a_named_axis():
    init = nnx.with_partitioning(nnx.initializers.normal(), ("data", None, "model"), note="kept")
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)):
        layer = experts(tensor_axis="model", kernel_init=init)
        assert layer.gate[...].sharding.spec == jax.P("data", None, "model") and layer.gate.note == "kept"
        assert layer.down[...].sharding.spec == jax.P("data", "model", None)
        assert np.isfinite(layer(X)[0]).all()


def test_strict_promotion():
    layers = experts(), GroupedDense(16, 5, 2, rngs=nnx.Rngs(0))

    def loss(layers, x):
        outs = layers[0](x)[0], layers[1](x[0], jnp.array([2, 4])), attention_fn(x, x, x, mask=jnp.ones((4, 4)))
        return sum(out.astype(jnp.float32).sum() for out in outs)

    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(jax.grad(loss)).lower(layers, X.astype(jnp.bfloat16))


def test_the_tools_follow_updates_in_place():
    model = nnx.Linear(16, 16, rngs=nnx.Rngs(0))

    def train(model):
        gradients = nnx.grad(lambda model: jnp.square(model(X)).sum())(model)
        model.kernel[...] -= 0.001 * gradients.kernel[...]

    assert pk.estimate(train, model).matmul_flops == 2 * 2 * X.size * 16
    before, norm = np.array(model.kernel[...]), nnx.BatchNorm(16, rngs=nnx.Rngs(0))
    pk.emulate(train)(model)
    pk.emulate(norm)(X)
    assert (model.kernel[...] != before).all() and norm.mean[...].any()
