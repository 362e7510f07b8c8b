"""From a router's logits to each token's experts and their weights. All of it is float32."""

import dataclasses
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.core import arguments
from pallas_kernels.core.meshes import AxisNames

Scores = Literal["softmax", "sigmoid"]
_LEAST_SUM = 1e-20  # Sigmoids can all be 0.


class Routing(NamedTuple):
    """What the router of a `MixtureOfExperts` decided.

    Attributes:
      logits: float32 `[..., experts]`, as a z-loss needs them. They have a gradient.
      choices: `[..., top_k]`, each token's experts.
      weights: `[..., top_k]`, what their outputs were multiplied by.
      load: `[experts]`, how many unmasked tokens chose each, on all devices.
    """

    logits: jax.Array
    choices: jax.Array
    weights: jax.Array
    load: jax.Array


@dataclasses.dataclass(frozen=True)
class Router:
    """The options of `MixtureOfExperts` that have these names."""

    top_k: int
    scores: Scores
    normalize: bool
    routing_scale: float
    num_groups: int
    top_groups: int

    def check(self, num_experts: int) -> None:
        arguments.one_of("scores", self.scores, get_args(Scores))
        if num_experts % arguments.integer("num_groups", self.num_groups, 1):
            raise ValueError(f"num_groups: expected a divisor of the {num_experts} experts, got {self.num_groups}")
        most = num_experts // self.num_groups * arguments.integer("top_groups", self.top_groups, 1, self.num_groups)
        if not 1 <= self.top_k <= most:
            raise ValueError(f"top_k: expected 1 to the {most} experts that a token may choose among, got {self.top_k}")

    def __call__(
        self,
        logits: Float[Array, "... E"],
        selection_bias: Float[Array, " E"] | None,
        is_kept: Bool[Array, "... 1"],
        token_axes: AxisNames,
    ) -> tuple[Routing, Float[Array, ""]]:
        """The routing and the load-balancing loss, for tokens that those mesh axes split."""
        experts = jnp.arange(logits.shape[-1], dtype=jnp.int32)
        scores = jax.nn.softmax(logits) if self.scores == "softmax" else jax.nn.sigmoid(logits)
        merits = lax.stop_gradient(scores if selection_bias is None else scores + selection_bias)
        _, choices = lax.top_k(self._in_the_best_groups(merits), self.top_k)
        is_chosen = choices[..., None] == experts
        weights = jnp.where(is_chosen, scores[..., None, :], 0).sum(-1)  # Its gradient needs no scatter.
        if self.normalize:
            weights = _normalized(weights)

        token_dimensions = tuple(range(logits.ndim - 1))
        load = (is_chosen.any(-2) & is_kept).sum(token_dimensions, dtype=jnp.int32)
        shares = scores if self.scores == "softmax" else _normalized(scores)
        load, share_sums = lax.psum((load, jnp.where(is_kept, shares, 0).sum(token_dimensions)), token_axes)
        return Routing(logits, choices, weights * self.routing_scale, load), self._balance_loss(load, share_sums)

    def _in_the_best_groups(self, merits: Float[Array, "... E"]) -> Float[Array, "... E"]:
        """With −inf for the experts of all other groups."""
        if self.top_groups == self.num_groups:
            return merits
        by_group = merits.reshape(*merits.shape[:-1], self.num_groups, merits.shape[-1] // self.num_groups)
        two_best, _ = lax.top_k(by_group, min(2, by_group.shape[-1]))
        _, best_groups = lax.top_k(two_best.sum(-1), self.top_groups)
        is_allowed = (best_groups[..., None] == jnp.arange(self.num_groups)).any(-2)
        return jnp.where(is_allowed[..., None], by_group, -jnp.inf).reshape(merits.shape)

    def _balance_loss(self, load: Int[Array, " E"], share_sums: Float[Array, " E"]) -> Float[Array, ""]:
        """E · Σ (an expert's share of the choices) · (its mean share of a token's scores).

        That is the Switch Transformer's loss, which is 1 when the load is even.
        """
        num_choices = jnp.maximum(load.sum(), 1).astype(jnp.float32)
        # There are num_choices / top_k tokens to take the mean over.
        return len(load) * self.top_k * (load / num_choices * share_sums / num_choices).sum()


def _normalized(scores: jax.Array) -> jax.Array:
    return scores / jnp.maximum(scores.sum(-1, keepdims=True), _LEAST_SUM)
