"""A Llama-style language model: grouped-query attention, rotary positions, and an embedding that is the output too."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from safetensors.flax import load_file

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
Dense = Callable[[jax.Array, jax.Array], jax.Array]
# From a layer's number, its query, key and value, and a cache, to the output and the new cache.
Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]

_PUBLISHED_NAMES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_NEEDED_SETTINGS = {"model_type": "llama", "tie_word_embeddings": True}
_USUAL_SETTINGS = {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu", "rope_type": "default"}


class Settings(NamedTuple):
    head_size: int
    rope_theta: float
    epsilon: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Llama:
    """float32 weights.

    Attributes:
      embedding: [classes, features].
      layers: each array's first axis counts the layers. Matrices are [in, out].
      norm: the scale of the last norm.
    """

    embedding: jax.Array
    layers: dict[str, jax.Array]
    norm: jax.Array
    settings: Settings = dataclasses.field(metadata={"static": True})

    @classmethod
    def load(cls, folder: Path) -> "Llama":
        """From a folder as `transformers` saves it."""
        config = json.loads((folder / "config.json").read_bytes())
        config |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        for name, wanted in (_NEEDED_SETTINGS | _USUAL_SETTINGS).items():
            if (got := config.get(name, _USUAL_SETTINGS.get(name))) != wanted:
                raise ValueError(f"expected a model whose {name} is {wanted!r}, got {got!r}")
        files = sorted(folder.glob("model*.safetensors"))
        if not files:
            raise ValueError("expected weights in model*.safetensors, found none")
        stored = {name: x.astype(jnp.float32) for file in files for name, x in load_file(file).items()}

        def stacked(name: str) -> jax.Array:
            return jnp.stack([stored[f"model.layers.{i}.{name}.weight"].T for i in range(config["num_hidden_layers"])])

        head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return cls(
            embedding=stored["model.embed_tokens.weight"],
            layers={name: stacked(published) for name, published in _PUBLISHED_NAMES.items()},
            norm=stored["model.norm.weight"],
            settings=Settings(head_size, config["rope_theta"], config["rms_norm_eps"]),
        )

    @property
    def depth(self) -> int:
        return len(self.layers["query"])

    @property
    def kv_heads(self) -> int:
        return self.layers["key"].shape[2] // self.settings.head_size

    def with_layers(self, numbers: Sequence[int]) -> "Llama":
        """A shallower model."""
        return dataclasses.replace(self, layers=jax.tree.map(lambda x: x[np.array(numbers)], self.layers))

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        start: jax.Array | int,
        longest: int,
        dense: Dense,
        attend: Attend,
        cache: Any = None,
    ) -> tuple[Float[Array, "B T features"], Any]:
        """The last hidden states of the tokens from position `start` on, in a sequence of at most `longest`.

        Every sum goes through `dense` or `attend`. If their rows do not depend on the batch, nor do these.
        """
        head_size, theta, epsilon = self.settings
        angles = np.arange(longest)[:, None, None] * theta ** -(np.arange(0, head_size, 2) / head_size)
        cos, sin = (lax.dynamic_slice_in_dim(np.float32(f(angles)), start, tokens.shape[1]) for f in (np.cos, np.sin))

        def normed(x: jax.Array, scale: jax.Array) -> jax.Array:
            mean_square = dense(x * x, jnp.full((x.shape[-1], 1), 1, jnp.float32)) / x.shape[-1]
            return x * lax.rsqrt(mean_square + epsilon) * scale

        def heads(x: jax.Array) -> jax.Array:
            return x.reshape(*tokens.shape, -1, head_size)

        def rotated(x: jax.Array) -> jax.Array:
            a, b = jnp.split(heads(x), 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        def layer(carry: tuple[jax.Array, Any], own: tuple[jax.Array, dict[str, jax.Array]]) -> tuple[Any, None]:
            (x, cache), (number, w) = carry, own
            h = normed(x, w["attention_norm"])
            query, key, value = (dense(h, w[name]) for name in ("query", "key", "value"))
            attended, cache = attend(number, rotated(query), rotated(key), heads(value), cache)
            x += dense(attended.reshape(*tokens.shape, -1), w["out"])
            h = normed(x, w["mlp_norm"])
            x += dense(jax.nn.silu(dense(h, w["gate"])) * dense(h, w["up"]), w["down"])
            return (x, cache), None

        (x, cache), _ = lax.scan(layer, (self.embedding[tokens], cache), (jnp.arange(self.depth), self.layers))
        return normed(x, self.norm), cache


def folder_of(name: str) -> Path:
    """A folder of the user's, or else a model of that name from the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors"]))
