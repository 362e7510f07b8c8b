"""The mixture of experts as a pure function of one device's tokens and weights: the router, and then `pk.moe`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from pallas_kernels.core import arguments
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.op import resolve_policy, standard_promotion
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.precision import FP32, PrecisionPolicy
from pallas_kernels.core.signature import Argument, Kind, Signature
from pallas_kernels.core.types import Keywords
from pallas_kernels.nnx.routing import Router, Routing
from pallas_kernels.ops.grouped.api import matmul
from pallas_kernels.ops.moe import api, sharded
from pallas_kernels.ops.moe.plan import GatedActivation, Split

# Apart from x and where, these are the layer's variables.
SIGNATURE = Signature(
    arguments={
        "x": Argument(Kind.OPERAND, "*tokens D"),
        "where": Argument(Kind.MASK, "*tokens"),
        "router": Argument(Kind.OPERAND, "D all_experts", is_weight=True),
        "router_bias": Argument(Kind.FLOATS, "all_experts"),
        "selection_bias": Argument(Kind.FLOATS, "all_experts"),
        **sharded.MATRICES,
        "shared_gate": Argument(Kind.OPERAND, "one D shared_F", is_weight=True),
        "shared_up": Argument(Kind.OPERAND, "one D shared_F", is_weight=True),
        "shared_down": Argument(Kind.OPERAND, "one shared_F D", is_weight=True),
    },
    output_axes="*tokens D",
    mesh_keywords=sharded.MESH_KEYWORDS
    | {"tensor_axis": sharded.MESH_KEYWORDS["tensor_axis"]._replace(splits=("F", "shared_F"))},
)
Outputs = tuple[Float[Array, "... D"], Float[Array, ""], Routing]  # The second is the load-balancing loss.


@dataclasses.dataclass(frozen=True)
class Mixture:
    """What is static in a `MixtureOfExperts`.

    Attributes:
      router: how experts are chosen. Its product is always FP32.
      gated_activation: as for `pk.moe`, like the next three.
      split: how the routed experts are split between devices.
      shared_split: how the shared one is.
    """

    router: Router
    gated_activation: GatedActivation
    save_activations: bool
    policy: PrecisionPolicy | None
    implementation: Implementation
    split: Split = dataclasses.field(default_factory=Split)
    shared_split: Split = dataclasses.field(default_factory=Split)

    def on_mesh(self, partition: Partition, given: Keywords) -> Outputs:
        shared_split = Split(partition.batch_axes(), features=partition.axes("shared_F"))
        local = dataclasses.replace(self, split=sharded.split_of(partition), shared_split=shared_split)
        per_token = "*tokens any"
        return partition.map(local, given, (per_token, "", Routing(per_token, per_token, per_token, "")))  # type: ignore[arg-type]

    @standard_promotion
    def __call__(
        self,
        x: Float[Array, "... D"],
        where: ArrayLike | None,
        router: Float[Array, "D E"],
        router_bias: Float[Array, " E"] | None,
        selection_bias: Float[Array, " E"] | None,
        shared_gate: Float[Array, "1 D F"] | None,
        shared_up: Float[Array, "1 D F"] | None,
        shared_down: Float[Array, "1 F D"] | None,
        **routed: jax.Array,
    ) -> Outputs:
        """Runs the layer on one device. `routed` has the matrices and the biases of its own experts."""
        x = arguments.floats("x", x)
        where = None if where is None else arguments.mask("where", where, x.shape[:-1])
        is_kept = jnp.ones_like(x[..., :1], bool) if where is None else where[..., None]
        tokens = x if where is None else jnp.where(is_kept, x, 0)
        logits = matmul.on_one_device(tokens, router, bias=router_bias, policy=FP32, implementation=self.implementation)
        routing, balance_loss = self.router(logits, selection_bias, is_kept, self.split.tokens)

        policy = self.policy and resolve_policy(api.moe, self.policy).with_output(x.dtype)
        experts = functools.partial(
            api.moe_shard,
            x,
            gated_activation=self.gated_activation,
            where=where,
            save_activations=self.save_activations,
            policy=policy,
            implementation=self.implementation,
        )
        out = experts(routing.choices, routing.weights, **routed, split=self.split)  # type: ignore[arg-type]
        if shared_gate is not None and shared_up is not None and shared_down is not None:
            first = routing.choices[..., :1]
            only_choice, weight = jnp.zeros_like(first), jnp.ones_like(first, jnp.float32)
            out += experts(only_choice, weight, shared_gate, shared_up, shared_down, split=self.shared_split)
        return out.astype(x.dtype), balance_loss, routing
