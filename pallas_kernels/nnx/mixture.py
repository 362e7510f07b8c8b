"""The mixture of experts as a pure function of one device's tokens and weights.

1. Route: each token picks its `top_k` experts.
2. Dispatch: each token is copied once for each choice, and the copies are sorted by expert.
3. Three grouped products compute down(activation(gate(x)) · up(x)) for all the copies.
4. Combine: the results are put back in order, and each token takes the weighted sum of its own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.core import arguments, gathered, vma
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.meshes import AxisNames
from pallas_kernels.core.op import standard_promotion
from pallas_kernels.core.precision import FP32, PrecisionPolicy
from pallas_kernels.core.signature import Argument, Kind, MeshKeyword, Signature
from pallas_kernels.ops.grouped.api import grouped_dense, matmul, resolved_policy

SIGNATURE = Signature(
    arguments={
        "x": Argument(Kind.OPERAND, "*tokens D"),
        "where": Argument(Kind.MASK, "*tokens"),
        "router": Argument(Kind.OPERAND, "D all_experts", is_weight=True),
        "gate": Argument(Kind.OPERAND, "experts D F", is_weight=True),
        "up": Argument(Kind.OPERAND, "experts D F", is_weight=True),
        "down": Argument(Kind.OPERAND, "experts F D", is_weight=True),
    },
    output_axes="*tokens D",
    mesh_keywords={
        "row_axis": MeshKeyword(("tokens",), "batch_axis"),
        "sequence_axis": MeshKeyword(("sequence",), "sequence_axis"),
        "expert_axis": MeshKeyword(("experts",), "expert_axis"),
        "tensor_axis": MeshKeyword(("F",), "tensor_axis"),
    },
)


class _Routing(NamedTuple):
    """The router's decisions, for T tokens and E experts."""

    probabilities: Float[Array, "T E"]
    weights: Float[Array, "T top_k"]  # What each chosen expert's output is multiplied by.
    choices: Int[Array, " T*top_k"]  # The chosen experts, token by token. A masked token's are E.
    group_sizes: Int[Array, " E"]  # How often each expert was chosen.


@dataclasses.dataclass(frozen=True)
class Mixture:
    """What is static in a `MixtureOfExperts`, and how a call is split.

    Attributes:
      top_k: how many experts each token goes to.
      activation: is applied to the gate's output.
      normalize: whether the chosen experts' probabilities are scaled to sum to 1.
      policy: that of the experts' products. The router's is always FP32.
      implementation: that of every product.
      token_axes: the mesh axes that split the tokens.
      expert_axis: those that split the experts.
      tensor_axis: those that split the experts' hidden features.
    """

    top_k: int
    activation: Callable[[jax.Array], jax.Array]
    normalize: bool
    policy: PrecisionPolicy | None
    implementation: Implementation
    token_axes: AxisNames = ()
    expert_axis: AxisNames = ()
    tensor_axis: AxisNames = ()

    @standard_promotion
    def __call__(
        self,
        x: Float[Array, "... D"],
        where: ArrayLike | None,
        router: Float[Array, "D E"],
        gate: Float[Array, "G D F"],
        up: Float[Array, "G D F"],
        down: Float[Array, "G F D"],
    ) -> tuple[Float[Array, "... D"], Float[Array, ""]]:
        """Runs the layer on one device, which holds G of the E experts.

        Args:
          x: the tokens.
          where: booleans with the leading axes of `x`. A token where it is False goes to no expert, and gives 0.
          router: the weights that score every expert.
          gate: the weights whose product goes through the activation.
          up: the weights whose product multiplies that.
          down: the weights that take the result back to D features.

        Returns:
          The output, like `x`, and the load-balancing loss.
        """
        tokens = arguments.floats("x", x).reshape(-1, x.shape[-1]).astype(jnp.float32)
        if where is None:
            is_kept = jnp.ones_like(tokens[:, :1], bool)
        else:
            is_kept = arguments.mask("where", where, x.shape[:-1]).reshape(-1, 1)
        tokens = jnp.where(is_kept, tokens, 0)

        routing = self._route(tokens, is_kept, router)
        policy = resolved_policy(grouped_dense, self.policy, x, gate)
        expert_outputs = self._run_experts(tokens, routing, policy, gate, up, down)
        out = (expert_outputs * routing.weights[..., None]).sum(1)
        out = lax.psum(out, self.expert_axis + self.tensor_axis)
        return out.astype(x.dtype).reshape(x.shape), self._balance_loss(routing, is_kept)

    def _route(self, tokens: Float[Array, "T D"], is_kept: Bool[Array, "T 1"], router: Float[Array, "D E"]) -> _Routing:
        num_experts = router.shape[1]
        logits = matmul(tokens, router, policy=FP32, implementation=self.implementation)
        probabilities = jax.nn.softmax(logits)
        weights, choices = lax.top_k(probabilities, self.top_k)
        if self.normalize:
            weights = weights / weights.sum(1, keepdims=True)
        choices = jnp.where(is_kept, choices, num_experts).ravel()  # Masked tokens sort last, into the unused rows.
        group_sizes = (choices[:, None] == jnp.arange(num_experts)).sum(0, dtype=jnp.int32)
        return _Routing(probabilities, weights, choices, group_sizes)

    def _run_experts(
        self,
        tokens: Float[Array, "T D"],
        routing: _Routing,
        policy: PrecisionPolicy,
        gate: Float[Array, "G D F"],
        up: Float[Array, "G D F"],
        down: Float[Array, "G F D"],
    ) -> Float[Array, "T top_k D"]:
        """Each token's output from each of its experts, in float32. Experts on other devices give 0."""
        group_offset = lax.axis_index(self.expert_axis) * len(gate) if self.expert_axis else None
        dense = functools.partial(
            grouped_dense,
            group_sizes=routing.group_sizes,
            group_offset=group_offset,
            implementation=self.implementation,
        )
        operand_dtype = jnp.bfloat16 if policy.operand_dtype == jnp.bfloat16 else jnp.float32
        gate, up, down = (gathered.narrowed(x, policy) for x in (gate, up, down))

        # Copies are made, between devices and between experts, in float32, so their gradients are summed in it.
        tokens = vma.vary_over(tokens, vma.varying_axes(gate))
        copies = jnp.repeat(tokens, self.top_k, 0).astype(operand_dtype)
        by_expert = jnp.argsort(routing.choices)
        rows = copies.at[by_expert].get(unique_indices=True)

        gate_out = dense(rows, gate, policy=policy).astype(jnp.float32)
        up_out = dense(rows, up, policy=policy).astype(jnp.float32)
        hidden = (self.activation(gate_out) * up_out).astype(operand_dtype)
        out = dense(hidden, down, policy=policy.with_output(jnp.float32))

        by_token = jnp.argsort(by_expert)
        return out.at[by_token].get(unique_indices=True).reshape(len(tokens), self.top_k, out.shape[1])

    def _balance_loss(self, routing: _Routing, is_kept: Bool[Array, "T 1"]) -> Float[Array, ""]:
        """E · Σ (an expert's share of the choices) · (its mean probability), over all devices' tokens.

        That is the Switch Transformer's loss, which is 1 when the load is even.
        """
        num_experts = len(routing.group_sizes)
        probability_sums = jnp.where(is_kept, routing.probabilities, 0).sum(0)
        counts, probability_sums = lax.psum((routing.group_sizes, probability_sums), self.token_axes)
        num_choices = jnp.maximum(counts.sum(), 1).astype(jnp.float32)
        shares = counts / num_choices
        # There are num_choices / top_k tokens to take the mean over.
        return num_experts * self.top_k * (shares * probability_sums / num_choices).sum()
