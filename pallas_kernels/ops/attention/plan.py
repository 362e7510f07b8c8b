"""The values that attention's modules hand each other.

`api.py` checks the arguments into a `Call`. Unless cuDNN takes that, `implementations.py` turns it into a static
`Plan` and the `Operands` that the forward and backward passes work on.

Shapes use `jax.nn`'s letters: B examples, T queries, S keys, N query heads, K key heads, and H and V for the sizes of
a key and of a value. In a tile, q and k count its queries and its keys.
"""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Shaped

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.masks import Intervals, Positions, Window
from pallas_kernels.pallas.tiling import LANES

Leaf = TypeVar("Leaf", covariant=True)


class Arrays(NamedTuple):
    """The array arguments of a call. Any axis of `bias` and `mask` may have size 1."""

    query: Float[Array, "B T N H"]
    key: Float[Array, "B S K H"]
    value: Float[Array, "B S K V"]
    bias: Float[Array, "#B #N #T #S"] | None
    sinks: Float[Array, " N"] | None
    mask: Bool[Array, "#B #N #T #S"] | None
    positions: Positions


class Options(NamedTuple):
    """The static arguments of a call."""

    policy: PrecisionPolicy
    config: AttentionConfig | None
    scale: float
    soft_cap: float | None
    window: Window
    is_invariant: bool = False
    checkpoint_name: str | None = None


class Call(NamedTuple):
    """Checked arguments, each in one form."""

    arrays: Arrays
    options: Options
    # These two only decide whether cuDNN can serve the call.
    explicit_policy: PrecisionPolicy | None  # `policy=` as the caller gave it.
    return_residual: bool


class Results(NamedTuple):
    """The output, and each query's log-sum-exp as the two terms `m + log_l`.

    They are kept apart because a huge bias would swamp the second. An implementation returns `out` as [B, T, N, V] and
    the terms as [B, T, N]. Inside `vjp.py`, `out` has the plan's layout and the terms are [B, N, T].
    """

    out: jax.Array
    m: jax.Array  # The largest score, or −inf if the query sees nothing. Gradients treat it as a constant.
    log_l: jax.Array  # log Σ exp(score − m)


class Operands(NamedTuple):
    """What the forward and backward passes read. The first three have the plan's layout."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: Float[Array, "#B #N #T #S"] | None
    sinks: Float[Array, "N T"] | None  # float32
    mask: Shaped[Array, "#B #N #T #S"] | None  # Not 0 where a query may see a key.
    intervals: Intervals


class ForwardOutputs(NamedTuple):
    """What a forward pass gives: the output in the plan's layout, and the online softmax's final statistics."""

    out: jax.Array
    m: Float[Array, "B N T"]  # It lacks `Plan.deferred_scale`.
    l: Float[Array, "B N T"]


class Gradients(NamedTuple, Generic[Leaf]):
    """What a backward pass gives; or the dtypes, block specs or refs of that."""

    dq: Leaf
    dk: Leaf
    dv: Leaf
    d_bias: Leaf | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is static in the forward and backward passes.

    Attributes:
      policy: how products are rounded.
      backend: what the call is built for.
      config: the tile sizes, already fitted to the arrays.
      forward_heads: the query heads in a block of the forward pass, which has more room than the backward one.
      heads: N.
      kv_heads: K.
      head_size: H.
      value_size: V.
      scale: what multiplies Q·Kᵀ.
      soft_cap: the bound on the scores, if any.
      has_bias: whether a bias is added to the scores.
      merged_heads: the layout of the query, key, value and output. If True they are [B, T, N·H], as projections make
        them. If False they are transposed to [B, N, T, H].
      is_invariant: whether a query's bits must not depend on how its sequence is cut into calls.
      float32_dots: whether bfloat16 operands are multiplied as float32 arrays of the same values.
    """

    policy: PrecisionPolicy
    backend: Backend
    config: AttentionConfig
    forward_heads: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float
    soft_cap: float | None
    has_bias: bool
    merged_heads: bool
    is_invariant: bool
    float32_dots: bool = False

    @property
    def group_size(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.kv_heads

    @property
    def heads_per_register(self) -> int:
        """Merged heads of size 64 lie two to a register."""
        return 2 if self.merged_heads and self.head_size % LANES else 1

    @property
    def deferred_scale(self) -> float:
        """The factor that a tile's scores and their maximum `m` still lack: the scale, or 1.

        exp2's argument is multiplied by log₂e anyway, so the scale is free there. It cannot wait that long if a cap or
        a bias needs the true scores, or if it is not positive, since the largest product is then not the largest score.
        """
        can_wait = self.scale > 0 and self.soft_cap is None and not self.has_bias
        return self.scale if can_wait else 1.0

    @property
    def stored_dtype(self) -> DTypeLike:
        """Of the output as a kernel writes it. A TPU cannot store float16, so that is cast later."""
        return jnp.bfloat16 if self.policy.output_dtype == jnp.bfloat16 else jnp.float32

    @property
    def always_masks(self) -> bool:
        """Without a mask in between, a compiler may fuse a score's last product into the next sum, and move a bit."""
        return self.is_invariant and (self.soft_cap is not None or self.deferred_scale != self.scale)

    @property
    def sequence_axis(self) -> int:
        """The axis of the tokens in this plan's layout."""
        return 1 if self.merged_heads else 2

    def length(self, x: ShapeAndDtype) -> int:
        """The tokens in an array that has this plan's layout."""
        return x.shape[self.sequence_axis]

    def to_layout(self, x: Float[Array, "B T N H"]) -> jax.Array:
        """From the layout of the public function to this plan's."""
        return x.reshape(*x.shape[:2], -1) if self.merged_heads else x.swapaxes(1, 2)

    def from_layout(self, x: jax.Array, heads: int) -> Float[Array, "B T N H"]:
        """The inverse of `to_layout`, for an array with that many `heads`."""
        return x.reshape(*x.shape[:2], heads, -1) if self.merged_heads else x.swapaxes(1, 2)
