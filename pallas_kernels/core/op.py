"""The edge of every public op: the policy that it declares, and the context in which its body runs."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.core import chips, meshes
from pallas_kernels.core.precision import FLOATS, FP32, PRESETS, UNQUANTIZED, PrecisionPolicy
from pallas_kernels.core.types import Keywords

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

BF16_INPUT_SCOPE = "pk_from_bf16"


class Op(Protocol[P, R]):
    """A function that carries the `policy` that it promises to keep, and the `policies` that it can be asked for.

    Attributes:
      on_mesh: `on_mesh(mesh, arguments)` runs a call that is on a mesh. The registry fills it in from the op's spec.
    """

    __name__: str
    policy: PrecisionPolicy
    policies: tuple[PrecisionPolicy, ...]
    on_mesh: Callable[[meshes.AnyMesh, Keywords], Any] | None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def on_one_device(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """The op's own body, for arrays that are whole on each device."""


AnyOp = Op[..., Any]


def standard_promotion(function: Callable[P, R]) -> Callable[P, R]:
    """Decorator that shields our code from a user's stricter rules for mixing dtypes and ranks."""

    @functools.wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return shielded


def _marked(declared: PrecisionPolicy, args: tuple, kwargs: Keywords) -> contextlib.AbstractContextManager[object]:
    """Tells `audit` of a call that has a bfloat16 array and no policy, so that a wider operand would slow it down."""
    has_bf16 = any(getattr(x, "dtype", None) == jnp.bfloat16 for x in (*args, *kwargs.values()))
    may_widen = has_bf16 and declared.dot == "bf16" and kwargs.get("policy") is None
    return jax.named_scope(BF16_INPUT_SCOPE) if may_widen else contextlib.nullcontext()


def declares(
    policy: PrecisionPolicy, policies: Iterable[PrecisionPolicy] = UNQUANTIZED
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Decorator that makes a function an `Op`, which is built for the device or the mesh that holds its arguments."""

    def decorate(function: Callable[P, R]) -> Op[P, R]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def on_the_operands_devices(*args: P.args, **kwargs: P.kwargs) -> R:
            with chips.following((args, kwargs)), _marked(policy, args, kwargs):
                mesh = meshes.find((args, kwargs))
                if mesh is None or not meshes.free_axes(mesh) or op.on_mesh is None:
                    return function(*args, **kwargs)
                return op.on_mesh(mesh, signature.bind(*args, **kwargs).arguments)

        op = cast(Op[P, R], standard_promotion(on_the_operands_devices))
        op.on_one_device = function  # type: ignore[method-assign]
        op.on_mesh = None
        op.policy = policy
        op.policies = tuple(policies)
        return op

    return decorate


@standard_promotion
def resolve_policy(op: AnyOp, policy: PrecisionPolicy | None, *dtypes: DTypeLike) -> PrecisionPolicy:
    """The policy of a call whose operands have `dtypes`. The declared one is a floor: only an explicit one narrows."""
    if policy is None:
        fits_declared = jnp.result_type(op.policy.operand_dtype, *dtypes) == op.policy.operand_dtype
        return (op.policy if fits_declared else FP32).with_output(jnp.result_type(*dtypes))
    if not isinstance(policy, PrecisionPolicy):
        raise TypeError(f"policy: expected None or a PrecisionPolicy such as pk.FP32, got {policy!r}")
    accepted = [dataclasses.replace(x, name=policy.name, output_dtype=dtype) for x in op.policies for dtype in FLOATS]
    if policy not in accepted:
        got = policy if policy in PRESETS.values() else dataclasses.asdict(policy)
        raise ValueError(f"policy: {op.__name__} expects one of {list(op.policies)} with any float output, got {got}")
    return policy
