"""The public fused ops. Each is a little arithmetic on one `Summary` of the logits."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.core import arguments
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.op import declares
from pallas_kernels.core.precision import BF16, PrecisionPolicy
from pallas_kernels.core.types import MeshAxis
from pallas_kernels.numerics import elementary
from pallas_kernels.ops.common import scalars
from pallas_kernels.ops.common.reductions import Reduction
from pallas_kernels.ops.divergence.api import jsd
from pallas_kernels.ops.fused_loss import top_k
from pallas_kernels.ops.fused_loss.call import FusedCall, checked_head
from pallas_kernels.ops.fused_loss.config import FusedLossConfig
from pallas_kernels.ops.fused_loss.labels import Label, log_probs_and_entropy, log_sum_of_others
from pallas_kernels.ops.fused_loss.plan import Selection, Summary
from pallas_kernels.ops.fused_loss.top_k import Tail

LossAndParts = Any  # An array; or with `return_parts`, that and a dict of arrays.
LogProbsAndEntropy = Any  # An array; or with `return_entropy`, a pair of them.


@declares(BF16)
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    tied: bool = False,
    soft_cap: float | None = None,
    num_classes: int | None = None,
    z_loss: ArrayLike = 0.0,
    label_smoothing: ArrayLike = 0.0,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    scratch_bytes: int | None = None,
    class_axis: MeshAxis = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> jax.Array:
    """The float32 cross-entropy of `hidden @ kernel + bias`, whose logits are float32 and by default never stored.

    float32 inputs get true float32 unless you pass `policy=pk.BF16`.

    Args:
      hidden: `[..., H]`.
      kernel: `[H, V]`, or an embedding table `[V, H]` if `tied`.
      labels: `[...]` integers. −100 masks a token. Any other outside the classes raises, or gives NaN if traced.
      bias: `[V]`. An entry of −inf masks its class.
      tied: whether the kernel is `[V, H]`.
      soft_cap: logits become cap·tanh(logit/cap).
      num_classes: the number of real classes, if the kernel is padded beyond them.
      z_loss: adds this times the square of the log-sum-exp.
      label_smoothing: the share of the target that is spread evenly over the classes.
      where: booleans `[...]`. A False token gives 0 and no gradient, whatever it holds.
      reduction: "rows", "sum" or "row_mean" (over unmasked tokens).
      scratch_bytes: HBM in which to keep logits, at 4 bytes each, so that they need not be projected again.
      class_axis: inside `shard_map`, the mesh axis over which the classes are split.
      policy: None narrows nothing.
      implementation: "auto", "tpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The float32 loss of each token, `[...]`, or their reduction.
    """
    head = checked_head("", hidden, kernel, bias, tied, soft_cap)
    call = FusedCall(
        linear_cross_entropy,
        [head],
        labels=arguments.integers("labels", labels),
        num_classes=num_classes,
        where=where,
        reduction=reduction,
        scratch_bytes=scratch_bytes,
        class_axis=class_axis,
        policy=policy,
        implementation=implementation,
        config=config,
    )
    is_smoothed = not scalars.is_neutral("label_smoothing", label_smoothing)
    (selected,) = call.summary([Selection(call.labels, None)], with_total=is_smoothed).selections
    label = Label(selected, None, call.backend.ulps)
    losses = label.cross_entropy()
    if selected.total is not None:
        mean_logit = selected.total[..., 0] * elementary.reciprocal(call.unmasked_classes())
        against_uniform = label.log_sum_exp(less=mean_logit)
        losses = _mix(losses, against_uniform, scalars.scheduled("label_smoothing", label_smoothing))
    if not scalars.is_neutral("z_loss", z_loss):
        losses += scalars.scheduled("z_loss", z_loss) * jnp.square(label.log_sum_exp())
    return call.reduced(losses)


@declares(BF16)
def distillation_loss(
    student_hidden: ArrayLike,
    student_kernel: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    beta: float = 0.0,
    temperature: ArrayLike = 1.0,
    scale_by_temperature_squared: bool = False,
    labels: ArrayLike | None = None,
    hard_weight: ArrayLike = 0.0,
    student_bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    student_tied: bool = False,
    teacher_tied: bool = False,
    student_soft_cap: float | None = None,
    teacher_soft_cap: float | None = None,
    num_classes: int | None = None,
    return_parts: bool = False,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    scratch_bytes: int | None = None,
    class_axis: MeshAxis = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> LossAndParts:
    """(1 − hard_weight)·soft + hard_weight·cross-entropy, in float32, without storing either model's logits.

    float32 inputs get true float32 unless you pass `policy=pk.BF16`. The soft part is `pk.jsd` of the two projections:
    forward KL at `beta=0`, reverse KL at 1.

    Args:
      student_hidden: `[..., H]`.
      student_kernel: `[H, V]`, or an embedding table `[V, H]` if `student_tied`.
      teacher_hidden: `[..., H']`. The teacher's hidden size may differ.
      teacher_kernel: `[H', V]`, or `[V, H']` if `teacher_tied`.
      beta: a static number from 0 to 1, as in `pk.jsd`.
      temperature: divides both models' logits in the soft part only. It may be traced and differentiated.
      scale_by_temperature_squared: whether the soft part is multiplied by T².
      labels: `[...]` integers, for the student's cross-entropy. −100 masks a token in both parts.
      hard_weight: the cross-entropy's share, from 0 to 1. It may be traced.
      student_bias: `[V]`. An entry of −inf masks its class.
      teacher_bias: the same for the teacher.
      student_tied: whether the student's kernel is `[V, H]`.
      teacher_tied: the same for the teacher.
      student_soft_cap: the student's logits become cap·tanh(logit/cap).
      teacher_soft_cap: the same for the teacher.
      num_classes: the number of real classes, if a kernel is padded beyond them.
      return_parts: whether to return `(loss, {"soft": ..., "hard": ...})`, each reduced alike. "hard" needs labels.
      where: booleans `[...]`. A False token gives 0 and no gradient, whatever it holds.
      reduction: "rows", "sum" or "row_mean" (over unmasked tokens).
      scratch_bytes: HBM in which to keep logits, at 4 bytes each, so that they need not be projected again.
      class_axis: inside `shard_map`, the mesh axis over which the classes are split.
      policy: None narrows nothing.
      implementation: "auto", "tpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The float32 loss of each token, `[...]`, or their reduction; and the parts, if they were asked for.
    """
    student = checked_head("student_", student_hidden, student_kernel, student_bias, student_tied, student_soft_cap)
    teacher = checked_head("teacher_", teacher_hidden, teacher_kernel, teacher_bias, teacher_tied, teacher_soft_cap)
    call = FusedCall(
        distillation_loss,
        [student, teacher],
        labels=labels,
        num_classes=num_classes,
        where=where,
        reduction=reduction,
        scratch_bytes=scratch_bytes,
        class_axis=class_axis,
        policy=policy,
        implementation=implementation,
        config=config,
    )
    beta = scalars.beta(beta)
    scale = scalars.inverse_temperature(temperature)
    # Kernels only see β ≤ 1/2. A larger one is the same divergence with the roles swapped.
    summary = call.summary(_of_labels(call), scale, beta=min(beta, 1 - beta), student_is_p=beta > 0.5)
    assert summary.divergence is not None
    soft = summary.divergence[..., 0]
    return _combined(call, summary, soft, scale, scale_by_temperature_squared, hard_weight, return_parts)


@declares(BF16)
def topk_distillation_loss(
    hidden: ArrayLike,
    kernel: ArrayLike,
    teacher_indices: ArrayLike,
    teacher_log_probs: ArrayLike,
    *,
    tail: Tail = "ignore",
    beta: float = 0.0,
    temperature: ArrayLike = 1.0,
    scale_by_temperature_squared: bool = False,
    labels: ArrayLike | None = None,
    hard_weight: ArrayLike = 0.0,
    bias: ArrayLike | None = None,
    tied: bool = False,
    soft_cap: float | None = None,
    num_classes: int | None = None,
    return_parts: bool = False,
    where: ArrayLike | None = None,
    reduction: Reduction = "rows",
    scratch_bytes: int | None = None,
    class_axis: MeshAxis = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> LossAndParts:
    """`distillation_loss` from a teacher stored as its top k classes. Most users want `tail="bucket"`.

    float32 inputs get true float32 unless you pass `policy=pk.BF16`.

    Args:
      hidden: the student's, `[..., H]`.
      kernel: `[H, V]`, or an embedding table `[V, H]` if `tied`.
      teacher_indices: `[..., k]` classes, in any order. The probabilities of a repeated class add up.
      teacher_log_probs: `[..., k]` log-probabilities over all classes at temperature 1, as `linear_top_k` gives. Except
        for "bucket", logits do too. An entry of −inf is padding, whatever its index.
      tail: what becomes of the other classes. "bucket" makes them one more class, for both models. "renormalize" drops
        them from both. "ignore" drops them from the teacher only, so a student that equals it still has a loss.
      beta: a static number from 0 to 1, as in `pk.jsd`. 1 needs a tail other than "ignore".
      temperature: divides both models' logits in the soft part only, the bucket's being the log of its mass. It may be
        traced and differentiated.
      scale_by_temperature_squared: whether the soft part is multiplied by T².
      labels: `[...]` integers, for the student's cross-entropy. −100 masks a token in both parts.
      hard_weight: the cross-entropy's share, from 0 to 1. It may be traced.
      bias: `[V]`. An entry of −inf masks its class.
      tied: whether the kernel is `[V, H]`.
      soft_cap: the student's logits become cap·tanh(logit/cap).
      num_classes: the number of real classes, if a kernel is padded beyond them.
      return_parts: whether to return `(loss, {"soft": ..., "hard": ...})`, each reduced alike. "hard" needs labels.
      where: booleans `[...]`. A False token gives 0 and no gradient, whatever it holds.
      reduction: "rows", "sum" or "row_mean" (over unmasked tokens).
      scratch_bytes: HBM in which to keep logits, at 4 bytes each, so that they need not be projected again.
      class_axis: inside `shard_map`, the mesh axis over which the classes are split.
      policy: None narrows nothing.
      implementation: "auto", "tpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The float32 loss of each token, `[...]`, or their reduction; and the parts, if they were asked for.
    """
    teacher = arguments.floats("teacher_log_probs", teacher_log_probs)
    k = teacher.shape[-1] if teacher.ndim else 0
    scale = scalars.inverse_temperature(temperature)
    head = checked_head("", hidden, kernel, bias, tied, soft_cap)
    call = FusedCall(
        topk_distillation_loss,
        [head],
        labels=labels,
        num_classes=num_classes,
        where=where,
        reduction=reduction,
        scratch_bytes=scratch_bytes,
        class_axis=class_axis,
        policy=policy,
        implementation=implementation,
        config=config,
    )
    if teacher.shape != (*call.shape, k) or not k:
        raise ValueError(f"teacher_log_probs: expected shape {call.shape} and then k >= 1, got {teacher.shape}")
    given = arguments.shaped("teacher_indices", arguments.integers("teacher_indices", teacher_indices), teacher.shape)
    indices = call.checked_indices("teacher_indices", given, is_used=teacher != -jnp.inf)

    beta = scalars.beta(beta)
    if arguments.one_of("tail", tail, top_k.TAILS) == "ignore" and beta == 1:
        raise ValueError(
            "tail: expected 'bucket' or 'renormalize' at beta=1, got 'ignore', whose reverse KL is infinite"
        )

    ulps = call.backend.ulps
    teacher = teacher.astype(jnp.float32)
    if call.where is not None:  # A masked token may hold anything.
        teacher = jnp.where(call.where[..., None], teacher, -jnp.log(jnp.float32(k)))
    if tail == "bucket":
        _require_log_probs(call, teacher)
    indices, teacher = top_k.merge_repeats(jnp.where(teacher == -jnp.inf, -1, jnp.maximum(indices, 0)), teacher, ulps)
    scale_of_others = scale if tail == "ignore" else None
    summary = call.summary([Selection(indices, scale_of_others), *_of_labels(call)])
    classes = top_k.classes(tail, summary.selections[0], teacher, scale_of_others, ulps)
    soft = jsd.on_one_device(*classes, beta=beta, temperature=temperature, implementation="xla")
    return _combined(call, summary, soft, scale, scale_by_temperature_squared, hard_weight, return_parts)


@declares(BF16)
def token_log_probs(
    hidden: ArrayLike,
    kernel: ArrayLike,
    tokens: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    return_entropy: bool = False,
    bias: ArrayLike | None = None,
    tied: bool = False,
    soft_cap: float | None = None,
    num_classes: int | None = None,
    where: ArrayLike | None = None,
    scratch_bytes: int | None = None,
    class_axis: MeshAxis = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> LogProbsAndEntropy:
    """Each token's log-probability under softmax((`hidden @ kernel + bias`) / temperature), without the logits.

    float32 inputs get true float32 unless you pass `policy=pk.BF16`. A token's results have the same bits alone and in
    any batch.

    Args:
      hidden: `[..., H]`.
      kernel: `[H, V]`, or an embedding table `[V, H]` if `tied`.
      tokens: `[...]` integers. −100 masks a token. Any other outside the classes raises, or gives NaN if traced.
      temperature: divides the logits, after any soft cap. It may be traced and differentiated.
      return_entropy: whether to return `(log_probs, entropy)`. The entropy is that of the same softmax, in nats.
      bias: `[V]`. An entry of −inf masks its class.
      tied: whether the kernel is `[V, H]`.
      soft_cap: logits become cap·tanh(logit/cap).
      num_classes: the number of real classes, if the kernel is padded beyond them.
      where: booleans `[...]`. A False token gives 0 and no gradient, whatever it holds.
      scratch_bytes: HBM in which to keep logits, at 4 bytes each, so that they need not be projected again.
      class_axis: inside `shard_map`, the mesh axis over which the classes are split.
      policy: None narrows nothing.
      implementation: "auto", "tpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The float32 log-probabilities, `[...]`; and the entropy, if it was asked for.
    """
    head = checked_head("", hidden, kernel, bias, tied, soft_cap)
    call = FusedCall(
        token_log_probs,
        [head],
        labels=arguments.integers("tokens", tokens),
        labels_name="tokens",
        num_classes=num_classes,
        where=where,
        scratch_bytes=scratch_bytes,
        class_axis=class_axis,
        policy=policy,
        implementation=implementation,
        config=config,
    )
    # XLA would fold a constant temperature into other arithmetic, and round that differently.
    scale = lax.optimization_barrier(scalars.inverse_temperature(temperature))
    with_entropy = arguments.flag("return_entropy", return_entropy)
    (selected,) = call.summary([Selection(call.labels, scale)], is_invariant=True, with_moment=with_entropy).selections
    return jax.tree.map(call.reduced, log_probs_and_entropy(selected, scale, call.backend.ulps))


@declares(BF16)
def linear_top_k(
    hidden: ArrayLike,
    kernel: ArrayLike,
    k: int,
    *,
    temperature: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    tied: bool = False,
    soft_cap: float | None = None,
    num_classes: int | None = None,
    where: ArrayLike | None = None,
    class_axis: MeshAxis = None,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: FusedLossConfig | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The k likeliest classes of softmax((`hidden @ kernel + bias`) / temperature), without the logits.

    float32 inputs get true float32 unless you pass `policy=pk.BF16`.

    Args:
      hidden: `[..., H]`.
      kernel: `[H, V]`, or an embedding table `[V, H]` if `tied`.
      k: a static number of classes, at most 1,024.
      temperature: divides the logits, after any soft cap. It may be traced and differentiated.
      bias: `[V]`. An entry of −inf masks its class.
      tied: whether the kernel is `[V, H]`.
      soft_cap: logits become cap·tanh(logit/cap).
      num_classes: the number of real classes, if the kernel is padded beyond them.
      where: booleans `[...]`. A False token gives only padding and no gradient, whatever it holds.
      class_axis: inside `shard_map`, the mesh axis over which the classes are split.
      policy: None narrows nothing.
      implementation: "auto", "tpu", "interpret" or "xla".
      config: tile sizes; None picks them.

    Returns:
      The int32 classes, `[..., k]`, likeliest first and among equals lowest first; and their float32 log-probabilities
      over all classes, which have a gradient. If fewer than k classes are unmasked, the rest is padding: −1 and −inf.
    """
    head = checked_head("", hidden, kernel, bias, tied, soft_cap)
    call = FusedCall(
        linear_top_k,
        [head],
        labels=None,
        num_classes=num_classes,
        where=where,
        scratch_bytes=None,
        class_axis=class_axis,
        policy=policy,
        implementation=implementation,
        config=config,
    )
    k = arguments.integer("k", k, 1, min(call.classes, top_k.MOST_CLASSES))
    scale = scalars.inverse_temperature(temperature)
    (best,) = call.summary([Selection(None, scale)], top_k=k).selections
    assert best.indices is not None
    is_padding = best.logits == -jnp.inf
    if call.where is not None:
        is_padding |= ~call.where[..., None]
    shifted = jnp.where(is_padding, 0, best.logits - best.others.top)
    log_probs = (shifted if scale is None else shifted * scale) - log_sum_of_others(best, call.backend.ulps)
    return jnp.where(is_padding | jnp.isnan(best.logits), -1, best.indices), jnp.where(is_padding, -jnp.inf, log_probs)


def unused_hard_weight(value: ArrayLike) -> jax.Array:
    """0. Any other value raises, or becomes NaN if traced."""
    return arguments.scalar("hard_weight", value, "0, since there are no labels", lambda x: x == 0)


def _require_log_probs(call: FusedCall, teacher: jax.Array) -> None:
    """Logits have no tail, and would pass in silence for a top k that holds all the mass."""
    mass = jnp.exp(lax.stop_gradient(teacher)).sum(-1)
    is_wrong = mass > top_k.MOST_MASS
    if not isinstance(is_wrong, jax.core.Tracer) and is_wrong.any():
        raise ValueError(
            f"teacher_log_probs: expected log-probabilities over all classes with tail='bucket', got a token whose "
            f"probabilities sum to {mass.max():.3g}. For logits, use tail='renormalize'."
        )
    call.spoil(is_wrong)


def _of_labels(call: FusedCall) -> list[Selection]:
    """What the student's cross-entropy needs, if there are labels."""
    return [] if call.labels is None else [Selection(call.labels, None)]


def _mix(a: jax.Array, b: jax.Array, share: jax.Array) -> jax.Array:
    """(1 − share)·a + share·b, where an infinite part of weight 0 counts as 0."""

    def weighted(x: jax.Array, weight: jax.Array) -> jax.Array:
        return weight * jnp.where(jnp.isinf(x) & (weight == 0), 0, x)

    return weighted(a, 1 - share) + weighted(b, share)


def _combined(
    call: FusedCall,
    summary: Summary,
    soft: jax.Array,
    scale: jax.Array | None,
    squared: bool,
    hard_weight: ArrayLike,
    return_parts: bool,
) -> LossAndParts:
    """The soft loss mixed with the student's cross-entropy, and reduced. `scale` is 1/T."""
    if arguments.flag("scale_by_temperature_squared", squared) and scale is not None:
        finite = jnp.where(soft == jnp.inf, 0, soft)  # The slope of inf·T² would be NaN.
        soft = jnp.where(soft == jnp.inf, soft, finite * jnp.square(elementary.reciprocal(scale)))
    parts = {"soft": soft}
    losses = soft
    if call.labels is not None:
        parts["hard"] = Label(summary.selections[-1], None, call.backend.ulps).cross_entropy()
        losses = _mix(soft, parts["hard"], scalars.scheduled("hard_weight", hard_weight))
    elif not scalars.is_neutral("hard_weight", hard_weight):
        losses *= 1 + lax.stop_gradient(unused_hard_weight(hard_weight))
    loss = call.reduced(losses)
    return (loss, jax.tree.map(call.reduced, parts)) if arguments.flag("return_parts", return_parts) else loss
