"""Data-, expert- and tensor-parallel experts."""

from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.meshes import AnyMesh, Axis
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.ops.grouped.config import GroupedConfig
from pallas_kernels.ops.moe.api import Weights
from pallas_kernels.ops.moe.plan import GatedActivation
from pallas_kernels.ops.registry import KERNELS


def moe(
    x: ArrayLike,
    choices: ArrayLike,
    weights: ArrayLike,
    gate: Weights,
    up: Weights,
    down: Weights,
    *,
    mesh: AnyMesh | None = None,
    row_axis: Axis = None,
    sequence_axis: Axis = None,
    expert_axis: Axis = None,
    tensor_axis: Axis = None,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    gated_activation: GatedActivation | None = None,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    save_activations: bool = True,
    policy: PrecisionPolicy | None = None,
    implementation: Implementation | None = "auto",
    config: GroupedConfig | None = None,
) -> jax.Array:
    """`pk.moe` on a mesh. The other arguments, and the result, are the same.

    Args:
      mesh: by default, that of `jax.set_mesh`.
      row_axis: splits the first axis of the tokens.
      sequence_axis: splits their second axis.
      expert_axis: splits the experts. Where it splits the tokens too, each is sent to its experts' devices and back.
        Elsewhere the output is summed over it.
      tensor_axis: splits F. The output is summed over it.
    """
    return KERNELS["moe"].sharded(**locals())
