"""On-policy distillation: the student samples, and learns from the teacher's opinion of its own tokens."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from examples.kernels import Kernels
from examples.llama import Llama


class Step(NamedTuple):
    """What one step of training found.

    Attributes:
      kl: KL(student ‖ teacher), averaged over the sampled positions.
      mismatch: the trainer's log-probability of each sampled token, less the sampler's.
    """

    kl: float
    mismatch: np.ndarray


def hidden_states(kernels: Kernels, model: Llama, tokens: Int[Array, "B T"]) -> Float[Array, "B T features"]:
    """Of whole sequences, as training takes them."""
    return model(tokens, 0, tokens.shape[1], kernels.dense, lambda _, q, k, v, __: (kernels.attend(q, k, v), None))[0]


@functools.partial(jax.jit, static_argnums=(0, 4))
def sample(
    kernels: Kernels, model: Llama, key: jax.Array, prompts: Int[Array, "B P"], count: int
) -> tuple[Int[Array, "B count"], Float[Array, "B count"]]:
    """`count` more tokens, one at a time through a cache, and their log-probabilities."""
    batch, prompt_length = prompts.shape
    length = prompt_length + count

    def run(tokens: jax.Array, start: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        attend = functools.partial(kernels.attend_cached, start)
        hidden, cache = model(tokens, start, length, kernels.dense, attend, cache)
        return hidden[:, -1], cache

    def one_token(carry: tuple[jax.Array, Any], position: jax.Array) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        hidden, cache = carry
        logits = jnp.einsum("bf,cf->bc", hidden, model.embedding, precision="highest")
        token = jax.random.categorical(jax.random.fold_in(key, position), logits)
        return run(token[:, None], position, cache), (token, hidden)

    prefilled = run(prompts, jnp.int32(0), kernels.empty_cache(model, batch, length))
    outputs: tuple[jax.Array, jax.Array] = lax.scan(one_token, prefilled, jnp.arange(prompt_length, length))[1]
    tokens, hidden = outputs
    return tokens.T, kernels.log_probs(hidden, model.embedding, tokens).T


def train(
    kernels: Kernels, student: Llama, teacher: Llama, prompts: np.ndarray, count: int, steps: int, rate: float
) -> Iterator[Step]:
    """Trains the student's layers on `count` tokens after each batch of `prompts` [batches, B, P] in turn."""
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))

    @jax.jit
    def update(student: Llama, state: Any, teacher: Llama, prompts: jax.Array, sampled: jax.Array) -> Any:
        inputs = jnp.concatenate([prompts, sampled[:, :-1]], axis=1)
        target = hidden_states(kernels, teacher, inputs)[:, -count:]

        def loss(layers: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
            hidden = hidden_states(kernels, dataclasses.replace(student, layers=layers), inputs)[:, -count:]
            log_probs = kernels.log_probs(hidden, student.embedding, sampled)
            return kernels.reverse_kl(hidden, target, student.embedding), log_probs

        (kl, log_probs), gradients = jax.value_and_grad(loss, has_aux=True)(student.layers)
        updates, state = optimizer.update(gradients, state)
        return dataclasses.replace(student, layers=optax.apply_updates(student.layers, updates)), state, kl, log_probs

    state = optimizer.init(student.layers)
    for step in range(steps):
        batch = prompts[step % len(prompts)]
        sampled, sampler_log_probs = sample(kernels, student, jax.random.key(step), batch, count)
        student, state, kl, log_probs = update(student, state, teacher, batch, sampled)
        yield Step(float(kl), np.asarray(log_probs - sampler_log_probs))
