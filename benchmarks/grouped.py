"""Grouped dense beside megablox and `ragged_dot`; and what each policy, and invariance, cost a router's matmul."""

import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.registry import KERNELS

from . import peers
from .cases import Case, Contender, ours, peer
from .models import Model

SPEC = KERNELS["grouped_dense"]


def no_bias(inputs: Keywords) -> Keywords:
    """The peers have none."""
    return {name: x for name, x in inputs.items() if name != "bias"}


def _megablox(shape: Shape) -> Contender:
    rows, depth, width, _ = shape
    heights = [m for m in (128, 256, 512, 1024) if rows % m == 0] or [rows]
    depths, widths = ({min(size, most) for most in (1024, 2048, 4096)} for size in (depth, width))
    tiles = itertools.product(heights, sorted(depths), sorted(widths | {min(width, 1024) // 2}))
    return Contender("megablox", {"x".join(map(str, x)): peers.megablox(x) for x in tiles}, platforms=("tpu",))


def _dot(precision: str) -> Callable[..., jax.Array]:
    return lambda a, b: jnp.dot(a, b, precision=precision)


_RAGGED_DOT = Contender("ragged_dot", {"": peers.ragged_dot}, platforms=("cpu", "gpu"))


def case(shape: Shape, note: str = "") -> Case:
    return Case(SPEC, shape, "bfloat16", (ours(SPEC), _megablox(shape), _RAGGED_DOT), note, no_bias)


def for_model(model: Model) -> Iterator[Case]:
    """The experts' first product, in training and when decoding 16 tokens."""
    if experts := model.experts:
        sizes = (model.hidden, experts.width, experts.count)
        yield case((model.tokens * experts.chosen, *sizes), model.name)
        yield case((16 * experts.chosen, *sizes), f"{model.name}, decoding")


def other_cases() -> Iterator[Case]:
    yield case((32768, 2048, 1024, 64))
    yield case((32768, 1024, 512, 256))
    yield case((8192, 4096, 14336, 8), "Mixtral 8x7B")
    quantized = (ours(SPEC, f"ours {policy}", policy=policy) for policy in (pk.BF16, pk.INT8, pk.FP8, pk.MXFP8))
    yield Case(SPEC, (32768, 2048, 1024, 64), "bfloat16", tuple(quantized), "by policy", no_bias)
    for groups in (2, 8, 32):
        yield Case(SPEC, (4096, 512, 512, groups), "float32", (ours(SPEC), _RAGGED_DOT), edit=no_bias, cpu_sized=True)
    yield from _routers()


def _routers() -> Iterator[Case]:
    spec = KERNELS["matmul"]
    contenders = (
        *(
            ours(spec, f"ours {policy}", policy=policy.with_output(jnp.float32))
            for policy in (pk.BF16, pk.BF16X3, pk.FP32)
        ),
        peer("jnp.dot", _dot("default")),
        peer("jnp.dot highest", _dot("highest")),
    )
    for tokens, experts, cpu_sized in itertools.product((1, 64, 8192), (8, 128, 256), (False, True)):
        yield Case(spec, (tokens, 4096, experts), "float32", contenders, "router", no_bias, cpu_sized)
