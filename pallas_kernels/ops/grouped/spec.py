"""The entries of grouped dense and matmul in the registry."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.core import backend, precision
from pallas_kernels.core.op import AnyOp, resolve_policy
from pallas_kernels.core.precision import BF16
from pallas_kernels.core.signature import Argument, Kind, MeshKeyword, Signature
from pallas_kernels.core.spec import Control, Draw, Excerpt, KernelSpec, Work, gain_control, rounded_inputs_control
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.grouped import api, oracle, reference, sharded
from pallas_kernels.ops.grouped.config import GroupedConfig
from pallas_kernels.ops.grouped.implementations import IMPLEMENTATIONS, default_config
from pallas_kernels.pallas.tiling import nbytes

# The weights' K is marked as one that broadcasts, because it has size 1 in the scales of `QuantizedWeights`.
_GROUPED_DENSE = Signature(
    arguments={
        "x": Argument(Kind.OPERAND, "M K", trained=True),
        "kernel": Argument(Kind.OPERAND, "groups #K N", trained=True, is_weight=True),
        "group_sizes": Argument(Kind.INTEGERS, "#row_shards all_groups"),  # A wrapper also takes each shard's own.
        "bias": Argument(Kind.FLOATS, "groups N"),
        "group_offset": Argument(Kind.INTEGERS),
    },
    output_axes="M N",
    mesh_keywords={
        "row_axis": MeshKeyword(("M", "row_shards"), "batch_axis"),
        "expert_axis": MeshKeyword(("groups",), "expert_axis", usual="model"),
        "contraction_axis": MeshKeyword(("K",), usual="data"),
        "column_axis": MeshKeyword(("N",), "tensor_axis"),
    },
)
_MATMUL = Signature(
    arguments={
        "a": Argument(Kind.OPERAND, "*M K", trained=True),
        "b": Argument(Kind.OPERAND, "*M #K N", trained=True, is_weight=True),
        "bias": Argument(Kind.FLOATS, "*M N"),
    },
    output_axes="*M N",
    mesh_keywords={
        "row_axis": MeshKeyword(("M",), "batch_axis", usual="data"),
        "sequence_axis": MeshKeyword(("sequence",), "sequence_axis"),
        "contraction_axis": MeshKeyword(("K",), usual="model"),
        "column_axis": MeshKeyword(("N",), "tensor_axis"),
    },
)
_SMALL_TILES = GroupedConfig(
    m=64, k=128, n=128, compute_m=32, dx_k=128, dx_n=128, dkernel_m=64, dkernel_k=128, dkernel_n=128
)


def skewed_sizes(rows: int, groups: int) -> np.ndarray:
    shares = np.random.default_rng(1).dirichlet(np.full(groups, 2.0))
    return np.random.default_rng(0).multinomial(rows, shares).astype(np.int32)


def _make_grouped_dense(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    m, k, n, groups = shape
    return {
        "x": draw((m, k)).astype(dtype),
        "kernel": (draw((groups, k, n)) / math.sqrt(k)).astype(dtype),
        "bias": draw((groups, n)).astype(dtype),
        "group_sizes": skewed_sizes(m, groups),
    }


def _make_matmul(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    inputs = _make_grouped_dense(draw, (*shape, 1), dtype)
    return {"a": inputs["x"], "b": inputs["kernel"][0], "bias": inputs["bias"][0]}


def _last_grouped_row_alone(inputs: Keywords) -> Excerpt:
    ends = np.cumsum(inputs["group_sizes"])
    row = max(int(ends[-1]) - 1, 0)
    sizes = np.diff(ends > row, prepend=False).astype(np.int32)  # 1 for the row's group, and 0 for the others.
    return Excerpt(inputs | {"x": inputs["x"][row : row + 1], "group_sizes": sizes}, np.s_[row : row + 1])


def _last_matmul_row_alone(inputs: Keywords) -> Excerpt:
    index = np.s_[..., -1:, :] if inputs["a"].ndim > 1 else np.s_[...]
    return Excerpt(inputs | {"a": inputs["a"][index]}, index)


def _config(op: AnyOp, x_name: str, weights_name: str, inputs: Keywords) -> GroupedConfig:
    x, weights = inputs[x_name], inputs[weights_name]
    policy = resolve_policy(op, inputs.get("policy"), x.dtype, weights.dtype)
    stacked = jax.ShapeDtypeStruct((math.prod(weights.shape[:-2]), *weights.shape[-2:]), weights.dtype)
    return default_config(math.prod(x.shape[:-1]), x, stacked, policy, backend.resolve("auto"))


def _minimum(x_name: str, weights_name: str, inputs: Keywords, backward: bool) -> Work:
    """Only experts that have rows need reading. The backward pass reads all three arrays again, and writes two."""
    x, weights = inputs[x_name], inputs[weights_name]
    m = math.prod(x.shape[:-1])
    k, n = weights.shape[-2:]
    share_used = float(np.mean(np.asarray(inputs.get("group_sizes", 1)) > 0))
    forward_bytes = nbytes(x) + round(nbytes(weights) * share_used) + m * n * x.dtype.itemsize
    if backward:
        return Work(2 * forward_bytes + nbytes(x, weights), 3 * 2 * m * k * n)
    return Work(forward_bytes, 2 * m * k * n)


def _dbias_in_bf16(x: jax.Array, group_sizes: jax.Array, bias: jax.Array, **rest: Any) -> jax.Array:
    out = api.grouped_dense(x, group_sizes=group_sizes, policy=BF16.with_output(jnp.float32), **rest)
    expert = jnp.repeat(jnp.arange(len(bias)), group_sizes, total_repeat_length=len(x))
    return (out + bias[expert]).astype(x.dtype)


def _split_k_for_few_rows(a: jax.Array, b: jax.Array, bias: jax.Array, **options: Any) -> jax.Array:
    """What libraries do to keep a chip busy."""
    if len(a) > 8:
        return api.matmul(a, b, bias=bias, **options)
    half = a.shape[1] // 2
    return api.matmul(a[:, :half], b[:half], **options) + api.matmul(a[:, half:], b[half:], bias=bias, **options)


def _bf16_accumulator(a: jax.Array, b: jax.Array, bias: jax.Array, **options: Any) -> jax.Array:
    """Eight blocks of the contraction, and a running total that is rounded after each."""
    options |= {"policy": BF16.with_output(jnp.float32)}
    total = bias
    for a_block, b_block in zip(jnp.array_split(a, 8, axis=1), jnp.array_split(b, 8), strict=True):
        total = precision.round_to(total + api.matmul(a_block, b_block, **options), jnp.bfloat16)
    return total.astype(jnp.bfloat16)


def _plain_dot(a: jax.Array, b: jax.Array, bias: jax.Array, **_: object) -> jax.Array:
    return jnp.dot(a, b, precision="default") + bias


TF32 = Control("a plain f32 dot, which is TF32 on a GPU", _plain_dot, dtype="float32", emulate="h100")


def _shared_controls(op: AnyOp) -> tuple[Control, ...]:
    return rounded_inputs_control(op), gain_control(op, 0.005)


SPECS = (
    KernelSpec(
        function=api.grouped_dense,
        signature=_GROUPED_DENSE,
        implementations=IMPLEMENTATIONS.keys(),
        gpu_library="Mosaic GPU",
        reference=reference.grouped_dense,
        oracle=oracle.grouped_dense,
        axes=("M", "K", "N", "groups"),
        make=_make_grouped_dense,
        small_shape=(150, 200, 136, 3),
        small_config=_SMALL_TILES,
        real_shapes=((32768, 2048, 1024, 64), (32768, 1024, 512, 256), (64, 2048, 1024, 128), (8192, 4096, 14336, 2)),
        config=functools.partial(_config, api.grouped_dense, "x", "kernel"),
        minimum=functools.partial(_minimum, "x", "kernel"),
        controls=(Control("dbias summed in bf16", _dbias_in_bf16), *_shared_controls(api.grouped_dense)),
        on_mesh=sharded.grouped_dense,
        excerpt=_last_grouped_row_alone,
    ),
    KernelSpec(
        function=api.matmul,
        signature=_MATMUL,
        implementations=IMPLEMENTATIONS.keys(),
        gpu_library="Mosaic GPU",
        reference=reference.matmul,
        oracle=oracle.matmul,
        axes=("M", "K", "N"),
        make=_make_matmul,
        small_shape=(70, 200, 136),
        small_config=_SMALL_TILES,
        real_shapes=((1, 4096, 128), (8192, 4096, 256), (8192, 8192, 8192)),
        config=functools.partial(_config, api.matmul, "a", "b"),
        minimum=functools.partial(_minimum, "a", "b"),
        controls=(
            Control("K split that depends on M", _split_k_for_few_rows, fails="invariance", dtype="float32"),
            Control("a bf16 accumulator", _bf16_accumulator, dtype="float32", keywords={"policy": BF16}),
            TF32,
            *_shared_controls(api.matmul),
        ),
        on_mesh=sharded.matmul,
        excerpt=_last_matmul_row_alone,
    ),
)
