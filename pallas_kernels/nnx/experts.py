"""Expert layers."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels.core import arguments, meshes, splitting
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.meshes import Axis
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.precision import BF16, PrecisionPolicy
from pallas_kernels.core.signature import Signature
from pallas_kernels.core.types import Keywords
from pallas_kernels.nnx import mixture
from pallas_kernels.nnx.mixture import Mixture
from pallas_kernels.nnx.routing import Router, Scores
from pallas_kernels.ops.grouped import sharded
from pallas_kernels.ops.grouped.api import grouped_dense
from pallas_kernels.ops.moe.plan import GatedActivation, snapshot
from pallas_kernels.ops.registry import KERNELS

Initializer = Callable[..., Any]
_EXPERT_INIT = nnx.initializers.lecun_normal(batch_axis=0)
_ROUTER_INIT = nnx.initializers.normal(0.02)


def _annotated(init: Initializer, *axes: Axis) -> Initializer:
    """`init` with the layer's mesh axes. Its own annotation stays on the dimensions that the layer leaves whole."""
    if not any(axes):
        return init
    taken = set(jax.tree.leaves(axes))

    def annotated(*args: Any) -> Any:
        value = init(*args)
        if not isinstance(value, nnx.VariableMetadata):
            value = nnx.VariableMetadata(value)
        own = itertools.chain(value.metadata.get("out_sharding") or (), itertools.repeat(None))
        free = (axis if taken.isdisjoint(jax.tree.leaves(axis)) else None for axis in own)
        merged = tuple(axis or fallback for axis, fallback in zip(axes, free, strict=False))
        return dataclasses.replace(value, metadata={"mesh": None, **value.metadata, "out_sharding": merged})

    return annotated


def _whole_first_axis(init: Initializer) -> Initializer:
    """`init` without any annotation of its own on the experts' axis, for a lone expert."""

    def unsplit(*args: Any) -> Any:
        value = init(*args)
        if not isinstance(value, nnx.VariableMetadata) or not value.metadata.get("out_sharding"):
            return value
        _, *others = value.metadata["out_sharding"]
        return dataclasses.replace(value, metadata={**value.metadata, "out_sharding": (None, *others)})

    return unsplit


def _partition(layer: nnx.Module, signature: Signature, given: Keywords) -> Partition | None:
    """How to split a layer's call, if it is on a mesh. Its attributes name the signature's mesh keywords."""
    named = {keyword: getattr(layer, keyword) for keyword in signature.mesh_keywords}
    mesh = splitting.required_mesh(given) if any(named.values()) else meshes.find(given)
    if mesh is None or not (meshes.free_axes(mesh) or any(named.values())):
        return None
    # On automatic axes, only its annotation shows that a parameter is sharded for FSDP.
    parameters = {name: x for name in given if isinstance(x := getattr(layer, name, None), nnx.Param)}
    annotations = {name: x.get_metadata().get("out_sharding") or () for name, x in parameters.items()}
    return splitting.choose(signature, given, mesh, named, annotations)


class GroupedDense(nnx.Module):
    """`pk.grouped_dense` with its own `kernel` [groups, in, out] and `bias` [groups, out].

    On a mesh it is split as the plain op is. If any mesh axis is named here, the parameters are also created sharded.

    Args:
      in_features: the size of an input row.
      out_features: the size of an output row.
      num_groups: how many weight matrices there are.
      use_bias: whether each group has a bias.
      policy: by default the float32 weights are multiplied in bfloat16. None narrows nothing.
      implementation: as for `pk.grouped_dense`.
      param_dtype: the dtype in which the weights are stored.
      kernel_init: initialises the kernel. It may carry annotations from `nnx.with_partitioning`.
      bias_init: initialises the bias.
      row_axis: the mesh axis that splits the rows, as in `sharding.grouped_dense`.
      expert_axis: the one that splits the groups.
      contraction_axis: the one that splits `in_features`.
      column_axis: the one that splits `out_features`.
      rngs: for the initializers.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_groups: int,
        *,
        use_bias: bool = True,
        policy: PrecisionPolicy | None = BF16,
        implementation: Implementation = "auto",
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _EXPERT_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        row_axis: Axis = None,
        expert_axis: Axis = None,
        contraction_axis: Axis = None,
        column_axis: Axis = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.policy = policy
        self.implementation = implementation
        self.row_axis = row_axis
        self.expert_axis = expert_axis
        self.contraction_axis = contraction_axis
        self.column_axis = column_axis
        kernel_init = _annotated(kernel_init, expert_axis, contraction_axis, column_axis)
        self.kernel = nnx.Param(kernel_init(rngs.params(), (num_groups, in_features, out_features), param_dtype))
        bias_init = _annotated(bias_init, expert_axis, column_axis)
        self.bias = nnx.Param(bias_init(rngs.params(), (num_groups, out_features), param_dtype)) if use_bias else None

    def __call__(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        """Multiplies the rows of `x` [rows, in], sorted by group, by their group's weights."""
        given: Keywords = {
            "x": x,
            "kernel": self.kernel[...],
            "group_sizes": group_sizes,
            "bias": None if self.bias is None else self.bias[...],
            "policy": self.policy,
            "implementation": self.implementation,
        }
        split = _partition(self, KERNELS["grouped_dense"].signature, given)
        return grouped_dense(**given) if split is None else sharded.grouped_dense(split, given)


class SelectionBias(nnx.Variable):
    """What is added to each expert's score to choose experts. It is not a `Param`, so no optimiser sees it."""


class MixtureOfExperts(nnx.Module):
    """A dropless top-k mixture of gated experts: a router, and then `pk.moe`.

    The router is float32 and batch-invariant, so a token's experts never depend on the other tokens. On a mesh the
    layer is split as `pk.moe` is. If any mesh axis is named here, the parameters are also created sharded.

    Args:
      features: the size of a token.
      hidden_features: the size between an expert's `up` and `down`.
      num_experts: how many there are.
      top_k: how many each token goes to.
      activation: applied to the gate.
      gated_activation: if given, `gated_activation(gate, up)` takes the place of `activation(gate) * up`.
      scores: what turns the router's logits into scores: "softmax" or "sigmoid".
      normalize: whether the chosen experts' scores are scaled to sum to 1. They never are if `top_k` is 1.
      routing_scale: then multiplies them.
      num_groups: the experts form this many equal groups, in order.
      top_groups: a token chooses only among this many groups: those whose two best scores have the largest sum. By
        default, all.
      use_selection_bias: whether there is a `selection_bias`, which affects the choice but not the weights. See
        `update_selection_bias`.
      use_router_bias: whether a `router_bias` is added to the logits.
      use_bias: whether each expert has a `gate_bias`, an `up_bias` and a `down_bias`.
      shared_features: if not 0, every token also goes through one expert with this many hidden features, with a weight
        of 1. Several shared experts are the same as one that is as wide as all of them.
      save_activations: as for `pk.moe`.
      policy: by default the float32 weights are multiplied in bfloat16. None narrows nothing.
      implementation: as for `pk.moe`.
      param_dtype: the dtype in which the experts' weights are stored.
      kernel_init: initialises `gate`, `up` and `down`, and the shared ones. It may carry annotations from
        `nnx.with_partitioning`.
      router_init: initialises the router.
      row_axis: the mesh axis that splits the tokens' first axis.
      sequence_axis: the one that splits their second.
      expert_axis: the one that splits the experts. If it splits the tokens too, they are sent to their experts.
      tensor_axis: the one that splits `hidden_features` and `shared_features`.
      rngs: for the initializers.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int = 2,
        *,
        activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
        gated_activation: GatedActivation | None = None,
        scores: Scores = "softmax",
        normalize: bool = True,
        routing_scale: float = 1.0,
        num_groups: int = 1,
        top_groups: int | None = None,
        use_selection_bias: bool = False,
        use_router_bias: bool = False,
        use_bias: bool = False,
        shared_features: int = 0,
        save_activations: bool = True,
        policy: PrecisionPolicy | None = BF16,
        implementation: Implementation = "auto",
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _EXPERT_INIT,
        router_init: Initializer = _ROUTER_INIT,
        row_axis: Axis = None,
        sequence_axis: Axis = None,
        expert_axis: Axis = None,
        tensor_axis: Axis = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.top_k = top_k
        self.activation = activation
        self.gated_activation = gated_activation
        self.scores = scores
        self.normalize = normalize and top_k > 1
        self.routing_scale = arguments.number("routing_scale", routing_scale)
        self.num_groups = num_groups
        self.top_groups = num_groups if top_groups is None else top_groups
        self.save_activations = save_activations
        self.policy = policy
        self.implementation = implementation
        self.row_axis = row_axis
        self.sequence_axis = sequence_axis
        self.expert_axis = expert_axis
        self.tensor_axis = tensor_axis
        self._router().check(num_experts)

        def matrices(init: Initializer, count: int, width: int, axis: Axis) -> Iterator[nnx.Param]:
            inward, outward = (_annotated(init, axis, *x) for x in ((None, tensor_axis), (tensor_axis, None)))
            yield nnx.Param(inward(rngs.params(), (count, features, width), param_dtype))
            yield nnx.Param(inward(rngs.params(), (count, features, width), param_dtype))
            yield nnx.Param(outward(rngs.params(), (count, width, features), param_dtype))

        def bias(size: int, axis: Axis) -> nnx.Param | None:
            init = _annotated(nnx.initializers.zeros, expert_axis, axis)
            return nnx.Param(init(rngs.params(), (num_experts, size), param_dtype)) if use_bias else None

        self.router = nnx.Param(router_init(rngs.params(), (features, num_experts), jnp.float32))
        self.gate, self.up, self.down = matrices(kernel_init, num_experts, hidden_features, expert_axis)
        self.gate_bias = bias(hidden_features, tensor_axis)
        self.up_bias = bias(hidden_features, tensor_axis)
        self.down_bias = bias(features, None)
        self.router_bias = nnx.Param(jnp.zeros(num_experts, jnp.float32)) if use_router_bias else None
        self.selection_bias = SelectionBias(jnp.zeros(num_experts, jnp.float32)) if use_selection_bias else None
        shared: tuple[nnx.Param | None, ...] = (None, None, None)
        if arguments.integer("shared_features", shared_features, 0):
            shared = tuple(matrices(_whole_first_axis(kernel_init), 1, shared_features, None))
        self.shared_gate, self.shared_up, self.shared_down = shared

    def __call__(self, x: jax.Array, where: jax.Array | None = None, *, return_routing: bool = False) -> Any:
        """Runs the layer.

        Args:
          x: the tokens, `[..., features]`.
          where: booleans `[...]`. A False token goes to no expert, gives 0, and does not count in the loss or the load.
          return_routing: whether to return the router's decisions too.

        Returns:
          The output, like `x`; the load-balancing loss, which is 1 when the load is even; and perhaps a `Routing`.
        """
        if x.shape[-1:] != self.router.shape[:1]:
            raise ValueError(f"x: expected shape [..., {self.router.shape[0]}], got {x.shape}")
        variables = {name: getattr(self, name) for name in mixture.SIGNATURE.arguments if name not in ("x", "where")}
        given: Keywords = {name: None if x is None else x.get_value() for name, x in variables.items()}
        given["x"] = arguments.as_jax_array("x", x)
        given["where"] = None if where is None else arguments.as_jax_array("where", where)
        local = Mixture(
            self._router(),
            snapshot(self.activation, self.gated_activation, self.gate.shape[2]),
            self.save_activations,
            self.policy,
            self.implementation,
        )
        partition = _partition(self, mixture.SIGNATURE, given)
        out, balance_loss, routing = local(**given) if partition is None else local.on_mesh(partition, given)
        return (out, balance_loss, routing) if return_routing else (out, balance_loss)

    def update_selection_bias(self, load: jax.Array, rate: float = 1e-3) -> None:
        """Balances the experts without a loss, as DeepSeek V3 does. Call it once after each training step.

        Args:
          load: `Routing.load`, summed over the whole step.
          rate: how far the bias of each expert moves: down if it had more than its share, and up if less.
        """
        if self.selection_bias is None:
            raise ValueError("use_selection_bias: expected True for a layer whose bias is updated, got False")
        load = arguments.shaped("load", arguments.as_jax_array("load", load), self.selection_bias.shape)
        load = load.astype(jnp.float32)
        self.selection_bias[...] += jnp.float32(rate) * jnp.sign(load.mean() - load)

    def _router(self) -> Router:
        return Router(self.top_k, self.scores, self.normalize, self.routing_scale, self.num_groups, self.top_groups)
