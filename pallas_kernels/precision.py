"""Precision policies: what an op may round, and to what."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, ParamSpec, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

# Significant bits that each way of multiplying keeps of an operand.
_DOT_BITS = {"fp32": 24, "bf16x3": 16, "bf16": 8}


@dataclasses.dataclass(frozen=True, repr=False)
class PrecisionPolicy:
    """How an op rounds. `pallas_kernels.testing` derives its tolerance from these fields.

    Attributes:
      name: what reports call it.
      operand_dtype: operands are rounded to this before any arithmetic.
      accumulation_dtype: every sum runs in this.
      output_dtype: the dtype of results. Losses are always float32.
      dot: how matrices are multiplied: with all 24 bits, as three bf16 products, or as one.
    """

    name: str
    operand_dtype: DTypeLike
    accumulation_dtype: DTypeLike
    output_dtype: DTypeLike
    dot: Literal["fp32", "bf16x3", "bf16"]

    def __post_init__(self) -> None:
        if self.dot not in _DOT_BITS:
            raise ValueError(f"dot: expected one of {list(_DOT_BITS)}, got {self.dot!r}")
        for field in ("operand_dtype", "accumulation_dtype", "output_dtype"):
            object.__setattr__(self, field, np.dtype(getattr(self, field)))

    def __repr__(self) -> str:
        return self.name

    @property
    def dot_roundoff(self) -> float:
        """The largest relative error in an operand of a dot."""
        return 2.0 ** -_DOT_BITS[self.dot]

    def with_output(self, dtype: DTypeLike) -> "PrecisionPolicy":
        return dataclasses.replace(self, output_dtype=dtype)


FP32 = PrecisionPolicy("FP32", jnp.float32, jnp.float32, jnp.float32, "fp32")
BF16X3 = PrecisionPolicy("BF16X3", jnp.float32, jnp.float32, jnp.float32, "bf16x3")
BF16 = PrecisionPolicy("BF16", jnp.bfloat16, jnp.float32, jnp.bfloat16, "bf16")
PRESETS = {policy.name: policy for policy in (FP32, BF16X3, BF16)}


def roundoff(dtype: DTypeLike) -> float:
    """The largest relative error of rounding to `dtype`."""
    return float(jnp.finfo(dtype).eps) / 2


def resolve(declared: PrecisionPolicy, policy: PrecisionPolicy | None, *dtypes: DTypeLike) -> PrecisionPolicy:
    """The policy that a call runs under. The declared one is a floor: only an explicit one narrows."""
    if policy is None:
        widest = jnp.result_type(declared.operand_dtype, *dtypes)
        return (declared if widest == declared.operand_dtype else FP32).with_output(jnp.result_type(*dtypes))
    if not isinstance(policy, PrecisionPolicy):
        raise TypeError(f"policy: expected None or a PrecisionPolicy such as pk.FP32, got {policy!r}")
    if policy.with_output(jnp.float32) not in [
        dataclasses.replace(preset, name=policy.name, output_dtype=jnp.float32) for preset in PRESETS.values()
    ]:
        raise ValueError(
            f"policy: expected the operands, accumulation and dot of one of {list(PRESETS)}, "
            f"got {dataclasses.asdict(policy)}"
        )
    return policy


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_to(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds float32 `x` to the values of `dtype`. The result stays float32 and gradients pass unrounded.

    XLA may delete a cast there and back; it never deletes this.
    """
    info = jnp.finfo(dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


round_to.defjvp(lambda dtype, primals, tangents: (round_to(primals[0], dtype), tangents[0]))

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class Op(Protocol[P, R]):
    """A function that carries the policy it promises to keep."""

    __name__: str
    policy: PrecisionPolicy

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


def declares(policy: PrecisionPolicy) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Decorator that sets `op.policy`."""

    def decorate(function: Callable[P, R]) -> Op[P, R]:
        op = cast(Op[P, R], function)
        op.policy = policy
        return op

    return decorate
