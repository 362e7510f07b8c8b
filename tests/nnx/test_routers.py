"""The options of `MixtureOfExperts`, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pallas_kernels.nnx import MixtureOfExperts

X = np.random.default_rng(0).standard_normal((24, 16), np.float32)
EVERYTHING = {
    "scores": "sigmoid",
    "routing_scale": 2.5,
    "num_groups": 4,
    "top_groups": 2,
    "use_selection_bias": True,
    "use_router_bias": True,
    "use_bias": True,
    "shared_features": 8,
    "gated_activation": lambda gate, up: jnp.tanh(gate) * (up + 1),
}


def experts(**options):
    layer = MixtureOfExperts(16, 24, 8, 3, policy=None, rngs=nnx.Rngs(0), **options)
    rng = np.random.default_rng(1)
    nnx.update(layer, jax.tree.map(lambda x: x + rng.normal(0, 0.2, x.shape).astype(x.dtype), nnx.state(layer)))
    return layer


def test_every_option_at_once():
    layer = experts(**EVERYTHING)
    out, _, routing = jax.jit(lambda layer: layer(X, return_routing=True))(layer)
    w = {path[0]: np.float64(x[...]) for path, x in nnx.to_flat_state(nnx.state(layer))}
    load = np.zeros(8)
    for x, got, logits in zip(X, out, routing.logits, strict=True):
        np.testing.assert_allclose(logits, x @ w["router"] + w["router_bias"], atol=1e-5)
        scores = 1 / (1 + np.exp(-np.float64(logits)))
        merits = scores + w["selection_bias"]
        allowed = [e for group in np.argsort(merits.reshape(4, 2).sum(1))[-2:] for e in (2 * group, 2 * group + 1)]
        chosen = sorted(allowed, key=merits.__getitem__)[-3:]
        expected = (np.tanh(x @ w["shared_gate"][0]) * (x @ w["shared_up"][0] + 1)) @ w["shared_down"][0]
        for e in chosen:
            hidden = np.tanh(x @ w["gate"][e] + w["gate_bias"][e]) * (x @ w["up"][e] + w["up_bias"][e] + 1)
            expected += 2.5 * scores[e] / scores[chosen].sum() * (hidden @ w["down"][e] + w["down_bias"][e])
        np.testing.assert_allclose(got, expected, atol=3e-5)
        load[chosen] += 1
    np.testing.assert_array_equal(routing.load, load)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_every_option_with_the_tokens_sent_to_their_experts(kind):
    @jax.jit
    def step(layer):
        def loss(layer):
            out, balance, routing = layer(X, return_routing=True)
            return (out * X).sum() + balance + jnp.square(routing.logits).mean(), (out, routing.load)

        return nnx.grad(loss, has_aux=True)(nnx.clone(layer))

    whole = experts(**EVERYTHING)
    expected = step(whole)
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("data", "expert", "model"), (jax.sharding.AxisType[kind],) * 3)):
        got = step(experts(**EVERYTHING, row_axis=("data", "expert"), expert_axis="expert", tensor_axis="model"))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4)


def test_the_selection_bias_evens_out_the_load_and_is_not_trained():
    layer = experts(scores="sigmoid", use_selection_bias=True)
    tokens = np.random.default_rng(2).normal(1, 1, (512, 16)).astype(np.float32)

    @nnx.jit
    def step(layer):
        load = layer(tokens, return_routing=True)[2].load
        layer.update_selection_bias(load, rate=0.01)
        return load

    loads = [step(layer) for _ in range(100)]
    even = 512 * 3 / 8
    assert loads[0].max() > 1.8 * even and loads[-1].max() < 1.2 * even
    assert "selection_bias" not in nnx.state(layer, nnx.Param)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": "relu"}, "scores: expected"),
        ({"num_groups": 3}, "num_groups: expected a divisor of the 8 experts, got 3"),
        ({"num_groups": 4, "top_groups": 5}, "top_groups: expected"),
        ({"num_groups": 4, "top_groups": 1}, "top_k: expected 1 to the 2 experts"),
        ({"shared_features": -1}, "shared_features: expected"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        experts(**options)


def test_only_a_layer_with_a_selection_bias_updates_it():
    with pytest.raises(ValueError, match="use_selection_bias: expected True"):
        experts().update_selection_bias(np.ones(8))


def test_an_activation_with_a_parameter_is_read_anew_outside_jit():
    layer = experts(activation=nnx.PReLU())
    before, _ = layer(X)
    layer.activation.negative_slope[...] += 0.5
    after, _ = layer(X)
    np.testing.assert_allclose(after, nnx.jit(lambda layer: layer(X)[0])(layer), atol=1e-5)
    assert np.abs(after - before).max() > 0.1
