"""The public function, and the path from its arguments to a plan."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core import arguments, chips, gathered
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.op import declares, resolve_policy
from pallas_kernels.core.precision import BF16, PRESETS, PrecisionPolicy
from pallas_kernels.core.types import HostOrDeviceArray, ShapeAndDtype
from pallas_kernels.ops.grouped import api as grouped
from pallas_kernels.ops.grouped import plan as grouped_plan
from pallas_kernels.ops.grouped.config import GroupedConfig
from pallas_kernels.ops.grouped.quantized import QuantizedWeights, is_by_block
from pallas_kernels.ops.moe import layer, plan, tpu
from pallas_kernels.ops.moe.implementations import IMPLEMENTATIONS
from pallas_kernels.ops.moe.plan import GatedActivation, Matrices, Plan, Split, Three

Weights = ArrayLike | QuantizedWeights


@declares(BF16, PRESETS.values())
def moe(
    x: ArrayLike,
    choices: ArrayLike,
    weights: ArrayLike,
    gate: Weights,
    up: Weights,
    down: Weights,
    *,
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
    """Σ weight · down(activation(gate(x)) · up(x)), over the experts that each token has chosen. None is dropped.

    float32 inputs get true float32 unless you pass `policy=pk.BF16`. A token's output has the same bits alone and in
    any batch.

    Args:
      x: the tokens, `[..., D]`.
      choices: `[..., k]` experts. One that does not exist raises, or makes its token NaN if traced.
      weights: `[..., k]`, what each choice's output is multiplied by.
      gate: `[E, D, F]`, or the result of `pk.quantize`, as the next two must then be.
      up: `[E, D, F]`.
      down: `[E, F, D]`.
      activation: is applied to gate's float32 output.
      gated_activation: if given, `gated_activation(gate, up)` takes the place of `activation(gate) * up`.
      gate_bias: `[E, F]`.
      up_bias: `[E, F]`.
      down_bias: `[E, D]`.
      where: booleans `[...]`. A False token goes to no expert, and gives 0 and no gradient, whatever it holds.
      save_activations: False keeps nothing for the backward pass, which then repeats the forward one.
      policy: None narrows nothing. Otherwise any preset. With quantised weights, `pk.BF16` leaves the activations in
        bfloat16.
      implementation: "auto", "tpu", "gpu", "interpret" or "xla".
      config: limits on the tile sizes of every product; None picks them.

    Returns:
      `[..., D]`, in the policy's output dtype. With no policy, that is the common dtype of `x` and the three matrices,
      or `x`'s if they are quantised.
    """
    return moe_shard(**locals(), split=Split())


def moe_shard(
    x: ArrayLike,
    choices: ArrayLike,
    weights: ArrayLike,
    gate: Weights,
    up: Weights,
    down: Weights,
    *,
    split: Split,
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
    """`moe` on one device's shards of a call that is `split`."""
    x = arguments.floats("x", x)
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"x: expected shape [..., D] with D at least 1, got {x.shape}")
    matrices = _checked_matrices(x.shape[-1], Three(gate, up, down), Three(gate_bias, up_bias, down_bias))
    where = None if where is None else arguments.mask("where", where, x.shape[:-1])
    choices = _checked_choices(choices, x, where, len(matrices.gate.weights) * lax.axis_size(split.experts))
    weights = arguments.shaped("weights", arguments.floats("weights", weights), choices.shape)
    gated = plan.snapshot(activation, gated_activation, matrices.gate.weights.shape[2])
    if split.features and matrices.down.bias is not None:  # Only one of the partial sums gets it.
        bias = jnp.where(lax.axis_index(split.features) == 0, matrices.down.bias.astype(jnp.float32), 0)
        matrices = matrices._replace(down=matrices.down._replace(bias=bias))

    if isinstance(gate, QuantizedWeights):
        policy = grouped.resolved_policy(moe, policy, x, gate)
    else:
        policy = resolve_policy(moe, policy, x.dtype, *(each.weights.dtype for each in matrices))
    matrices = Three(*(each._replace(weights=gathered.narrowed(each.weights, policy)) for each in matrices))
    _, rows = layer.buffer_rows(choices.size, len(matrices.gate.weights), split)
    products = _product_plans(x, max(rows, 1), matrices, split, policy, implementation, config)
    resolved = Plan(
        policy=policy,
        backend=products.gate.backend,
        products=products,
        activation=gated,
        split=split,
        is_fused=_can_fuse(products.gate, matrices, gated, split),
        saves_activations=arguments.flag("save_activations", save_activations),
        has_ragged_exchange=products.gate.backend.platform != "cpu" and not chips.emulated(),
    )
    return layer.apply(resolved, x, choices, weights, where, matrices)


def _checked_matrices(features: int, given: Three[Weights], biases: Three[ArrayLike | None]) -> Matrices:
    checked = Three(*map(grouped.checked_weights, given._fields, given))
    gate, _ = checked.gate
    if gate.ndim != 3 or gate.shape[1] != features or not gate.size:
        raise ValueError(f"gate: expected shape [E, {features}, F] with E and F at least 1, got {gate.shape}")
    experts, _, hidden_features = gate.shape
    shapes = Three(gate.shape, gate.shape, (experts, hidden_features, features))

    def kind(values: jax.Array, scales: jax.Array | None) -> str:
        if scales is None:
            return "float weights"
        scaled_by = "block" if is_by_block(values, scales) else "channel"
        return f"{values.dtype} with {scaled_by} scales"

    matrices = []
    for name, (values, scales), shape, bias in zip(given._fields, checked, shapes, biases, strict=True):
        arguments.shaped(name, values, shape)
        if kind(values, scales) != kind(*checked.gate):
            raise TypeError(f"{name}: expected {kind(*checked.gate)}, as in gate; got {kind(values, scales)}")
        if bias is not None:
            bias = arguments.shaped(f"{name}_bias", arguments.floats(f"{name}_bias", bias), (experts, shape[2]))
        matrices.append(grouped.operands_of(None, values, bias, scales))  # type: ignore[arg-type]
    return Three(*matrices)


def _checked_choices(choices: ArrayLike, x: jax.Array, where: jax.Array | None, experts: int) -> HostOrDeviceArray:
    given = arguments.integers("choices", choices)
    if given.ndim != x.ndim or given.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"choices: expected shape {x.shape[:-1]} and then k, got {given.shape}")
    if isinstance(given, np.ndarray) and not isinstance(where, jax.core.Tracer):
        used = given if where is None else given[np.asarray(where)]
        if (wrong := used[(used < 0) | (used >= experts)]).size:
            raise ValueError(f"choices: expected 0 to {experts - 1}, got {wrong[0]}")
    return given


def _product_plans(
    x: ShapeAndDtype,
    rows: int,
    matrices: Matrices,
    split: Split,
    policy: PrecisionPolicy,
    implementation: Implementation | None,
    config: GroupedConfig | None,
) -> Three[grouped_plan.Plan]:
    inner = plan.inner_dtype(policy)
    # An expert's output, and its cotangent, may be rounded as a product's operand is. A bias's gradient has no product.
    is_rounded = inner == policy.output_dtype and matrices.down.bias is None
    outer = inner if is_rounded else jnp.float32
    by_columns, by_rows = grouped_plan.Split(columns=split.features), grouped_plan.Split(contraction=split.features)

    def one(
        operands: grouped_plan.Operands[jax.Array], dtype: DTypeLike, output: DTypeLike, axes: grouped_plan.Split
    ) -> grouped_plan.Plan:
        lhs = jax.ShapeDtypeStruct((rows, operands.weights.shape[1]), dtype)
        with_rows = operands._replace(x=lhs)  # type: ignore[arg-type]
        return grouped.plan_for(moe, with_rows, policy.with_output(output), implementation, config, axes)

    row_dtype = plan.row_dtype(policy, x.dtype)
    return Three(
        gate=one(matrices.gate, row_dtype, inner, by_columns),
        up=one(matrices.up, row_dtype, inner, by_columns),
        down=one(matrices.down, inner, outer, by_rows),
    )


def _can_fuse(gate: grouped_plan.Plan, matrices: Matrices, activation: GatedActivation, split: Split) -> bool:
    """It does not depend on the tokens, so neither do a token's bits."""
    _, features, hidden_features = matrices.gate.weights.shape
    # Quantising float weights, or rows that several devices hold, takes a pass between the products.
    needs_a_pass = gate.policy.scaling and (matrices.gate.scales is None or split.features)
    return (
        IMPLEMENTATIONS[gate.backend.implementation]
        and not needs_a_pass
        and matrices.gate.weights.dtype == matrices.up.weights.dtype
        and tpu.has_whole_tiles(features, hidden_features)
        and tpu.runs_in_a_kernel(activation, hidden_features)
    )
