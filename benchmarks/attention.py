"""Attention beside tokamax's splash (or else JAX's) and `jax.nn`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

import pallas_kernels as pk
from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.registry import KERNELS

from . import peers, tokamax_kernels
from .cases import Case, Contender, Variants, label, ours
from .models import Model

SPEC = KERNELS["attention"]
_JAX_NN = Contender("jax.nn", {"": jax.nn.dot_product_attention})


def _each(change: Any, inputs: Keywords) -> Keywords:
    return inputs | {name: change(inputs[name]) for name in SPEC.operands}


def _in_its_own_layout(name: str, kernels: Callable[[Chip], Variants]) -> Contender:
    """A splash kernel takes one example as [heads, length, size]. The query's scaling is left out."""

    def run(
        kernel: Callable[..., jax.Array], query: jax.Array, key: jax.Array, value: jax.Array, **_: Any
    ) -> jax.Array:
        return jax.vmap(kernel)(query, key, value)

    def variants(chip: Chip) -> Variants:
        return {tiles: functools.partial(run, kernel) for tiles, kernel in kernels(chip).items()}

    return Contender(name, variants, functools.partial(_each, lambda x: x.swapaxes(1, 2)), ("tpu",))


def splash(shape: Shape, window: int | None = None) -> Contender:
    _, length, heads, _, _ = shape

    def kernels(_: Chip) -> Variants:
        choices = itertools.product([block for block in (512, 1024, 2048) if length % block == 0], (True, False))
        return {
            f"{block}{' fused' * fused}": peers.splash(heads, length, block, window, fused, compute=512)
            for block, fused in choices
        }

    return _in_its_own_layout("splash", kernels)


def _tokamax(shape: Shape, window: int | None) -> Contender:
    _, length, _, _, size = shape

    def kernels(chip: Chip) -> Variants:
        choices = tokamax_kernels.splash_tiles(length, size, window)
        return {label(x): tokamax_kernels.splash(length, x, chip.vmem_budget, window) for x in choices}

    return _in_its_own_layout("tokamax", kernels)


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
    _, _, _, kv_heads, size = shape
    merges_heads = size % 128 == 0 or (size == 64 and kv_heads % 2 == 0)
    native = _after_a_projection(shape) if merges_heads else _in_splashs_layout()
    kernel = _tokamax(shape, window) if tokamax_kernels.is_installed() else splash(shape, window)
    contenders = native, kernel, _JAX_NN, ours(SPEC, "ours, with layout copies")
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
    contenders = ours(SPEC), _JAX_NN
    for dtype, causal in itertools.product(("float32", "bfloat16"), (True, False)):
        edit: Any = functools.partial(dict, is_causal=causal)
        yield Case(SPEC, (1, 2048, 8, 2, 128), dtype, contenders, "causal" if causal else "full", edit, cpu_sized=True)
