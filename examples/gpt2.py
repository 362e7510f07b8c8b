"""GPT-2 as the teacher, through `pk.attention`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk

NAME = "openai-community/gpt2"


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["heads"])
@dataclasses.dataclass(frozen=True)
class GPT2:
    """`weights` has the names of the published checkpoint."""

    weights: dict[str, jax.Array]
    heads: int

    @classmethod
    def download(cls) -> "GPT2":
        from huggingface_hub import hf_hub_download
        from safetensors.flax import load_file

        weights = load_file(hf_hub_download(NAME, "model.safetensors"))
        return cls({name: x for name, x in weights.items() if not name.endswith(".attn.bias")}, heads=12)

    @property
    def embedding(self) -> jax.Array:
        """[classes, features]. It is the output layer too."""
        return self.weights["wte.weight"]

    @property
    def layers(self) -> int:
        return sum(name.endswith("ln_1.weight") for name in self.weights)

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-5)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _dense(self, name: str, x: jax.Array) -> jax.Array:
        return jnp.dot(x, self.weights[f"{name}.weight"], precision="highest") + self.weights[f"{name}.bias"]

    def _run(self, tokens: jax.Array, start: Any, caches: Any) -> tuple[jax.Array, Any]:
        """The tokens from position `start`. With `caches`, they are added to each layer's keys and values."""
        x, kept = self.embedding[tokens] + self.weights["wpe.weight"][start + jnp.arange(tokens.shape[1])], []
        for i in range(self.layers):
            projected = self._dense(f"h.{i}.attn.c_attn", self._norm(f"h.{i}.ln_1", x))
            query, *memory = (y.reshape(*tokens.shape, self.heads, -1) for y in jnp.split(projected, 3, -1))
            if caches is not None:
                memory = [
                    lax.dynamic_update_slice_in_dim(old, new, start, 1)
                    for old, new in zip(caches[i], memory, strict=True)
                ]
                kept.append(memory)
            x += self._dense(
                f"h.{i}.attn.c_proj", pk.attention(query, *memory, is_causal=True, q_offset=start).reshape(x.shape)
            )
            x += self._dense(
                f"h.{i}.mlp.c_proj", jax.nn.gelu(self._dense(f"h.{i}.mlp.c_fc", self._norm(f"h.{i}.ln_2", x)))
            )
        return self._norm("ln_f", x), kept

    @jax.jit
    def hidden(self, tokens: jax.Array) -> jax.Array:
        """The last hidden states, [batch, length, features]."""
        return self._run(tokens, 0, None)[0]

    def logits(self, hidden: jax.Array) -> jax.Array:
        return jnp.einsum("...h,vh->...v", hidden, self.embedding, precision="highest")

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def sample(self, key: jax.Array, batch: int, length: int) -> jax.Array:
        """Texts that begin with the last class, which marks the end of a text."""
        classes, features = self.embedding.shape
        empty = jnp.zeros((batch, length, self.heads, features // self.heads))

        def step(carry: Any, position: jax.Array) -> Any:
            hidden, caches = self._run(carry[0][:, None], position, carry[1])
            return (
                jax.random.categorical(jax.random.fold_in(key, position), self.logits(hidden[:, 0])),
                caches,
            ), carry[0]

        start = jnp.full(batch, classes - 1, jnp.int32), [[empty, empty]] * self.layers
        return lax.scan(step, start, jnp.arange(length))[1].T
