"""The shapes at which every op is benchmarked: those of open models, and seeded ones that nobody tuned for."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Experts:
    """A mixture-of-experts layer.

    Attributes:
      count: the routed experts.
      chosen: how many of them each token visits.
      width: the inner size of one.
    """

    count: int
    chosen: int
    width: int


@dataclasses.dataclass(frozen=True)
class Model:
    """One device's share of a training step.

    Attributes:
      head_size: that of the queries and keys.
      window: the keys that a query sees in the model's local layers, if it has any.
      tokens: the batch, which is also the length of its one sequence.
    """

    name: str
    hidden: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    experts: Experts | None = None
    tokens: int = 4096


# From each model's published configuration.
MODELS = (
    Model("Llama 3 8B", hidden=4096, vocabulary=128256, heads=32, kv_heads=8, head_size=128),
    Model("Llama 3 70B", hidden=8192, vocabulary=128256, heads=64, kv_heads=8, head_size=128),
    Model(
        "Qwen3 30B-A3B",
        hidden=2048,
        vocabulary=151936,
        heads=32,
        kv_heads=4,
        head_size=128,
        experts=Experts(count=128, chosen=8, width=768),
    ),
    Model("Gemma 3 12B", hidden=3840, vocabulary=262144, heads=16, kv_heads=8, head_size=256, window=1024),
    Model(
        "gpt-oss 120B",
        hidden=2880,
        vocabulary=201088,
        heads=64,
        kv_heads=8,
        head_size=64,
        window=128,
        experts=Experts(count=128, chosen=4, width=2880),
    ),
    Model(
        "DeepSeek V3",
        hidden=7168,
        vocabulary=129280,
        heads=128,
        kv_heads=128,
        head_size=192,
        experts=Experts(count=256, chosen=8, width=2048),
    ),
)


def drawn(count: int, seed: int) -> Iterator[Model]:
    """Made-up models whose sizes span the real ones. Each depends only on the seed and its own number."""
    for number in range(count):
        yield _draw(np.random.default_rng([seed, number]), f"seed {seed}.{number}")


def _draw(rng: np.random.Generator, name: str) -> Model:
    def size(least: int, most: int, multiple: int) -> int:
        """Evenly spread on a logarithmic scale."""
        return multiple * round(np.exp(rng.uniform(np.log(least), np.log(most))) / multiple)

    def pick(choices: Sequence[int]) -> int:
        return int(rng.choice(choices))

    kv_heads = pick((1, 2, 4, 8, 16))
    return Model(
        name,
        hidden=size(1024, 16384, multiple=128),
        vocabulary=size(32000, 262144, multiple=128),
        heads=kv_heads * pick((1, 2, 4, 8)),
        kv_heads=kv_heads,
        head_size=pick((64, 128, 256)),
        window=pick((0, 0, 512, 1024)) or None,
        experts=Experts(count=pick((8, 16, 64, 128)), chosen=pick((2, 4, 8)), width=size(768, 8192, multiple=128)),
        tokens=size(2048, 16384, multiple=1024),
    )
