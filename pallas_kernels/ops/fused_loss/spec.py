"""The fused losses' entries in the registry."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.core import backend, precision
from pallas_kernels.core.op import AnyOp, resolve_policy
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.precision import BF16
from pallas_kernels.core.signature import FLAG, SCALAR, STATIC, Argument, Kind, Signature
from pallas_kernels.core.spec import Control, Draw, Excerpt, KernelSpec, Work, gain_control
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.numerics import mxu
from pallas_kernels.ops.common import sharded_loss
from pallas_kernels.ops.fused_loss import api, oracle, reference, tpu_config
from pallas_kernels.ops.fused_loss.config import FusedLossConfig
from pallas_kernels.ops.fused_loss.implementations import IMPLEMENTATIONS
from pallas_kernels.ops.fused_loss.plan import Head, problem_of
from pallas_kernels.pallas.tiling import nbytes

_LABELS = Argument(Kind.INTEGERS, "*tokens")
_SHARED = {"num_classes": STATIC, "where": Argument(Kind.MASK, "*tokens")}
_LOSS = {"reduction": STATIC, "scratch_bytes": STATIC}
_DISTILLING = {
    **_LOSS,
    "beta": STATIC,
    "temperature": SCALAR,
    "scale_by_temperature_squared": FLAG,
    "labels": _LABELS,
    "hard_weight": SCALAR,
    "return_parts": FLAG,
}


def _head_arguments(prefix: str, trained: bool) -> dict[str, Argument]:
    size = f"{prefix}hidden"
    return {
        f"{prefix}hidden": Argument(Kind.OPERAND, f"*tokens {size}", trained),
        f"{prefix}kernel": Argument(Kind.OPERAND, f"{size} classes", trained, f"{prefix}tied", is_weight=True),
        f"{prefix}bias": Argument(Kind.FLOATS, "classes"),
        f"{prefix}tied": FLAG,
        f"{prefix}soft_cap": STATIC,
    }


def _make_head(draw: Draw, prefix: str, tokens: int, size: int, classes: int, dtype: DTypeLike) -> Keywords:
    return {
        f"{prefix}hidden": draw((tokens, size)).astype(dtype),
        f"{prefix}kernel": (draw((size, classes)) * (2 / math.sqrt(size))).astype(dtype),
    }


def _make_cross_entropy(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    tokens, size, classes = shape
    labels = np.random.default_rng(0).integers(classes, size=tokens, dtype=np.int32)
    return _make_head(draw, "", tokens, size, classes, dtype) | {"labels": labels}


def _make_log_probs(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    inputs = _make_cross_entropy(draw, shape, dtype)
    inputs["tokens"] = inputs.pop("labels")
    return inputs | {"temperature": np.float32(0.7)}


def _make_ranking(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    """The values lie on a grid, so every logit is exact on any chip. Otherwise rounding would decide near ties."""
    tokens, size, classes, k = shape
    head = _make_head(draw, "", tokens, size, classes, jnp.float32)
    steps = {"hidden": 2**8, "kernel": 2**11}  # Their products leave float32 five bits for sums up to 32.
    rounded = {name: jnp.round(x * steps[name]) / steps[name] for name, x in head.items()}
    on_grid = {name: precision.round_to(x, jnp.bfloat16).astype(dtype) for name, x in rounded.items()}
    return on_grid | {"k": k, "temperature": np.float32(2)}


def _one_token(inputs: Keywords) -> Excerpt:
    place = slice(len(inputs["hidden"]) * 2 // 3, len(inputs["hidden"]) * 2 // 3 + 1)
    per_token = {name: inputs[name][place] for name in ("hidden", "tokens", "where") if inputs.get(name) is not None}
    return Excerpt(inputs | per_token, place)


def _make_distillation(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    tokens, student_size, teacher_size, classes = shape
    student = _make_head(draw, "student_", tokens, student_size, classes, dtype)
    teacher = _make_head(draw, "teacher_", tokens, teacher_size, classes, dtype)
    return student | teacher | {"temperature": np.float32(2)}


def _make_top_k(draw: Draw, shape: Shape, dtype: DTypeLike) -> Keywords:
    tokens, size, classes, k = shape
    if k > classes:
        raise ValueError(f"expected k to be at most the {classes} classes, got {k}")
    rng = np.random.default_rng(0)
    indices = (rng.integers(classes, size=(tokens, 1)) + rng.choice(classes, k, replace=False)) % classes
    teacher = {
        "teacher_indices": indices.astype(np.int32),
        "teacher_log_probs": jax.nn.log_softmax(2 * draw((tokens, k))),
    }
    return _make_head(draw, "", tokens, size, classes, dtype) | teacher | {"temperature": np.float32(2)}


def _spec(
    op: AnyOp,
    prefixes: tuple[str, ...],
    options: Mapping[str, Argument],
    plain: Callable[..., PyTree],
    output_axes: str = "*tokens",
    **fields: Any,
) -> KernelSpec:
    """`prefixes` begin the names of each head's arguments, the student's first."""

    def heads(inputs: Keywords) -> list[Head]:
        return [Head(inputs[f"{prefix}hidden"], inputs[f"{prefix}kernel"], None) for prefix in prefixes]

    def tokens(inputs: Keywords) -> int:
        return math.prod(heads(inputs)[0].hidden.shape[:-1])

    def config(inputs: Keywords) -> FusedLossConfig:
        arrays = heads(inputs)
        k = inputs["teacher_indices"].shape[-1] if "teacher_indices" in inputs else inputs.get("k", 1)
        policy = resolve_policy(op, inputs.get("policy"), *(x.dtype for x in jax.tree.leaves(arrays)))
        classes = arrays[0].kernel.size // arrays[0].hidden.shape[-1]
        problem = problem_of(arrays, classes, (k,) if len(arrays) == 1 else (), policy, backend.resolve("tpu").chip)
        return tpu_config.for_tpu(problem._replace(is_invariant=op is api.token_log_probs), None)

    def minimum(inputs: Keywords, backward: bool) -> Work:
        """Every projection once; for training, the student's two gradients as well."""
        student = heads(inputs)[0]
        forward_bytes = nbytes(heads(inputs))
        forward_flops = 2 * tokens(inputs) * sum(head.kernel.size for head in heads(inputs))
        if backward:
            return Work(2 * forward_bytes + nbytes(student), forward_flops + 4 * tokens(inputs) * student.kernel.size)
        return Work(forward_bytes, forward_flops)

    def rounded_logits(implementation: object = None, **inputs: object) -> PyTree:
        """What a plain bfloat16 model does."""
        return plain(**inputs, matmul=lambda a, b: precision.round_to(mxu.dot(a, b, BF16), jnp.bfloat16))

    def on_mesh(partition: Partition, given: Keywords) -> PyTree:
        if given.get("labels") is None and isinstance(given.get("hard_weight"), int | float):
            api.unused_hard_weight(given["hard_weight"])  # Refuses it while its value is still known.
        if "reduction" in options:
            return sharded_loss.on_mesh(op, partition, given)
        return sharded_loss.by_rows(op, partition, given, output_axes)

    arguments: dict[str, Argument] = {}
    for prefix in prefixes:
        arguments |= _head_arguments(prefix, trained=prefix == prefixes[0])
    return KernelSpec(
        function=op,
        signature=Signature({**arguments, **options, **_SHARED}, output_axes, sharded_loss.mesh_keywords("tokens")),
        implementations=IMPLEMENTATIONS.keys(),
        reference=plain,
        small_config=FusedLossConfig(
            tokens=32, classes=256, compute_tokens=16, backward_tokens=32, backward_classes=256, compute_classes=128
        ),
        config=config,
        minimum=minimum,
        controls=(Control("logits rounded to bf16", rounded_logits), gain_control(op)),
        on_mesh=on_mesh,
        is_loss=True,
        **fields,
    )


SPECS = (
    _spec(
        api.linear_cross_entropy,
        ("",),
        {"labels": _LABELS, "z_loss": SCALAR, "label_smoothing": SCALAR, **_LOSS},
        reference.linear_cross_entropy,
        oracle=oracle.linear_cross_entropy,
        axes=("tokens", "hidden", "classes"),
        make=_make_cross_entropy,
        small_shape=(40, 48, 600),
        real_shapes=((4096, 1024, 151936), (8192, 4096, 32000)),
    ),
    _spec(
        api.token_log_probs,
        ("",),
        {"tokens": _LABELS, "temperature": SCALAR, "return_entropy": FLAG, "scratch_bytes": STATIC},
        reference.token_log_probs,
        oracle=oracle.token_log_probs,
        axes=("tokens", "hidden", "classes"),
        make=_make_log_probs,
        small_shape=(40, 48, 600),
        real_shapes=((4096, 2048, 151936),),
        excerpt=_one_token,
    ),
    _spec(
        api.linear_top_k,
        ("",),
        {"k": STATIC, "temperature": SCALAR},
        reference.linear_top_k,
        output_axes="*tokens k",
        oracle=oracle.linear_top_k,
        axes=("tokens", "hidden", "classes", "k"),
        make=_make_ranking,
        small_shape=(40, 48, 600, 8),
        real_shapes=((4096, 2048, 151936, 64),),
        output_dtypes=lambda inputs, policy: (jnp.int32, jnp.float32),
    ),
    _spec(
        api.distillation_loss,
        ("student_", "teacher_"),
        _DISTILLING,
        reference.distillation_loss,
        oracle=oracle.distillation_loss,
        axes=("tokens", "student_hidden", "teacher_hidden", "classes"),
        make=_make_distillation,
        small_shape=(40, 48, 72, 600),
        real_shapes=((4096, 2048, 4096, 32000), (4096, 1024, 2048, 50257)),
    ),
    _spec(
        api.topk_distillation_loss,
        ("",),
        {
            "teacher_indices": Argument(Kind.INTEGERS, "*tokens k"),
            "teacher_log_probs": Argument(Kind.FLOATS, "*tokens k"),
            "tail": STATIC,
            **_DISTILLING,
        },
        reference.topk_distillation_loss,
        oracle=oracle.topk_distillation_loss,
        axes=("tokens", "hidden", "classes", "k"),
        make=_make_top_k,
        small_shape=(40, 48, 600, 8),
        real_shapes=((4096, 1024, 151936, 64),),
    ),
)
