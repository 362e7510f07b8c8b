"""The fused losses beside tokamax and the plain formula, whole and in chunks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import Shape
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.pallas import tiling

from . import peers, tokamax_kernels
from .cases import Case, Contender, Variants, label, ours, peer
from .models import Model

_PER_TOKEN = {"hidden", "student_hidden", "teacher_hidden", "labels"}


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


def chunked(loss: Any, tokens: int, /, **inputs: Any) -> jax.Array:
    """`lax.map` with remat over chunks of tokens."""
    rows = {name: inputs[name].reshape(-1, tokens, *inputs[name].shape[1:]) for name in _PER_TOKEN & inputs.keys()}
    return lax.map(jax.checkpoint(lambda rows: loss(**inputs | rows)), rows).ravel()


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


def for_model(model: Model) -> Iterator[Case]:
    """In distillation the model teaches a student of half its hidden size."""
    yield cross_entropy_case((model.tokens, model.hidden, model.vocabulary), model.name)
    student = tiling.round_up(model.hidden // 2, tiling.LANES)
    for beta in (0.0, 0.5):
        yield distillation_case((model.tokens, student, model.hidden, model.vocabulary), beta, model.name)


def other_cases() -> Iterator[Case]:
    yield cross_entropy_case((1024, 256, 32000), cpu_sized=True)
    for beta in (0.0, 0.5):
        yield distillation_case((1024, 256, 512, 32000), beta, cpu_sized=True)
