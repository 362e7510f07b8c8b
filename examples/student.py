"""A small mixture-of-experts language model, and its twin in plain JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import pallas_kernels as pk
from pallas_kernels.nnx import MixtureOfExperts, attention_fn

BALANCE = 0.01  # The weight of the load-balancing loss.


class Block(nnx.Module):
    def __init__(self, features: int, policy: Any, rngs: nnx.Rngs) -> None:
        self.first_norm, self.second_norm = nnx.RMSNorm(features, rngs=rngs), nnx.RMSNorm(features, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            2,
            features,
            use_bias=False,
            decode=False,
            attention_fn=functools.partial(attention_fn, policy=policy),
            rngs=rngs,
        )
        self.experts = MixtureOfExperts(features, 2 * features, num_experts=4, top_k=2, policy=policy, rngs=rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x += self.attention(self.first_norm(x), is_causal=True)
        update, balance = self.experts(self.second_norm(x))
        return x + update, balance


class Student(nnx.Module):
    """Its embedding table is also its output layer. `policy=None` is float32 throughout."""

    def __init__(self, classes: int, length: int, features: int, layers: int, policy: Any, rngs: nnx.Rngs) -> None:
        self.policy = policy
        self.tokens, self.positions = (
            nnx.Embed(count, features, embedding_init=nnx.initializers.normal(0.02), rngs=rngs)
            for count in (classes, length)
        )
        self.blocks = nnx.List([Block(features, policy, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(features, rngs=rngs)


def loss(
    student: Student, tokens: jax.Array, teacher_hidden: jax.Array, teacher_embedding: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The training loss, and the KL that is most of it."""
    x, balance = student.tokens(tokens) + student.positions(jnp.arange(tokens.shape[1])), jnp.float32(0)
    for block in student.blocks:
        x, own = block(x)
        balance += own
    kl = pk.distillation_loss(
        student.norm(x),
        student.tokens.embedding[...],
        teacher_hidden,
        teacher_embedding,
        student_tied=True,
        teacher_tied=True,
        reduction="row_mean",
        policy=student.policy,
    )
    return kl + BALANCE * balance, kl


def _plain_experts(layer: MixtureOfExperts, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Every expert runs on every token."""
    probabilities = jax.nn.softmax(x @ layer.router[...])
    chosen = jax.nn.one_hot(jax.lax.top_k(probabilities, layer.top_k)[1], probabilities.shape[-1]).sum(-2)
    weights = chosen * probabilities / (chosen * probabilities).sum(-1, keepdims=True)
    gated, raised = (jnp.einsum("btd,edf->btef", x, kernel[...]) for kernel in (layer.gate, layer.up))
    out = jnp.einsum("btef,efd,bte->btd", jax.nn.silu(gated) * raised, layer.down[...], weights)
    return out, chosen.shape[-1] / layer.top_k * (chosen.mean((0, 1)) * probabilities.mean((0, 1))).sum()


@jax.default_matmul_precision("highest")
def twin_loss(
    student: Student, tokens: jax.Array, teacher_hidden: jax.Array, teacher_embedding: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`loss` on the same parameters, in float32, with none of our kernels."""
    x, balance = student.tokens(tokens) + student.positions(jnp.arange(tokens.shape[1])), jnp.float32(0)
    for block in student.blocks:
        layer, normed = block.attention, block.first_norm(x)
        x += layer.out(
            jax.nn.dot_product_attention(layer.query(normed), layer.key(normed), layer.value(normed), is_causal=True)
        )
        update, own = _plain_experts(block.experts, block.second_norm(x))
        x, balance = x + update, balance + own
    logits = student.tokens.attend(student.norm(x)), teacher_hidden @ teacher_embedding.T
    kl = optax.losses.kl_divergence_with_log_targets(*map(jax.nn.log_softmax, logits)).mean()
    return kl + BALANCE * balance, kl
