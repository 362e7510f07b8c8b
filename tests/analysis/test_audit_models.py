"""`audit` on whole training steps: correct ones must be clean, and a planted fault must be all that is found."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.nnx import MixtureOfExperts

BF16, F32 = jnp.bfloat16, jnp.float32
TOKENS = jax.ShapeDtypeStruct((2, 512), jnp.int32)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-3, 9, 99)))


def weights(layers):
    shapes = {"embedding": (300, 128), "scale": (layers, 128), "qkv": (layers, 128, 384), "mlp": (layers, 128, 128)}
    return {name: jax.ShapeDtypeStruct(shape, F32) for name, shape in shapes.items()}


def transformer_loss(w, tokens, ours, is_scanned):
    """Mixed precision as it should be: float32 weights, norms, angles and logits, and a bfloat16 residual stream."""
    angles = jnp.arange(tokens.shape[1])[:, None, None] / 10000 ** (jnp.arange(32) / 32)

    def rotated(x):
        a, b = jnp.split(x.astype(F32), 2, -1)
        return jnp.concatenate([a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles)], -1).astype(BF16)

    def layer(x, w):
        h = (jax.nn.standardize(x.astype(F32)) * w["scale"]).astype(BF16)
        q, k, v = jnp.unstack((h @ w["qkv"].astype(BF16)).reshape(*tokens.shape, 3, 2, 64), axis=2)
        attention = pk.attention if ours else jax.nn.dot_product_attention
        x += attention(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape)
        return x + jax.nn.gelu(x @ w["mlp"].astype(BF16)), None

    x, layers = w["embedding"][tokens].astype(BF16), {name: x for name, x in w.items() if name != "embedding"}
    if is_scanned:
        x, _ = lax.scan(jax.checkpoint(layer), x, layers)
    else:
        for i in range(len(w["scale"])):
            x, _ = layer(x, {name: own[i] for name, own in layers.items()})
    if ours:
        return pk.linear_cross_entropy(x, w["embedding"], tokens, tied=True, policy=pk.BF16).mean()
    logits = jnp.dot(x, w["embedding"].astype(BF16).T, preferred_element_type=F32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()


def step(loss, optimizer, w, state, *args):
    value, gradients = jax.value_and_grad(loss)(w, *args)
    updates, state = optimizer.update(gradients, state, w)
    return value, optax.apply_updates(w, updates), state


@pytest.mark.slow
@pytest.mark.parametrize("is_scanned", [True, False], ids=["scanned", "unrolled"])
@pytest.mark.parametrize("ours", [True, False], ids=["ours", "stock"])
def test_a_correct_transformer(ours, is_scanned):
    w, loss = weights(10), functools.partial(transformer_loss, ours=ours, is_scanned=is_scanned)
    report = pk.audit(step, loss, OPTIMIZER, w, jax.eval_shape(OPTIMIZER.init, w), TOKENS)
    # The float32 cotangents of stock JAX's logits and scores are truly rounded on their way into a product.
    assert {x.kind for x in report.findings} == (set() if ours else {"rounded-dot"})


@pytest.mark.slow
def test_flax_layers_and_our_experts():
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(32, 32, use_bias=False, dtype=BF16, rngs=rngs), nnx.LayerNorm(32, dtype=BF16, rngs=rngs)]
    layers += [nnx.BatchNorm(32, dtype=BF16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)]
    model = nnx.List([nnx.Sequential(*layers), MixtureOfExperts(32, 32, 4, shared_features=32, rngs=rngs)])

    def train(model, optimizer, x):
        def loss(model):
            out, balance = model[1](x + model[0](x))
            return jnp.square(out.astype(F32)).mean() + balance

        optimizer.update(model, nnx.grad(loss)(model))

    testing.assert_clean(train, model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param), np.ones((8, 32), BF16))


@pytest.mark.parametrize(
    ("optimizer", "dtype", "places"),
    [
        (optax.adamw(1e-3, weight_decay=0.1), F32, 0),
        (optax.adamw(1e-3, weight_decay=0.1), BF16, 3),  # The weights, and both moments.
        (optax.adam(1e-3, mu_dtype=BF16), F32, 1),
        (optax.sgd(optax.cosine_decay_schedule(1e-2, 100)), BF16, 1),
        (optax.MultiSteps(optax.sgd(1e-2), 8, accumulator_dtype=BF16), F32, 1),
    ],
    ids=["float32", "bfloat16", "one moment", "a schedule", "accumulated gradients"],
)
def test_state_in_16_bits(optimizer, dtype, places):
    w = jnp.ones(4, dtype)
    report = pk.audit(step, lambda w: jnp.sin(w.astype(F32)).sum(), optimizer, w, optimizer.init(w))
    assert len([x for x in report.findings if x.kind == "narrow-state"]) == places and report.ok == (not places)


def test_an_optimiser_that_is_given_its_gradients():
    w, optimizer = jnp.ones(4, BF16), optax.sgd(1e-3)

    def update(w, gradients):
        return optax.apply_updates(w, optimizer.update(gradients, optimizer.init(w))[0])

    assert [x.kind for x in pk.audit(update, w, w).findings] == ["narrow-state"]
