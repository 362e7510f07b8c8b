"""The fused losses beside tokamax and the plain formula, whole and in chunks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import PyTree

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.pallas import tiling

from . import peers, tokamax_kernels
from .cases import Case, Contender, Variants, label, ours, peer
from .models import Model

_PER_TOKEN = {"hidden", "student_hidden", "teacher_hidden", "labels", "tokens", "teacher_indices", "teacher_log_probs"}


def _logits(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.dot(hidden, kernel, preferred_element_type=jnp.float32)


def cross_entropy(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.losses.softmax_cross_entropy_with_integer_labels(_logits(hidden, kernel), labels)


def distillation(
    student_hidden: Any,
    student_kernel: Any,
    teacher_hidden: Any,
    teacher_kernel: Any,
    temperature: Any,
    beta: float = 0,
) -> jax.Array:
    logits = _logits(student_hidden, student_kernel), _logits(teacher_hidden, teacher_kernel)
    return (peers.optax_jsd if beta else peers.optax_kl_div_with_logits)(*logits, temperature)


def token_log_probs(hidden: jax.Array, kernel: jax.Array, tokens: jax.Array, temperature: jax.Array) -> jax.Array:
    return -optax.losses.softmax_cross_entropy_with_integer_labels(_logits(hidden, kernel) / temperature, tokens)


def top_k(hidden: jax.Array, kernel: jax.Array, k: int, temperature: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = _logits(hidden, kernel) / temperature
    largest, indices = lax.top_k(logits, k)
    return indices, largest - jax.nn.logsumexp(logits, -1, keepdims=True)


def top_k_distillation(
    hidden: jax.Array,
    kernel: jax.Array,
    teacher_indices: jax.Array,
    teacher_log_probs: jax.Array,
    temperature: jax.Array,
) -> jax.Array:
    log_q = jnp.take_along_axis(jax.nn.log_softmax(_logits(hidden, kernel) / temperature), teacher_indices, -1)
    return optax.losses.kl_divergence_with_log_targets(log_q, jax.nn.log_softmax(teacher_log_probs / temperature))


def chunked(loss: Any, tokens: int, /, **inputs: Any) -> PyTree:
    """`lax.map` with remat over chunks of tokens."""
    rows = {name: inputs[name].reshape(-1, tokens, *inputs[name].shape[1:]) for name in _PER_TOKEN & inputs.keys()}
    results = lax.map(jax.checkpoint(lambda rows: loss(**inputs | rows)), rows)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)


def _peers(loss: Any) -> tuple[Contender, ...]:
    return Contender("chunked", {str(n): functools.partial(chunked, loss, n) for n in (128, 512)}), peer("plain", loss)


def _tokamax(shape: Shape) -> Contender:
    def run(loss: Callable[..., jax.Array], hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
        return loss(hidden, kernel, labels)

    def variants(chip: Chip) -> Variants:
        tokens, size, classes = shape
        choices = tokamax_kernels.cross_entropy_tiles(tokens, size, classes, chip.name, chip.vmem_budget)
        losses = {", ".join(map(label, x)): tokamax_kernels.cross_entropy(x, chip.vmem_budget) for x in choices}
        return {name: functools.partial(run, loss) for name, loss in losses.items()}

    return Contender("tokamax", variants, platforms=("tpu",))


def cross_entropy_case(shape: Shape, note: str = "", cpu_sized: bool = False) -> Case:
    spec = KERNELS["linear_cross_entropy"]
    kernels = [_tokamax(shape)] if tokamax_kernels.is_installed() else []
    return Case(spec, shape, "bfloat16", (ours(spec), *kernels, *_peers(cross_entropy)), note, cpu_sized=cpu_sized)


def distillation_case(shape: Shape, beta: float, note: str = "", cpu_sized: bool = False) -> Case:
    spec = KERNELS["distillation_loss"]
    note = f"{'JSD' if beta else 'KL'} {note}"
    contenders = ours(spec), *_peers(distillation)
    return Case(spec, shape, "bfloat16", contenders, note, lambda inputs: inputs | {"beta": beta}, cpu_sized)


def _post_training(shape: Shape, k: int, note: str = "", cpu_sized: bool = False) -> Iterator[Case]:
    plain = {"token_log_probs": token_log_probs, "linear_top_k": top_k, "topk_distillation_loss": top_k_distillation}
    for name, function in plain.items():
        spec = KERNELS[name]
        own_shape = (*shape, k) if "k" in spec.axes else shape
        yield Case(spec, own_shape, "bfloat16", (ours(spec), *_peers(function)), note, cpu_sized=cpu_sized)


def _fewer_products(shape: Shape, note: str) -> Iterator[Case]:
    """The ways to make a cross-entropy step cheaper. The peers have no use for the last two."""
    usual = cross_entropy_case(shape)
    spec, (tokens, _, classes) = usual.spec, shape
    yield dataclasses.replace(usual, note=f"{note}, frozen kernel", frozen=("kernel",))

    is_answer = np.random.default_rng(0).permutation(tokens) < tokens // 4
    options: dict[str, Keywords] = {
        "scratch": {"scratch_bytes": 5 * tokens * classes},
        "3/4 masked": {"where": is_answer},
    }
    for name, own in options.items():
        yield dataclasses.replace(usual, note=f"{note}, {name}", contenders=(ours(spec, **own), *usual.contenders[1:]))


def for_model(model: Model) -> Iterator[Case]:
    """In distillation the model teaches a student of half its hidden size."""
    yield cross_entropy_case((model.tokens, model.hidden, model.vocabulary), model.name)
    student = tiling.round_up(model.hidden // 2, tiling.LANES)
    for beta in (0.0, 0.5):
        yield distillation_case((model.tokens, student, model.hidden, model.vocabulary), beta, model.name)
    yield from _post_training((model.tokens, model.hidden, model.vocabulary), 64, model.name)


def other_cases() -> Iterator[Case]:
    yield from _fewer_products((4096, 4096, 128256), "Llama 3 8B")
    yield from _post_training((1024, 256, 32000), 64, cpu_sized=True)
    yield cross_entropy_case((1024, 256, 32000), cpu_sized=True)
    for beta in (0.0, 0.5):
        yield distillation_case((1024, 256, 512, 32000), beta, cpu_sized=True)
