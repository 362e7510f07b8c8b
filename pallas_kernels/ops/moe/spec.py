"""The entry of `moe` in the registry."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.core import backend, precision
from pallas_kernels.core.op import resolve_policy
from pallas_kernels.core.signature import FLAG, STATIC, Argument, Kind, Signature
from pallas_kernels.core.spec import Control, Draw, Excerpt, KernelSpec, Work, gain_control, rounded_inputs_control
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.grouped.config import GroupedConfig
from pallas_kernels.ops.grouped.implementations import default_config
from pallas_kernels.ops.moe import api, dispatch, oracle, reference, sharded
from pallas_kernels.ops.moe.implementations import IMPLEMENTATIONS
from pallas_kernels.pallas.tiling import nbytes

_SIGNATURE = Signature(
    arguments={
        "x": Argument(Kind.OPERAND, "*tokens D", trained=True),
        "choices": Argument(Kind.INTEGERS, "*tokens chosen"),
        "weights": Argument(Kind.FLOATS, "*tokens chosen", trained=True),
        **sharded.MATRICES,
        "activation": STATIC,
        "gated_activation": STATIC,
        "where": Argument(Kind.MASK, "*tokens"),
        "save_activations": FLAG,
    },
    output_axes="*tokens D",
    mesh_keywords=sharded.MESH_KEYWORDS,
)


def skewed_choices(tokens: int, experts: int, chosen: int) -> np.ndarray:
    """Different experts for each token, some of which are several times as popular as others."""
    if chosen > experts:
        raise ValueError(f"expected at most the {experts} experts to be chosen, got {chosen}")
    rng = np.random.default_rng(0)
    scores = np.log(rng.dirichlet(np.full(experts, 2.0))) + rng.gumbel(size=(tokens, experts))
    return np.argsort(-scores, axis=1)[:, :chosen].astype(np.int32)


def _make(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    tokens, features, hidden_features, experts, chosen = shape

    def matrix(k: int, n: int) -> jax.Array:
        return (draw((experts, k, n)) / math.sqrt(k)).astype(dtype)

    return {
        "x": draw((tokens, features)).astype(dtype),
        "choices": skewed_choices(tokens, experts, chosen),
        "weights": jax.nn.softmax(draw((tokens, chosen))),
        "gate": matrix(features, hidden_features),
        "up": matrix(features, hidden_features),
        "down": matrix(hidden_features, features),
    }


def _config(inputs: Keywords) -> GroupedConfig:
    """That of gate and up."""
    x, gate = inputs["x"], inputs["gate"]
    policy = resolve_policy(api.moe, inputs.get("policy"), x.dtype, gate.dtype)
    rows = dispatch.most_rows(math.prod(inputs["choices"].shape), gate.shape[0])
    return default_config(rows, x, gate, policy, backend.resolve("auto"))


def _minimum(inputs: Keywords, backward: bool) -> Work:
    """The chosen experts' weights, the input and the output, once. Training reads all again, and writes gradients."""
    x, choices, matrices = inputs["x"], inputs["choices"], [inputs[name] for name in ("gate", "up", "down")]
    experts, features, hidden_features = jax.tree.leaves(inputs["gate"])[0].shape
    share_used = len(np.unique(choices)) / experts
    forward_bytes = 2 * nbytes(x) + round(nbytes(matrices) * share_used)
    forward_flops = 3 * 2 * choices.size * features * hidden_features
    if backward:
        return Work(2 * forward_bytes + nbytes(x, matrices), 3 * forward_flops)
    return Work(forward_bytes, forward_flops)


def _last_token_alone(inputs: Keywords) -> Excerpt:
    per_token = ("x", "choices", "weights", "where")
    place = np.s_[-1:] if inputs["x"].ndim > 1 else np.s_[...]
    return Excerpt(inputs | {name: inputs[name][place] for name in per_token if inputs.get(name) is not None}, place)


def _routing_weights_rounded(weights: jax.Array, **rest: Any) -> jax.Array:
    return api.moe(weights=precision.round_to(weights, jnp.bfloat16), **rest)


SPECS = (
    KernelSpec(
        function=api.moe,
        signature=_SIGNATURE,
        implementations=IMPLEMENTATIONS.keys(),
        gpu_library="Mosaic GPU",
        reference=reference.moe,
        oracle=oracle.moe,
        axes=("tokens", "D", "F", "experts", "chosen"),
        make=_make,
        small_shape=(37, 256, 256, 4, 2),  # Only whole tiles of features are fused.
        small_config=GroupedConfig(
            m=32, k=128, n=128, compute_m=16, dx_k=128, dx_n=128, dkernel_m=32, dkernel_k=128, dkernel_n=128
        ),
        real_shapes=((4096, 2048, 1024, 64, 8), (16, 2048, 768, 128, 8), (2048, 4096, 14336, 2, 2)),
        config=_config,
        minimum=_minimum,
        controls=(
            rounded_inputs_control(api.moe),
            Control("routing weights rounded to bf16", _routing_weights_rounded, dtype="float32"),
            # The routing weights' gradient has a column for each choice: too few to tell a gain of 1% from noise.
            gain_control(api.moe, 0.02),
        ),
        on_mesh=sharded.moe,
        excerpt=_last_token_alone,
    ),
)
