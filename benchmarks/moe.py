"""`pk.moe` beside the same layer built from other grouped products; and what quantised weights save."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels.core.chips import Chip
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.moe import dispatch
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.pallas.tiling import LANES

from . import peers, tokamax_kernels
from .cases import Case, Contender, Variants, ours
from .models import Model

SPEC = KERNELS["moe"]
MAIN = (4096, 2048, 1024, 64, 8)
Product = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # Of rows, weights and group sizes.


def layer(
    gated: Product,
    product: Product,
    x: jax.Array,
    choices: jax.Array,
    weights: jax.Array,
    gate: jax.Array,
    down: jax.Array,
) -> jax.Array:
    """`gate` has up's weights too, side by side. The peers get our gathers, without the padding."""
    order = dispatch.order_of(jnp.asarray(choices), len(down), multiple=1)
    hidden = gated(dispatch.dispatch(x.dtype, x.astype(jnp.float32), order), gate, order.sizes)
    return dispatch.combine(product(hidden, down, order.sizes), weights, order).astype(x.dtype)


def _gated_by(product: Product) -> Product:
    def gated(rows: jax.Array, gate_and_up: jax.Array, sizes: jax.Array) -> jax.Array:
        gate, up = jnp.split(product(rows, gate_and_up, sizes).astype(jnp.float32), 2, axis=1)
        return (jax.nn.silu(gate) * up).astype(rows.dtype)

    return gated


def _side_by_side(inputs: Keywords) -> Keywords:
    joined = jnp.concatenate([inputs["gate"], inputs["up"]], axis=2)
    return {name: x for name, x in inputs.items() if name != "up"} | {"gate": joined}


def _tokamax(hidden_features: int, chip: Chip) -> Variants:
    """Its fused activation serves inference only, and only whole registers."""
    product = tokamax_kernels.gmm(None, chip.vmem_budget)
    if hidden_features % LANES:
        return {"default": functools.partial(layer, _gated_by(product), product)}
    gated = jax.custom_vjp(functools.partial(tokamax_kernels.gated_gmm, vmem_limit=chip.vmem_budget))
    gated.defvjp(functools.partial(jax.vjp, _gated_by(product)), lambda pull_back, d_out: pull_back(d_out))
    return {"default": functools.partial(layer, gated, product)}


_RAGGED_DOT = Contender(
    "ragged_dot",
    {"": functools.partial(layer, _gated_by(peers.ragged_dot), peers.ragged_dot)},
    _side_by_side,
    platforms=("cpu", "gpu"),
)


def case(shape: Shape, note: str = "", cpu_sized: bool = False) -> Case:
    tokamax = Contender("tokamax", functools.partial(_tokamax, shape[2]), _side_by_side, ("tpu",))
    kernels = [tokamax] if tokamax_kernels.is_installed() else []
    return Case(SPEC, shape, "bfloat16", (ours(SPEC), *kernels, _RAGGED_DOT), note, cpu_sized=cpu_sized)


def quantised(name: str, made_by: PrecisionPolicy, policy: PrecisionPolicy | None, by_block: bool = False) -> Contender:
    def prepare(inputs: Keywords) -> Keywords:
        return inputs | {x: pk.quantize(inputs[x], made_by, by_block=by_block) for x in ("gate", "up", "down")}

    return Contender(f"ours {name}", {"default": functools.partial(pk.moe, policy=policy)}, prepare, is_ours=True)


def by_weights(shape: Shape) -> Case:
    contenders = (
        ours(SPEC),
        quantised("INT8", pk.INT8, None),
        quantised("FP8", pk.FP8, None),
        quantised("int8 weights only", pk.INT8, pk.BF16),
        quantised("fp8 blocks", pk.FP8, pk.BF16, by_block=True),
    )
    return Case(SPEC, shape, "bfloat16", contenders, "by weights", passes=("forward",))


def for_model(model: Model) -> Iterator[Case]:
    """In training, and when decoding 16 tokens."""
    if experts := model.experts:
        sizes = (model.hidden, experts.width, experts.count, experts.chosen)
        yield case((model.tokens, *sizes), model.name)
        yield case((16, *sizes), f"{model.name}, decoding")


def other_cases() -> Iterator[Case]:
    yield case(MAIN)
    yield case((4096, 4096, 14336, 8, 2), "Mixtral 8x7B")
    for tokens in (1, 64):
        yield case((tokens, *MAIN[1:]), "decoding")
    for tokens in (16, 4096):
        yield by_weights((tokens, *MAIN[1:]))
    yield case((1024, 256, 256, 16, 2), cpu_sized=True)
