"""Modelled time on many chips: python -m benchmarks.scaling [--chip v5p] [--only step] [--output json]."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from jax.sharding import AbstractMesh, AxisType
from rich import box
from rich.console import Console
from rich.table import Table

import pallas_kernels as pk
from pallas_kernels.core import chips
from pallas_kernels.core.types import Shape
from pallas_kernels.ops.common.reductions import IGNORED_LABEL
from pallas_kernels.ops.moe import dispatch
from pallas_kernels.ops.moe.spec import skewed_choices
from pallas_kernels.testing.command import Command

from . import llama, models
from .run import Row

COMMAND = Command("benchmarks.scaling", __doc__)
CHIP = flags.DEFINE_enum("chip", "v5p", list(chips.TPUS), "The chip to model.", COMMAND.flags)
ONLY = flags.DEFINE_enum("only", None, ["step", "context", "experts"], "Default: all the tables.", COMMAND.flags)
OUTPUT = flags.DEFINE_enum("output", "table", ["table", "json"], "What to print.", COMMAND.flags)

LLAMA = models.MODELS[0]
LAYERS = 32
MLP_WIDTH = 14336
TOKENS_PER_CHIP = 8192
# The sizes of the context and tensor axes. FSDP takes the other chips, and each of its shards has one sequence.
LAYOUTS = {"FSDP": (1, 1), "FSDP × tensor": (1, 4), "FSDP × context": (4, 1)}


def weight_shapes(model: models.Model, layers: int, width: int) -> llama.Arrays:
    """In the structure of `llama.WEIGHTS`."""

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    hidden, queries, keys = model.hidden, model.heads * model.head_size, model.kv_heads * model.head_size
    matrices = {"query": (hidden, queries), "key": (hidden, keys), "value": (hidden, keys), "out": (queries, hidden)}
    matrices |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    shapes: dict[str, Shape] = {**matrices, "attention_norm": (hidden,), "mlp_norm": (hidden,)}
    stacked = {name: array(layers, *shape) for name, shape in shapes.items()}
    return {"embedding": array(model.vocabulary, hidden), "norm": array(hidden), "layers": stacked}


def packed_batch(examples: int, length: int, vocabulary: int) -> llama.Arrays:
    """Each example holds three documents, of about a half, a third and a sixth of its length."""
    starts = np.array([0, length // 2 + 1, length * 5 // 6])
    segment_ids = np.searchsorted(starts, np.arange(length), "right") - 1
    tokens = np.random.default_rng(0).integers(vocabulary, size=(examples, length))
    is_last = np.diff(segment_ids, append=-1) != 0
    batch = {
        "tokens": tokens,
        "labels": np.where(is_last, IGNORED_LABEL, np.roll(tokens, -1, 1)),
        "segment_ids": segment_ids,
        "positions": np.arange(length) - starts[segment_ids],
    }
    return {name: np.broadcast_to(x, tokens.shape).astype(np.int32) for name, x in batch.items()}


def _explicit_mesh(sizes: Shape, names: Sequence[str]) -> contextlib.AbstractContextManager[Any]:
    """Only on explicit axes can `estimate` count the collectives around JAX's own functions."""
    return jax.sharding.use_abstract_mesh(AbstractMesh(sizes, tuple(names), (AxisType.Explicit,) * len(sizes)))


def _sharded(x: jax.ShapeDtypeStruct, spec: jax.P) -> jax.ShapeDtypeStruct:
    return x.update(sharding=jax.NamedSharding(jax.sharding.get_abstract_mesh(), spec))


def _figures(cost: pk.Estimate) -> Row:
    return {
        "ms": 1e3 * cost.seconds,
        "of which between chips": 1e3 * cost.busy.get("ici", 0),
        "peak GiB": cost.peak_hbm_bytes / 2**30,
    }


def training_step(on: str, count: int, layout: str) -> Row:
    """Llama 3 8B on `count` chips."""
    context, tensor = LAYOUTS[layout]
    fsdp = count // (context * tensor)
    examples, length = fsdp * tensor, TOKENS_PER_CHIP * context

    def step(weights: llama.Arrays, batch: llama.Arrays) -> object:
        return llama.train_step(weights, jax.reshard(batch, llama.TOKENS))

    with _explicit_mesh((1, fsdp, context, tensor), llama.MESH_AXES):
        weights = jax.tree.map(_sharded, weight_shapes(LLAMA, LAYERS, MLP_WIDTH), llama.WEIGHTS)
        cost = pk.estimate(step, weights, packed_batch(examples, length, LLAMA.vocabulary), on=on)
    return {"layout": layout, "chips": count, "sequence": length} | _figures(cost)


def split_sequence(on: str, count: int, length: int) -> Iterator[Row]:
    """One layer's causal attention, forward and backward, for each order of tokens and each way to move the keys."""
    shapes = [(1, length, heads, LLAMA.head_size) for heads in (LLAMA.heads, LLAMA.kv_heads, LLAMA.kv_heads)]

    def estimate(devices: int, **options: Any) -> pk.Estimate:
        attention = functools.partial(pk.sharding.attention, is_causal=True, sequence_axis="context", **options)

        def step(d_out: jax.Array, *operands: jax.Array) -> object:
            out, pull_back = jax.vjp(attention, *operands)
            return out, pull_back(d_out)

        with _explicit_mesh((devices,), ("context",)):
            operands = [_sharded(jax.ShapeDtypeStruct(x, jnp.bfloat16), jax.P(None, "context")) for x in shapes]
            return pk.estimate(step, operands[0], *operands, on=on)

    share = estimate(1).matmul_flops / count
    for order in ("natural", "balanced"):
        for exchange in ("gather", "ring"):
            cost = estimate(count, sequence_order=order, key_exchange=exchange)
            place = {"chips": count, "sequence": length, "order": order, "keys": exchange}
            yield place | {"matrix work over its share": cost.matmul_flops / share} | _figures(cost)


def expert_traffic(count: int) -> Row:
    """What the busiest chip sends in one forward pass of Qwen3's experts, with 4,096 tokens on each. It is counted.

    The minimum sends a token once to each other chip that has any of its experts, and gets one sum back. With the
    tokens replicated instead, all their float32 outputs are summed round a ring.
    """
    model = next(x for x in models.MODELS if x.name.startswith("Qwen3"))
    assert model.experts is not None
    experts, row_bytes = model.experts.count, 2 * model.hidden
    choices = skewed_choices(count * model.tokens, experts, model.experts.chosen).reshape(count, model.tokens, -1)

    def busiest(rows: np.ndarray) -> int:
        """From the rows that each chip has for each chip. Whatever a chip gets, it sends back."""
        rows = np.where(np.eye(count, dtype=bool), 0, rows)
        return int((rows.sum(axis=0) + rows.sum(axis=1)).max()) * row_bytes

    sizes = np.stack([dispatch.order_of(jnp.asarray(own), experts).sizes for own in choices])
    sent = busiest(sizes.reshape(count, count, -1).sum(axis=2))
    is_reached = (choices[..., None] // (experts // count) == np.arange(count)).any(axis=2)
    least = busiest(is_reached.sum(axis=1))
    replicated = 2 * (count - 1) * model.tokens * 2 * row_bytes
    return {
        "chips": count,
        "MiB sent": sent / 2**20,
        "over the minimum": sent / least,
        "over replicated tokens": sent / replicated,
    }


def _table(title: str, rows: Sequence[Row]) -> Table:
    table = Table(*rows[0], title=title, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(f"{x:,.2f}" if isinstance(x, float) else str(x) for x in row.values()))
    return table


def main(argv: Sequence[str] | None = None) -> None:
    COMMAND.parse(argv)
    on = CHIP.value
    results: dict[str, list[Row]] = {}
    if ONLY.value in (None, "step"):
        results["step"] = [training_step(on, 2**n, layout) for layout in LAYOUTS for n in range(3, 9)]
    if ONLY.value in (None, "context"):
        sizes = ((4, 32768), (8, 32768), (16, 131072))
        results["context"] = [row for count, length in sizes for row in split_sequence(on, count, length)]
    if ONLY.value in (None, "experts"):
        results["experts"] = [expert_traffic(count) for count in (4, 8, 16, 32, 64)]
    if OUTPUT.value == "json":
        print(json.dumps({"format": 1, "chip": on, "jax": jax.__version__} | results, indent=1))
        return
    titles = {
        "step": f"A training step of {LLAMA.name}: the busiest chip, modelled on {on}",
        "context": f"Attention over a split sequence, in training: the busiest chip, modelled on {on}",
        "experts": "Tokens sent to their experts and back: the busiest chip, counted",
    }
    Console().print(*(_table(titles[name], rows) for name, rows in results.items()))


if __name__ == "__main__":
    main()
