"""All that is static in a call, and the types of its operands."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.meshes import AxisNames
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.ops.grouped import plan as grouped

T = TypeVar("T")
GatedActivation = Callable[[jax.Array, jax.Array], jax.Array]  # From the outputs of gate and up.


class Three(NamedTuple, Generic[T]):
    """One thing for each of an expert's products."""

    gate: T
    up: T
    down: T


Matrices = Three[grouped.Operands[jax.Array]]  # Each product's operands, with None for x.


class Split(NamedTuple):
    """Inside `shard_map`, the mesh axes that split a call.

    Attributes:
      tokens: those that split the tokens.
      experts: those that split the experts. Along one that splits the tokens too, the rows are exchanged.
      features: those that split the experts' hidden features.
    """

    tokens: AxisNames = ()
    experts: AxisNames = ()
    features: AxisNames = ()

    @property
    def exchanged(self) -> AxisNames:
        return tuple(axis for axis in self.experts if axis in self.tokens)

    @property
    def summed(self) -> AxisNames:
        """Those along which each device has only a part of a token's output."""
        return tuple(axis for axis in self.experts if axis not in self.tokens) + self.features


@dataclasses.dataclass(frozen=True)
class Gated:
    """activation(gate) · up. Equal ones share a compilation."""

    activation: Callable[[jax.Array], jax.Array]

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return self.activation(gate) * up


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """An activation that equals another only if it also computes the same now. It may be a module with a parameter."""

    function: GatedActivation
    fingerprint: Hashable

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return self.function(gate, up)


def snapshot(
    activation: Callable[[jax.Array], jax.Array], gated_activation: GatedActivation | None, hidden_features: int
) -> GatedActivation:
    """The gated activation that two of `moe`'s arguments stand for, fit to be a static argument of `jit`."""
    if isinstance(gated_activation, Snapshot):
        return gated_activation
    for name, function in (("activation", activation), ("gated_activation", gated_activation or activation)):
        if not callable(function):
            raise TypeError(f"{name}: expected a function, got {function!r}")
    gated = gated_activation or Gated(activation)
    row = jax.ShapeDtypeStruct((1, hidden_features), jnp.float32)
    traced = jax.make_jaxpr(lambda gate, up: gated(gate, up))(row, row)  # A new function has no cached trace.
    constants = tuple(object() if isinstance(x, jax.core.Tracer) else np.asarray(x).tobytes() for x in traced.consts)
    literals = (x.val for eqn in traced.eqns for x in eqn.invars if isinstance(x, core.Literal))
    return Snapshot(gated, (constants, tuple(np.asarray(x).tobytes() for x in literals)))


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the API resolves once.

    Attributes:
      policy: the call's.
      backend: what it is built for.
      products: the plan of each as a grouped product.
      activation: on float32 arrays.
      split: how the call is split between devices.
      is_fused: whether gate, up and the activation run in one kernel.
      saves_activations: False to run the forward pass again in the backward one.
      is_trained: whether the fused forward pass writes the outputs of gate and up, for a backward pass.
      has_ragged_exchange: whether the device's compiler has `ragged_all_to_all`.
    """

    policy: PrecisionPolicy
    backend: Backend
    products: Three[grouped.Plan]
    activation: GatedActivation
    split: Split
    is_fused: bool
    saves_activations: bool
    has_ragged_exchange: bool
    is_trained: bool = False

    @property
    def inner_dtype(self) -> DTypeLike:
        """That of an expert's hidden features."""
        return inner_dtype(self.policy)

    @property
    def outer_dtype(self) -> DTypeLike:
        """That of an expert's output."""
        return self.products.down.policy.output_dtype


def inner_dtype(policy: PrecisionPolicy) -> DTypeLike:
    return jnp.bfloat16 if policy.operand_dtype == jnp.bfloat16 else jnp.float32


def row_dtype(policy: PrecisionPolicy, x_dtype: DTypeLike) -> DTypeLike:
    """That of the rows on their way to an expert. An 8-bit policy quantises them as they came."""
    return jnp.bfloat16 if policy.scaling and x_dtype == jnp.bfloat16 else inner_dtype(policy)
