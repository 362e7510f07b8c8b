"""What the fused ops share: checking a call, running it, and reducing its result."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.core import arguments, backend
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.op import AnyOp, resolve_policy
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import HostOrDeviceArray, MeshAxis
from pallas_kernels.ops.common.reductions import IGNORED_LABEL, REDUCTIONS, Reduction, is_labelled, reduce_rows
from pallas_kernels.ops.fused_loss import vjp
from pallas_kernels.ops.fused_loss.config import FusedLossConfig
from pallas_kernels.ops.fused_loss.implementations import IMPLEMENTATIONS
from pallas_kernels.ops.fused_loss.plan import Head, HeadOptions, Operands, Plan, Selection, Summary, problem_of
from pallas_kernels.pallas import tiling


@dataclasses.dataclass(frozen=True)
class CheckedHead:
    arrays: Head
    options: HeadOptions

    @property
    def width(self) -> int:
        """The classes that its kernel has room for, padding included."""
        return self.arrays.kernel.shape[self.options.class_dimension]


def checked_head(
    prefix: str, hidden: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None, tied: bool, soft_cap: float | None
) -> CheckedHead:
    """One model's arguments, whose names begin with `prefix`."""
    hidden = arguments.floats(f"{prefix}hidden", hidden)
    kernel = arguments.floats(f"{prefix}kernel", kernel)
    soft_cap = None if soft_cap is None else arguments.number(f"{prefix}soft_cap", soft_cap, positive=True)
    options = HeadOptions(arguments.flag(f"{prefix}tied", tied), soft_cap)
    if not hidden.ndim or not hidden.shape[-1]:
        raise ValueError(f"{prefix}hidden: expected shape [..., size] with a size of at least 1, got {hidden.shape}")
    size = hidden.shape[-1]
    if kernel.ndim != 2 or kernel.shape[1 - options.class_dimension] != size or not kernel.size:
        expected = ", ".join(options.kernel_order("classes", str(size)))
        raise ValueError(f"{prefix}kernel: expected shape [{expected}] with {prefix}tied={tied}, got {kernel.shape}")
    if bias is not None:
        width = kernel.shape[options.class_dimension]
        bias = arguments.shaped(f"{prefix}bias", arguments.floats(f"{prefix}bias", bias), (width,))
    return CheckedHead(Head(hidden, kernel, bias), options)


class FusedCall:
    """A checked call.

    Attributes:
      shape: of the tokens.
      classes: the real classes, over all devices.
      where: which tokens count, with the ignored labels left out; None if all do.
      labels: int32 [..., 1], or None.
      backend: what it is built for.
    """

    def __init__(
        self,
        op: AnyOp,
        heads: Sequence[CheckedHead],
        *,
        labels: ArrayLike | None,
        labels_name: str = "labels",
        num_classes: int | None,
        where: ArrayLike | None,
        reduction: Reduction = "rows",
        scratch_bytes: int | None,
        class_axis: MeshAxis,
        policy: PrecisionPolicy | None,
        implementation: Implementation | None,
        config: FusedLossConfig | None,
    ) -> None:
        self._heads = tuple(head.arrays for head in heads)
        self.shape = self._heads[0].hidden.shape[:-1]
        if (teacher_shape := self._heads[-1].hidden.shape)[:-1] != self.shape:
            raise ValueError(f"teacher_hidden: expected the student's leading axes {self.shape}, got {teacher_shape}")

        widths = [head.width for head in heads]
        shards = 1 if class_axis is None else lax.axis_size(class_axis)
        self.classes = _real_classes(num_classes, [shards * width for width in widths])
        own_classes = self.classes if class_axis is None else _shard_width(widths)
        if self.classes < shards * own_classes:
            self._heads = _with_padding_masked(self._heads, own_classes, self.classes, class_axis)

        self._reduction = arguments.one_of("reduction", reduction, REDUCTIONS)
        self.where: Any = None if where is None else arguments.mask("where", where, self.shape)
        self._is_spoiled: Any = None  # Where a traced index is out of range.
        self.labels = None
        if labels is not None:
            labels = arguments.shaped(labels_name, arguments.integers(labels_name, labels), self.shape)
            has_label = is_labelled(labels)
            self.labels = self.checked_indices(
                labels_name, labels[..., None], has_label[..., None], f" or {IGNORED_LABEL}"
            )
            self.where = has_label if self.where is None else has_label & self.where

        self.backend = backend.resolve(implementation)
        self._policy = resolve_policy(
            op, policy, *(x.dtype for head in self._heads for x in (head.hidden, head.kernel))
        )
        self._config = arguments.config(config, FusedLossConfig)
        self._scratch_bytes = 0 if scratch_bytes is None else arguments.integer("scratch_bytes", scratch_bytes, 0)
        self._options = tuple(head.options for head in heads)
        self._own_classes = own_classes
        self._class_axis = class_axis

    def unmasked_classes(self) -> jax.Array:
        """How many of the student's classes have a bias above −inf."""
        bias = self._heads[0].bias
        if bias is None:
            return jnp.float32(self.classes)
        count = jnp.sum(bias[: self._own_classes] > -jnp.inf, dtype=jnp.float32)
        return count if self._class_axis is None else lax.psum(count, self._class_axis)

    def checked_indices(
        self, name: str, indices: HostOrDeviceArray, is_used: HostOrDeviceArray, also_allowed: str = ""
    ) -> jax.Array:
        """Class indices [..., k] as int32. One that is used and out of range raises, or if traced spoils its token."""
        wide = arguments.at_least_32_bits(indices)
        counts = True if self.where is None else self.where[..., None]
        is_wrong = ((wide < 0) | (wide >= self.classes)) & is_used & counts
        if isinstance(indices, np.ndarray) and not isinstance(is_wrong, jax.core.Tracer) and is_wrong.any():
            first = indices[np.asarray(is_wrong)][0]
            raise ValueError(f"{name}: expected 0 to {self.classes - 1}{also_allowed}, got {first}")
        self.spoil(is_wrong.any(-1))
        return jnp.where(is_used & ~is_wrong, wide.astype(np.int32), -1)

    def spoil(self, is_wrong: HostOrDeviceArray) -> None:
        """Makes these tokens' results and gradients NaN."""
        self._is_spoiled = is_wrong if self._is_spoiled is None else self._is_spoiled | is_wrong

    def summary(
        self,
        selections: Sequence[Selection],
        inverse_temperature: jax.Array | None = None,
        is_invariant: bool = False,
        **plan_fields: Any,
    ) -> Summary:
        """Runs the kernels. The temperature is the divergence's. Each result is [..., k], where a column has k = 1."""
        lists = tuple(plan_fields["top_k"] if x.indices is None else x.indices.shape[-1] for x in selections)
        problem = problem_of(self._heads, self._own_classes, lists, self._policy, self.backend.chip)._replace(
            is_jsd=bool(plan_fields.get("beta")),
            soft_caps=sum(x.soft_cap is not None for x in self._options),
            saves_logits=self._scratch_bytes > 0,
            is_invariant=is_invariant,
        )
        plan = Plan(
            policy=self._policy,
            backend=self.backend,
            kernels=IMPLEMENTATIONS[self.backend.implementation],
            problem=problem,
            given_config=self._config,
            heads=self._options,
            class_axis=self._class_axis,
            scratch_bytes=self._scratch_bytes,
            **plan_fields,
        )
        return _summary(plan, Operands(self._heads, self.where, tuple(selections), inverse_temperature))

    def reduced(self, losses: jax.Array) -> jax.Array:
        if self._is_spoiled is not None:  # As a factor, the NaN reaches the token's gradients too.
            losses *= jnp.where(self._is_spoiled, jnp.float32(jnp.nan), jnp.float32(1))
        return reduce_rows(losses, self.where, self._reduction)


def _real_classes(num_classes: int | None, widths: list[int]) -> int:
    if num_classes is None:
        if len(set(widths)) > 1:
            raise ValueError(
                f"num_classes: expected the number of real classes, since the kernels have {widths}; got None"
            )
        return widths[0]
    return arguments.integer("num_classes", num_classes, 1, min(widths))


def _shard_width(widths: list[int]) -> int:
    if len(set(widths)) > 1:
        raise ValueError(f"teacher_kernel: expected the student's {widths[0]} classes on each device, got {widths[1]}")
    return widths[0]


def _with_padding_masked(heads: Sequence[Head], width: int, classes: int, class_axis: MeshAxis) -> tuple[Head, ...]:
    """Each device has a different amount of padding, which a static count cannot say. A bias of −inf masks it."""
    is_real = lax.axis_index(class_axis) * width + jnp.arange(width) < classes

    def masked(head: Head) -> Head:
        bias = jnp.float32(0) if head.bias is None else head.bias.astype(jnp.float32)
        return head._replace(bias=jnp.where(is_real, bias, -jnp.inf))

    return tuple(map(masked, heads))


@functools.partial(jax.jit, static_argnums=0)
def _summary(plan: Plan, operands: Operands) -> Summary:
    """`vjp.summarise`, for tokens of any shape."""
    shape = operands.heads[0].hidden.shape[:-1]
    tokens = math.prod(shape)

    def as_matrix(x: jax.Array) -> jax.Array:
        """With no tokens at all, the kernels get a blank one."""
        return x.reshape(tokens, x.shape[-1]) if tokens else jnp.zeros_like(x, shape=(1, x.shape[-1]))

    def for_kernels(head: Head) -> Head:
        bias = None if head.bias is None else head.bias.astype(jnp.float32)[None]
        return Head(tiling.loadable(as_matrix(head.hidden)), plan.kernels.load_weights(head.kernel), bias)

    flat = operands._replace(
        heads=tuple(map(for_kernels, operands.heads)),
        where=None if operands.where is None else as_matrix(operands.where[..., None])[:, 0],
        selections=tuple(x._replace(indices=jax.tree.map(as_matrix, x.indices)) for x in operands.selections),
    )
    return jax.tree.map(lambda x: x[:tokens].reshape(*shape, x.shape[1]), vjp.summarise(plan, flat))
