"""Attention beside splash and `jax.nn`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax

import pallas_kernels as pk
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.registry import KERNELS

from . import peers
from .cases import Case, Contender, ours
from .models import Model

SPEC = KERNELS["attention"]


def _each(change: Any, inputs: Keywords) -> Keywords:
    return inputs | {name: change(inputs[name]) for name in SPEC.operands}


def _splash(shape: Shape, window: int | None = None) -> Contender:
    """In its own layout, and with the query's scaling left out."""
    _, length, heads, _, _ = shape

    def run(block: int, fused: bool, query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
        return jax.vmap(peers.splash(heads, length, block, window, fused, compute=512))(query, key, value)

    choices = itertools.product([block for block in (512, 1024, 2048) if block <= length], (True, False))
    variants = {f"{block}{' fused' * fused}": functools.partial(run, block, fused) for block, fused in choices}
    return Contender("splash", variants, functools.partial(_each, lambda x: x.swapaxes(1, 2)), ("tpu",))


def _after_a_projection(shape: Shape) -> Contender:
    """Ours, on [B, T, N·H] arrays as a model's projections make them. It is the layout that the kernels use."""

    def run(**inputs: Any) -> jax.Array:
        out = pk.attention(**_each(lambda x: x.reshape(*x.shape[:2], -1, shape[4]), inputs))
        return out.reshape(*out.shape[:2], -1)

    prepare = functools.partial(_each, lambda x: x.reshape(*x.shape[:2], -1))
    return Contender("ours, from [B,T,N·H]", {"default": run}, prepare, is_ours=True)


def _in_splashs_layout() -> Contender:
    def run(**inputs: Any) -> jax.Array:
        return pk.attention(**_each(lambda x: x.swapaxes(1, 2), inputs)).swapaxes(1, 2)

    prepare = functools.partial(_each, lambda x: x.swapaxes(1, 2))
    return Contender("ours, from [B,N,T,H]", {"default": run}, prepare, is_ours=True)


def case(shape: Shape, window: int | None = None, note: str = "") -> Case:
    native = _in_splashs_layout() if shape[4] % 128 else _after_a_projection(shape)
    contenders = native, _splash(shape, window), ours(SPEC, "ours, with layout copies")
    options = {} if window is None else {"local_window_size": (window, 0)}
    mask = f"window {window}" if window else "causal"
    return Case(SPEC, shape, "bfloat16", contenders, f"{mask} {note}", lambda x: x | options)


def for_model(model: Model) -> Iterator[Case]:
    shape = (1, model.tokens, model.heads, model.kv_heads, model.head_size)
    yield case(shape, note=model.name)
    if model.window:
        yield case(shape, model.window, model.name)


def other_cases() -> Iterator[Case]:
    yield case((2, 1024, 32, 32, 64), note="short")
    yield case((1, 32768, 8, 2, 128), note="long")
    contenders = ours(SPEC), Contender("jax.nn", {"": jax.nn.dot_product_attention})
    for dtype, causal in itertools.product(("float32", "bfloat16"), (True, False)):
        edit: Any = functools.partial(dict, is_causal=causal)
        yield Case(SPEC, (1, 2048, 8, 2, 128), dtype, contenders, "causal" if causal else "full", edit, cpu_sized=True)
