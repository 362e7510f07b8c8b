"""All that the loop asks of a library: once from ours, and once in plain JAX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import pallas_kernels as pk
from examples.llama import Llama

PAGE_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Ours:
    """A token's results have the same bits whatever else is in the call."""

    bf16: bool
    name = "pallas-kernels"

    @property
    def policy(self) -> pk.PrecisionPolicy:
        return (pk.BF16 if self.bf16 else pk.FP32).with_output(jnp.float32)

    def dense(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return pk.matmul(x, kernel, policy=self.policy)

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return pk.attention(query, key, value, is_causal=True, invariant=True, policy=self.policy)

    def empty_cache(self, model: Llama, batch: int, length: int) -> Any:
        """All the layers share one pool of pages. The table is [layers, batch, pages]."""
        shape = (model.depth, batch, -(-length // PAGE_SIZE))
        table = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        dtype = self.policy.operand_dtype
        return pk.KVCache.zeros(table.size, PAGE_SIZE, model.kv_heads, model.settings.head_size, dtype), table

    def attend_cached(
        self, start: jax.Array, layer: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, cache: Any
    ) -> tuple[jax.Array, Any]:
        pages, table = cache
        starts = jnp.full(len(query), start, jnp.int32)
        out, pages = pk.paged_attention(
            query, key, value, pages, table[layer], starts, invariant=True, policy=self.policy
        )
        return out, (pages, table)

    def log_probs(self, hidden: jax.Array, embedding: jax.Array, tokens: jax.Array) -> jax.Array:
        return pk.token_log_probs(hidden, embedding, tokens, tied=True, policy=self.policy)

    def reverse_kl(self, student: jax.Array, teacher: jax.Array, embedding: jax.Array) -> jax.Array:
        tied = {"student_tied": True, "teacher_tied": True}
        arrays = student, embedding, teacher, embedding
        return pk.distillation_loss(*arrays, beta=1.0, reduction="row_mean", policy=self.policy, **tied)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class PlainJax:
    """The same precision, with whatever order of sums XLA picks for each shape."""

    bf16: bool
    name = "plain JAX"

    @property
    def dtype(self) -> Any:
        return jnp.bfloat16 if self.bf16 else jnp.float32

    def dense(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        operands = x.astype(self.dtype), kernel.astype(self.dtype)
        return jnp.dot(*operands, precision=None if self.bf16 else "highest", preferred_element_type=jnp.float32)

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array, start: jax.Array | int = 0) -> jax.Array:
        mask = jnp.arange(key.shape[1]) <= start + jnp.arange(query.shape[1])[:, None]
        query, key, value = (x.astype(self.dtype).astype(jnp.float32) for x in (query, key, value))
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(query, key, value, mask=mask)

    def empty_cache(self, model: Llama, batch: int, length: int) -> Any:
        return jnp.zeros((model.depth, 2, batch, length, model.kv_heads, model.settings.head_size))

    def attend_cached(
        self, start: jax.Array, layer: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, cache: Any
    ) -> tuple[jax.Array, Any]:
        cache = lax.dynamic_update_slice(cache, jnp.stack([key, value])[None], (layer, 0, 0, start, 0, 0))
        return self.attend(query, cache[layer, 0], cache[layer, 1], start), cache

    def log_probs(self, hidden: jax.Array, embedding: jax.Array, tokens: jax.Array) -> jax.Array:
        return -optax.softmax_cross_entropy_with_integer_labels(self.dense(hidden, embedding.T), tokens)

    def reverse_kl(self, student: jax.Array, teacher: jax.Array, embedding: jax.Array) -> jax.Array:
        log_q, log_p = (jax.nn.log_softmax(self.dense(x, embedding.T)) for x in (student, teacher))
        return optax.losses.kl_divergence_with_log_targets(log_p, log_q).mean()


Kernels = Ours | PlainJax
