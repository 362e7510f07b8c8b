"""Expert layers."""

import dataclasses
import itertools
from collections.abc import Callable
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
from pallas_kernels.ops.grouped import sharded
from pallas_kernels.ops.grouped.api import grouped_dense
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


class MixtureOfExperts(nnx.Module):
    """A dropless top-k mixture of gated experts: down(activation(gate(x)) · up(x)).

    The router is float32 and batch-invariant, so a token's experts never depend on the other tokens. The experts'
    outputs are combined in float32. On a mesh it is split as the plain ops are. If any mesh axis is named here, the
    parameters are also created sharded.

    Args:
      features: the size of a token.
      hidden_features: the size between an expert's `up` and `down`.
      num_experts: how many there are.
      top_k: how many each token goes to.
      activation: applied to the gate.
      normalize: whether the chosen experts' probabilities are scaled to sum to 1. They never are if `top_k` is 1.
      policy: by default the float32 weights are multiplied in bfloat16. None narrows nothing.
      implementation: as for `pk.grouped_dense`.
      param_dtype: the dtype in which the weights are stored.
      kernel_init: initialises `gate`, `up` and `down`. It may carry annotations from `nnx.with_partitioning`.
      router_init: initialises the router.
      row_axis: the mesh axis that splits the tokens' first axis.
      sequence_axis: the one that splits their second.
      expert_axis: the one that splits the experts.
      tensor_axis: the one that splits `hidden_features`.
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
        normalize: bool = True,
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
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k: expected 1 to the {num_experts} experts, got {top_k}")
        self.top_k = top_k
        self.activation = activation
        self.normalize = normalize and top_k > 1
        self.policy = policy
        self.implementation = implementation
        self.row_axis = row_axis
        self.sequence_axis = sequence_axis
        self.expert_axis = expert_axis
        self.tensor_axis = tensor_axis
        self.router = nnx.Param(router_init(rngs.params(), (features, num_experts), jnp.float32))
        inward = _annotated(kernel_init, expert_axis, None, tensor_axis)
        outward = _annotated(kernel_init, expert_axis, tensor_axis, None)
        self.gate = nnx.Param(inward(rngs.params(), (num_experts, features, hidden_features), param_dtype))
        self.up = nnx.Param(inward(rngs.params(), (num_experts, features, hidden_features), param_dtype))
        self.down = nnx.Param(outward(rngs.params(), (num_experts, hidden_features, features), param_dtype))

    def __call__(self, x: jax.Array, where: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """The output, like `x` [..., features], and the load-balancing loss, which is 1 when the load is even.

        A token where `where` is False goes to no expert, gives 0, and does not count in the loss.
        """
        if x.shape[-1:] != self.router.shape[:1]:
            raise ValueError(f"x: expected shape [..., {self.router.shape[0]}], got {x.shape}")
        given: dict[str, Any] = {name: getattr(self, name)[...] for name in ("router", "gate", "up", "down")}
        given["x"] = arguments.as_jax_array("x", x)
        given["where"] = None if where is None else arguments.as_jax_array("where", where)
        local = Mixture(self.top_k, self.activation, self.normalize, self.policy, self.implementation)
        split = _partition(self, mixture.SIGNATURE, given)
        if split is None:
            return local(**given)
        local = dataclasses.replace(
            local, token_axes=split.batch_axes(), expert_axis=split.axes("experts"), tensor_axis=split.axes("F")
        )
        return split.map(local, given, output_axes=(mixture.SIGNATURE.output_axes, ""))
