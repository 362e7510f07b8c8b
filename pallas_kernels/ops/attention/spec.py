"""Attention's entry in the registry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.core import backend, precision
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.signature import FLAG, SCALAR, STATIC, Argument, Kind, MeshKeyword, Signature
from pallas_kernels.core.spec import Control, Draw, Excerpt, KernelSpec, Work, gain_control
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.attention import api, checks, oracle, reference, sharded
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.implementations import IMPLEMENTATIONS
from pallas_kernels.ops.attention.masks import Window
from pallas_kernels.pallas.tiling import nbytes

_SCORES = "#batch #heads #length #all_keys"  # A device's queries need these for every key.
_SIGNATURE = Signature(
    arguments={
        "query": Argument(Kind.OPERAND, "batch length heads size", trained=True),
        "key": Argument(Kind.OPERAND, "batch keys #kv_heads size", trained=True),
        "value": Argument(Kind.OPERAND, "batch keys #kv_heads value_size", trained=True),
        "bias": Argument(Kind.FLOATS, _SCORES),
        "mask": Argument(Kind.MASK, _SCORES),
        "scale": SCALAR,
        "is_causal": FLAG,
        "q_offset": Argument(Kind.INTEGERS, "#batch"),
        "segment_ids": Argument(Kind.INTEGERS, "#batch all_tokens"),
        "query_seq_lengths": Argument(Kind.INTEGERS, "batch"),
        "key_value_seq_lengths": Argument(Kind.INTEGERS, "batch"),
        "local_window_size": STATIC,
        "logits_soft_cap": STATIC,
        "sinks": Argument(Kind.FLOATS, "heads"),
        "return_residual": FLAG,
        "invariant": FLAG,
        "checkpoint_name": STATIC,
    },
    output_axes="batch length heads",
    mesh_keywords={
        "batch_axis": MeshKeyword(("batch",), "batch_axis", usual="data"),
        "head_axis": MeshKeyword(("heads", "kv_heads"), "head_axis", usual="model"),
        "sequence_axis": MeshKeyword(("length", "keys"), "sequence_axis", usual="sequence"),
    },
)


def _make(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    batch, length, heads, kv_heads, size = shape
    return {
        "query": draw((batch, length, heads, size)).astype(dtype),
        "key": draw((batch, length, kv_heads, size)).astype(dtype),
        "value": draw((batch, length, kv_heads, size)).astype(dtype),
        "is_causal": True,
    }


def _window(inputs: Keywords) -> Window:
    return checks.window(inputs.get("local_window_size"), inputs.get("is_causal", False))


def _config(inputs: Keywords) -> AttentionConfig:
    def batched(name: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, 1, *inputs[name].shape)[-4:], inputs[name].dtype)

    is_dense = "bias" in inputs or "mask" in inputs
    query, key, value = map(batched, ("query", "key", "value"))
    return api.default_config(query, key, value, is_dense, _window(inputs), backend.resolve("auto"))


def _minimum(inputs: Keywords, backward: bool) -> Work:
    """The scores inside a causal mask or window. Forward and backward move 3 times as much, and multiply 3.5 times."""
    query, key, value = inputs["query"], inputs["key"], inputs["value"]
    keys = key.shape[-3]
    left, right = (keys if side is None else side for side in _window(inputs))
    position = np.arange(query.shape[-3]) + np.mean(inputs.get("q_offset", 0)) + 0.5
    keys_seen = np.minimum(keys, position + right) - np.maximum(0, position - left)

    queries = query.size // query.shape[-1]  # Over all examples and heads.
    forward_bytes = nbytes(query, key, value) + queries * value.shape[-1] * query.dtype.itemsize
    forward_flops = 2 * queries * (query.shape[-1] + value.shape[-1]) * keys_seen.mean()
    if backward:
        return Work(3 * forward_bytes, round(3.5 * forward_flops))
    return Work(forward_bytes, round(forward_flops))


def _last_example_alone(inputs: Keywords) -> Excerpt:
    def has_batch_axis(name: str) -> bool:
        axes = _SIGNATURE.arguments[name].axes.split() if name in _SIGNATURE.arguments else []
        return bool(axes) and axes[0].endswith("batch") and np.ndim(inputs[name]) == len(axes)

    fewer = {name: x[-1:] if has_batch_axis(name) else x for name, x in inputs.items()}
    return Excerpt(fewer, np.s_[-1:] if has_batch_axis("query") else np.s_[...])


def _output_dtypes(inputs: Keywords, policy: PrecisionPolicy) -> PyTree:
    return (policy.output_dtype, jnp.float32) if inputs.get("return_residual") else policy.output_dtype


def _statistics_in_bf16(**inputs: Any) -> tuple[jax.Array, jax.Array]:
    out, residual = api.attention(**inputs)
    rounded = precision.round_to(residual, jnp.bfloat16)
    return (out * jnp.exp(residual - rounded)[..., None]).astype(out.dtype), rounded


SPECS = (
    KernelSpec(
        function=api.attention,
        signature=_SIGNATURE,
        implementations=IMPLEMENTATIONS.keys(),
        gpu_library="cuDNN",
        reference=reference.attention,
        oracle=oracle.attention,
        axes=("batch", "length", "heads", "kv_heads", "size"),
        make=_make,
        small_shape=(2, 300, 2, 1, 128),
        small_config=AttentionConfig(heads=1, queries=128, keys=128, compute_queries=128, compute_keys=128, span=256),
        real_shapes=((1, 8192, 8, 2, 128), (2, 1024, 32, 32, 64), (1, 8192, 8, 8, 256)),
        config=_config,
        minimum=_minimum,
        controls=(
            Control("softmax statistics in bf16", _statistics_in_bf16, keywords={"return_residual": True}),
            gain_control(api.attention),
        ),
        skips_unwanted_gradients=False,
        on_mesh=sharded.attention,
        output_dtypes=_output_dtypes,
        excerpt=_last_example_alone,
    ),
)
