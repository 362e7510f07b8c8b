"""The fused losses as plain float32 formulas, on whole logits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.ops.common import references
from pallas_kernels.ops.common.reductions import reduce_rows
from pallas_kernels.ops.divergence.reference import divergence, log_softmax


def _logits(hidden: jax.Array, kernel: Any, prefix: str, options: dict[str, Any]) -> jax.Array:
    kernel, classes = references.wide(kernel), options.get("num_classes")
    matmul = options.get("matmul", jnp.matmul)  # A control swaps in a wrong one.
    z = matmul(references.wide(hidden), (kernel.T if options.get(f"{prefix}tied") else kernel)[:, :classes])
    bias, cap = options.get(f"{prefix}bias"), options.get(f"{prefix}soft_cap")
    z = z if bias is None else z + bias[:classes]
    return z if cap is None else jnp.where(z == -jnp.inf, z, cap * jnp.tanh(z / cap))


def _hard(z: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.where(labels < 0, 0, -jnp.take_along_axis(references.log_softmax(z), labels, 1))[:, 0]


def _by_tokens(formula: Callable[..., Any], arrays: tuple[Any, ...], classes: int, options: dict[str, Any]) -> Any:
    """`formula(labels, *arrays)` on matrices in which masked tokens are blanked, then reduced."""
    shape, labels = arrays[0].shape[:-1], options.get("labels")
    labels = jnp.zeros(shape, jnp.int32) if labels is None else labels
    where = (labels != -100) & (True if options.get("where") is None else options["where"])
    arrays = jnp.where(where, labels, -1)[..., None], *(jnp.where(where[..., None], x, 0) for x in arrays)
    rows = tuple(x.reshape(-1, x.shape[-1]) for x in arrays)
    losses = references.by_rows(formula, rows, classes)
    return jax.tree.map(lambda x: reduce_rows(x.reshape(shape), where, options.get("reduction", "rows")), losses)


def linear_cross_entropy(hidden: Any, kernel: Any, labels: Any, **options: Any) -> jax.Array:
    def formula(labels: jax.Array, hidden: jax.Array) -> jax.Array:
        z, smoothing = _logits(hidden, kernel, "", options), options.get("label_smoothing", 0)
        allowed = z > -jnp.inf
        uniform = -jnp.where(allowed, references.log_softmax(z), 0).sum(1) / allowed.sum(1)
        return (
            (1 - smoothing) * _hard(z, labels)
            + smoothing * uniform
            + options.get("z_loss", 0) * jax.nn.logsumexp(z, 1) ** 2
        )

    return _by_tokens(formula, (hidden,), kernel.size // hidden.shape[-1], options | {"labels": labels})


Pair = tuple[jax.Array, jax.Array]  # The student's logits and the teacher's.


def _as_they_are(student: jax.Array, teacher: jax.Array) -> Pair:
    return student, teacher


def _only_listed(student: jax.Array, teacher: jax.Array) -> Pair:
    return jnp.where(teacher > -jnp.inf, student, -jnp.inf), teacher


def _with_a_bucket(student: jax.Array, teacher: jax.Array) -> Pair:
    """The teacher must leave some mass for it."""
    log_q = references.log_softmax(student)
    students_tail = jnp.where(teacher > -jnp.inf, 0, jnp.exp(log_q)).sum(1, keepdims=True)
    teachers_tail = 1 - jnp.exp(teacher).sum(1, keepdims=True)
    sides = zip(_only_listed(log_q, teacher), (students_tail, teachers_tail), strict=True)
    student, teacher = (jnp.concatenate([x, references.log(tail)], 1) for x, tail in sides)
    return student, teacher


_TAILS = {"ignore": _as_they_are, "renormalize": _only_listed, "bucket": _with_a_bucket}


def _combined(
    student: jax.Array,
    teacher: jax.Array,
    labels: jax.Array,
    options: dict[str, Any],
    compared: Callable[[jax.Array, jax.Array], Pair] = _as_they_are,
) -> Any:
    temperature, weight = options.get("temperature", 1.0), options.get("hard_weight", 0)
    parts = {"soft": divergence(*compared(student, teacher), options.get("beta", 0), temperature)}
    if options.get("scale_by_temperature_squared"):
        parts["soft"] *= temperature**2
    loss = parts["soft"]
    if options.get("labels") is not None:
        parts["hard"] = _hard(student, labels)
        loss = (1 - weight) * parts["soft"] + weight * parts["hard"]
    return (loss, parts) if options.get("return_parts") else loss


def distillation_loss(
    student_hidden: Any, student_kernel: Any, teacher_hidden: Any, teacher_kernel: Any, **options: Any
) -> Any:
    def formula(labels: jax.Array, student: jax.Array, teacher: jax.Array) -> Any:
        logits = (
            _logits(student, student_kernel, "student_", options),
            _logits(teacher, teacher_kernel, "teacher_", options),
        )
        return _combined(*logits, labels, options)

    return _by_tokens(
        formula, (student_hidden, teacher_hidden), student_kernel.size // student_hidden.shape[-1], options
    )


def topk_distillation_loss(
    hidden: Any, kernel: Any, teacher_indices: Any, teacher_log_probs: Any, **options: Any
) -> Any:
    def formula(labels: jax.Array, hidden: jax.Array, indices: jax.Array, log_probs: jax.Array) -> Any:
        log_probs = jnp.where(labels < 0, -10, log_probs)  # A blanked token needs a tail too.
        z = _logits(hidden, kernel, "", options)
        same = (indices[:, :, None] == indices[:, None]) & (log_probs[:, None] > -jnp.inf)
        is_first = (log_probs > -jnp.inf) & ~jnp.any(same & jnp.tri(indices.shape[1], k=-1, dtype=bool), 2)
        copies = jnp.where(same, references.wide(log_probs)[:, None], -jnp.inf)
        merged = jax.nn.logsumexp(jnp.where(is_first[..., None], copies, 0), 2)
        place = jnp.arange(len(z))[:, None], jnp.where(is_first, indices, z.shape[1])
        teacher = jnp.zeros_like(z).at[place].add(merged, mode="drop")
        listed = jnp.zeros(z.shape, bool).at[place].set(True, mode="drop")
        teacher = jnp.where(listed, teacher, -jnp.inf)
        return _combined(z, teacher, labels, options, _TAILS[options.get("tail", "ignore")])

    return _by_tokens(formula, (hidden, teacher_indices, teacher_log_probs), kernel.size // hidden.shape[-1], options)


def token_log_probs(hidden: Any, kernel: Any, tokens: Any, **options: Any) -> Any:
    def formula(labels: jax.Array, hidden: jax.Array) -> Any:
        log_p = log_softmax(_logits(hidden, kernel, "", options), options.get("temperature", 1.0))
        chosen = jnp.take_along_axis(log_p, jnp.maximum(labels, 0), 1)[:, 0]
        entropy = -(jnp.exp(log_p) * jnp.where(log_p == -jnp.inf, 0, log_p)).sum(1)
        return (chosen, entropy) if options.get("return_entropy") else chosen

    return _by_tokens(formula, (hidden,), kernel.size // hidden.shape[-1], options | {"labels": tokens})


def linear_top_k(hidden: Any, kernel: Any, k: int, **options: Any) -> tuple[jax.Array, jax.Array]:
    def formula(hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
        z = _logits(hidden, kernel, "", options)
        _, indices = jax.lax.top_k(jax.lax.stop_gradient(z), k)
        return indices, jnp.take_along_axis(log_softmax(z, options.get("temperature", 1.0)), indices, 1)

    where = jnp.ones((), bool) if options.get("where") is None else options["where"][..., None]
    rows = jnp.where(where, hidden, 0).reshape(-1, hidden.shape[-1])
    found = references.by_rows(formula, (rows,), kernel.size // hidden.shape[-1])
    indices, log_probs = (x.reshape(*hidden.shape[:-1], k) for x in found)
    is_real = where & (log_probs != -jnp.inf)
    return jnp.where(is_real, indices, -1), jnp.where(is_real, log_probs, -jnp.inf)
