"""A Llama-style training step that runs on one device and on any mesh. `docs/sharding.md` shows this file."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

import pallas_kernels as pk

MESH_AXES = ("data", "fsdp", "context", "tensor")  # Any may have size 1.
BATCH = ("data", "fsdp")
TOKENS = P(BATCH, "context")
RESIDUAL = P(BATCH, "context", None)
FEATURES = P(BATCH, "context", "tensor")
# The layers' weights are stacked. The embedding is [classes, hidden], and is the output layer too.
WEIGHTS = {
    "embedding": P("tensor", "fsdp"),
    "norm": P(),
    "layers": dict.fromkeys(("query", "key", "value", "gate", "up"), P(None, "fsdp", "tensor"))
    | dict.fromkeys(("out", "down"), P(None, "tensor", "fsdp"))
    | dict.fromkeys(("attention_norm", "mlp_norm"), P()),
}
Arrays = dict[str, Any]


def sharded(spec: P, function: Callable[..., jax.Array], *args: jax.Array) -> jax.Array:
    """JAX's own functions are told their output's sharding in a different way for each type of axis."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        return function(*args, out_sharding=spec)
    return lax.with_sharding_constraint(function(*args), spec) if mesh.auto_axes else function(*args)


def dense(x: jax.Array, kernel: jax.Array, spec: P) -> jax.Array:
    product = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    return sharded(spec, product, x, kernel.astype(x.dtype)).astype(x.dtype)


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5) * scale).astype(x.dtype)


def rotary(x: jax.Array, positions: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angle = positions[..., None, None] * 500_000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def layer(batch: Arrays, head_size: int, x: jax.Array, weights: Arrays) -> tuple[jax.Array, None]:
    h = rms_norm(x, weights["attention_norm"])
    query, key, value = (
        dense(h, weights[name], FEATURES).reshape(*x.shape[:2], -1, head_size) for name in ("query", "key", "value")
    )
    query, key = rotary(query, batch["positions"]), rotary(key, batch["positions"])
    mixed = pk.attention(query, key, value, is_causal=True, segment_ids=batch["segment_ids"])
    x += dense(mixed.reshape(*x.shape[:2], -1), weights["out"], RESIDUAL)

    h = rms_norm(x, weights["mlp_norm"])
    h = jax.nn.silu(dense(h, weights["gate"], FEATURES)) * dense(h, weights["up"], FEATURES)
    return x + dense(h, weights["down"], RESIDUAL), None


def loss(weights: Arrays, batch: Arrays, head_size: int, policy: pk.PrecisionPolicy) -> jax.Array:
    table = sharded(P("tensor", None), jnp.array, weights["embedding"])  # Or XLA would gather the tokens instead.
    x = sharded(RESIDUAL, table.at[batch["tokens"]].get).astype(policy.operand_dtype)
    x, _ = lax.scan(jax.checkpoint(functools.partial(layer, batch, head_size)), x, weights["layers"])
    x = rms_norm(x, weights["norm"])
    return pk.linear_cross_entropy(
        x, weights["embedding"], batch["labels"], tied=True, reduction="row_mean", policy=policy
    )


# Explicit axes need no declaration, and without a mesh it has no effect.
@pk.sharding.axes(batch_axis=BATCH, sequence_axis="context", head_axis="tensor", class_axis="tensor")
def train_step(
    weights: Arrays, batch: Arrays, head_size: int = 128, policy: pk.PrecisionPolicy = pk.BF16
) -> tuple[jax.Array, Arrays]:
    """The loss, and the float32 weights after a step of SGD."""
    value, gradients = jax.value_and_grad(loss)(weights, batch, head_size, policy)
    return value, jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients)
