"""Makes a kernel differentiable, from its forward pass, its backward pass, and the transpose of that.

Every op gets the same behaviour from here, in every implementation:

- The backward pass is told which gradients someone asked for, so that it can skip the others.
- Inside `shard_map`, a replicated argument's gradient is summed over devices in float32, whatever its dtype.
- An operand may be a `gathered.Gathered`. The three passes see an array in its place.
- A gradient is linear in its cotangent, and can be differentiated in that: in per-example loss weights, say.
- A second derivative in the op's own arguments raises.

There are two `custom_vjp`s. `_forward` is the op, and its derivative calls `_backward`. That is linear in the
cotangents, so its own derivative is its transpose, the op's `tangent` rule.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jaxtyping import PyTree

from pallas_kernels.core import gathered, vma
from pallas_kernels.core.op import standard_promotion

Plan = Any  # All that is static about a call. Each op has its own hashable type for it.

# Each op chooses the structure of these.
Operands: TypeAlias = PyTree
Outputs: TypeAlias = PyTree
Residuals: TypeAlias = PyTree

# These have the structure of the operands or of the outputs. None stands for zeros.
Gradients: TypeAlias = PyTree
Tangents: TypeAlias = PyTree
Cotangents: TypeAlias = PyTree

# These have one leaf for each argument.
Primals: TypeAlias = PyTree[CustomVJPPrimal]  # Its value, and whether it is being differentiated.
Requests: TypeAlias = PyTree[jax.Array]  # Whether its gradient is wanted; see `values_and_requests`.
GradientDtypes: TypeAlias = PyTree[np.dtype]  # The dtype of its gradient, or None if that is not wanted.


class Rules(NamedTuple):
    """The three passes of an op.

    Attributes:
      forward: gives the outputs, and the residuals that the other two need.
      backward: gives this device's share of the operands' gradients, from the outputs' cotangents.
      tangent: the transpose of `backward`. It gives the outputs' tangents, from the operands'.
      specialise: gives the plan for all three once it is known which gradients are wanted, so that the forward pass can
        prepare for them. The residuals must keep their structure. An enclosing derivative may then want others.
      saves_outputs: if True, the other two passes get the pair of the outputs and the residuals.
      checkpoint_name: names both, for a remat policy.
    """

    forward: Callable[[Plan, Operands], tuple[Outputs, Residuals]]
    backward: Callable[[Plan, Operands, Residuals, Cotangents, GradientDtypes], Gradients]
    tangent: Callable[[Plan, Operands, Residuals, Tangents], Tangents]
    specialise: Callable[[Plan, GradientDtypes], Plan] = lambda plan, _: plan
    saves_outputs: bool = False
    checkpoint_name: str | None = None


def apply(rules: Rules, plan: Hashable, operands: Operands) -> Outputs:
    """The outputs of `rules.forward`, differentiable in `operands`."""
    outputs, _ = _forward(rules, plan, False, operands)
    return outputs


# The pieces of `apply`, for code that writes its own `custom_vjp` with `symbolic_zeros=True`.


def values_and_requests(primals: Primals) -> tuple[PyTree, Requests]:
    """Unpacks the arguments of a `custom_vjp`'s forward rule.

    A request is an empty array of its argument's type, whose shape says whether the gradient is wanted. A tree with
    None for the unwanted ones would be simpler, but when one traced call is differentiated in two ways, JAX keeps only
    the latest structure of its residuals, and a gradient silently becomes 0.
    """

    def request(primal: CustomVJPPrimal) -> jax.Array:
        shape = (0, 1) if primal.perturbed else (0, 0)
        empty = jnp.zeros(shape, primal.value.dtype)
        return vma.vary_over(empty, vma.varying_axes(primal.value))

    values = jax.tree.map(lambda primal: primal.value, primals)
    return values, jax.tree.map(request, primals)


def named(tree: PyTree, name: str | None) -> PyTree:
    """`tree`, which a remat policy can then save by that name. It must be named in the forward rule itself."""
    return tree if name is None else jax.tree.map(lambda x: checkpoint_name(x, name), tree)


def is_wanted(request: jax.Array) -> bool:
    """Whether the gradient of the request's argument is wanted."""
    return request.shape[1] == 1


def gradient_dtypes(requests: Requests) -> GradientDtypes:
    """For each argument, the dtype in which to compute its gradient, or None if that is not wanted."""
    all_axes = vma.varying_axes(requests)

    def dtype(request: jax.Array) -> np.dtype | None:
        if not is_wanted(request):
            return None
        is_replicated = vma.varying_axes(request) != all_axes
        return jnp.dtype(jnp.float32) if is_replicated else request.dtype

    return jax.tree.map(dtype, requests)


def finish_gradients(requests: Requests, gradients: Gradients) -> Gradients:
    """Sums each wanted gradient over the devices that share its argument, and gives it that argument's type."""

    def finish(gradient: jax.Array | None, request: jax.Array | None) -> jax.Array | None:
        if gradient is None or request is None or not is_wanted(request):
            return None
        if shared := vma.varying_axes(gradient) - vma.varying_axes(request):
            gradient = lax.psum(gradient.astype(jnp.float32), vma.sorted_axes(shared))
        return vma.vary_over(gradient.astype(request.dtype), vma.varying_axes(request))

    return jax.tree.map(finish, gradients, requests, is_leaf=_is_none)


def without_symbolic_zeros(cotangents: Cotangents) -> Cotangents:
    """`cotangents` with None in place of JAX's symbolic zeros."""
    return jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, cotangents)


def with_zeros(sparse: PyTree, like: PyTree) -> PyTree:
    """`sparse` with real zeros in place of None, wherever `like` has an array."""

    def fill(x: jax.Array | None, model: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, model) if x is None else x

    return jax.tree.map(fill, sparse, like, is_leaf=_is_none)


def pull_back(
    rules: Rules, plan: Hashable, operands: Operands, residuals: Residuals, requests: Requests, cotangents: Cotangents
) -> Gradients:
    """The body of a `custom_vjp`'s backward rule: the finished gradients of the operands."""
    dtypes = _StaticDtypes(gradient_dtypes(requests))
    operands, cotangents = vma.vary_alike((operands, without_symbolic_zeros(cotangents)))
    gradients = _backward(rules, plan, dtypes, _Point(operands, residuals), cotangents)
    return finish_gradients(requests, gradients)


def _is_none(x: object) -> bool:
    return x is None


# The op and its derivative.


class _SavedByForward(NamedTuple):
    operands: Operands
    residuals: Residuals
    requests: Requests


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
@standard_promotion
def _forward(rules: Rules, plan: Hashable, keeps_residuals: bool, operands: Operands) -> tuple[Outputs, Residuals]:
    outputs, residuals = rules.forward(plan, gathered.gather(operands))
    return outputs, residuals if keeps_residuals else None


def _specialised(rules: Rules, plan: Hashable, keeps_residuals: bool, requests: Requests) -> Hashable:
    """If the residuals are kept, an inner derivative has already settled what they are."""
    return plan if keeps_residuals else rules.specialise(plan, gathered.gradient_dtypes(gradient_dtypes(requests)))


def _forward_fwd(
    rules: Rules, plan: Hashable, keeps_residuals: bool, primals: Primals
) -> tuple[tuple[Outputs, Residuals], _SavedByForward]:
    operands, requests = values_and_requests(primals)
    plan = _specialised(rules, plan, keeps_residuals, requests)
    # Going through `_forward` again keeps an enclosing derivative out of the kernel.
    outputs, residuals = named(_forward(rules, plan, True, operands), rules.checkpoint_name)
    saved = _SavedByForward(operands, (outputs, residuals) if rules.saves_outputs else residuals, requests)
    return (outputs, residuals if keeps_residuals else None), saved


def _forward_bwd(
    rules: Rules, plan: Hashable, keeps_residuals: bool, saved: _SavedByForward, cotangents: Cotangents
) -> tuple[Gradients]:
    of_outputs, _ = cotangents  # Only `_backward` reads the residuals, and it gives them no cotangent.
    plan = _specialised(rules, plan, keeps_residuals, saved.requests)
    return (pull_back(rules, plan, saved.operands, saved.residuals, saved.requests, of_outputs),)


_forward.defvjp(_forward_fwd, _forward_bwd, symbolic_zeros=True)


# The backward pass and its derivative.


class _StaticDtypes:
    """Carries a pytree of dtypes past `custom_vjp`, which wants to hash its static arguments."""

    def __init__(self, tree: GradientDtypes) -> None:
        self.tree = tree


class _Point(NamedTuple):
    """Where the op is differentiated."""

    operands: Operands
    residuals: Residuals


class _SavedByBackward(NamedTuple):
    point: _Point
    point_requests: Requests
    cotangent_requests: Requests


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
@standard_promotion
def _backward(rules: Rules, plan: Hashable, dtypes: _StaticDtypes, point: _Point, cotangents: Cotangents) -> Gradients:
    operands = gathered.gather(point.operands)
    gradients = rules.backward(plan, operands, point.residuals, cotangents, gathered.gradient_dtypes(dtypes.tree))
    return gathered.scatter(point.operands, gradients)


def _backward_fwd(
    rules: Rules, plan: Hashable, dtypes: _StaticDtypes, point_primals: Primals, cotangent_primals: Primals
) -> tuple[Gradients, _SavedByBackward]:
    point, point_requests = values_and_requests(point_primals)
    cotangents, cotangent_requests = values_and_requests(cotangent_primals)
    gradients = _backward(rules, plan, dtypes, point, cotangents)
    return gradients, _SavedByBackward(point, point_requests, cotangent_requests)


@standard_promotion
def _backward_bwd(
    rules: Rules, plan: Hashable, _: _StaticDtypes, saved: _SavedByBackward, tangents: Tangents
) -> tuple[None, Tangents]:
    """A cotangent of the operands' gradients is a tangent of the operands."""
    if any(map(is_wanted, jax.tree.leaves(saved.point_requests))):
        raise NotImplementedError(
            "pallas_kernels ops have no second derivative in their own arguments. A gradient can be differentiated in "
            "what multiplies an op's output, such as loss weights. For a Hessian, write that op in plain JAX."
        )
    operands, tangents = gathered.gather((saved.point.operands, without_symbolic_zeros(tangents)))
    of_outputs = rules.tangent(plan, operands, saved.point.residuals, tangents)
    return None, finish_gradients(saved.cotangent_requests, of_outputs)


_backward.defvjp(_backward_fwd, _backward_bwd, symbolic_zeros=True)
