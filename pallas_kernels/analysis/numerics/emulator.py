"""Runs a function with another chip's rounding.

The function is traced, and `substitutes` replaces each equation that the chip would round differently. The backward
pass is that of the original program, emulated in its turn.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jaxtyping import PyTree

from pallas_kernels.analysis import private, tracing, walker
from pallas_kernels.analysis.numerics import substitutes
from pallas_kernels.analysis.walker import OpenJaxpr
from pallas_kernels.core import autodiff, chips

ByPosition = dict[int, jax.Array]  # Some of a list's arrays.


def emulate(fn: Callable[..., PyTree], on: str = "v6e") -> Callable[..., PyTree]:
    """Makes a function round as another chip would.

    Dots and convolutions round their operands, and float32 exp, log, tanh and division carry the chip's documented
    error, the same on every run. Pallas TPU kernels are interpreted. A product with a vector is rounded too, although
    older TPUs are known to have kept float32 there.

    Args:
      fn: any JAX function, with or without Pallas TPU kernels in it.
      on: the chip: "v5e", "v5p", "v6e", "7x" or "h100".

    Returns:
      A function with the arguments and results of `fn`. It works under `jit`, `vmap` and `grad`, whose backward pass is
      emulated too, but not in forward mode.

    Raises:
      ValueError: if `on` is unknown.
    """
    chips.check_tpu_or_h100(on)

    @functools.wraps(fn, updated=())
    def emulated(*args: PyTree, **kwargs: PyTree) -> PyTree:
        with tracing.for_chip(on, emulated=True):
            traced = tracing.trace(fn, *args, **kwargs)
        # What `fn` closes over may be differentiated too, so it becomes an argument.
        inputs = (*walker.consts_of(traced.jaxpr), *traced.arrays)
        arrays = [x if isinstance(x, jax.Array | jax.Ref) else jnp.asarray(x) for x in inputs]
        flat_outputs = _run(walker.body_of(traced.jaxpr), on, *arrays)
        outputs: tracing.Outputs = jax.tree.unflatten(traced.output_tree, flat_outputs)
        _write_back((fn, args, kwargs), outputs.updates)
        return outputs.result

    return emulated


def _write_back(call: PyTree, updates: ByPosition) -> None:
    """Gives the caller's NNX variables the values that the traced copies ended with."""
    remaining = dict(updates)
    start = 0
    for node in jax.tree.leaves(call, is_leaf=_is_nnx_variable):
        leaves, tree = jax.tree.flatten(node)
        positions = range(start, start + len(leaves))
        start = positions.stop
        if _is_nnx_variable(node) and any(position in remaining for position in positions):
            new_leaves = [remaining.pop(position, leaf) for position, leaf in zip(positions, leaves, strict=True)]
            node.set_value(jax.tree.unflatten(tree, new_leaves).get_value())
    if remaining:
        raise ValueError("fn: expected it to change only existing NNX variables in its arguments; return other changes")


def _is_nnx_variable(node: object) -> bool:
    """Told without importing Flax."""
    return hasattr(node, "set_value")


def _evaluate(body: OpenJaxpr, args: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs `body` as it is. Its constants are the first of `args`."""
    num_consts = len(body.constvars)
    return jax.core.eval_jaxpr(body, args[:num_consts], *args[num_consts:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(body: OpenJaxpr, on: str, *args: jax.Array) -> list[jax.Array]:
    """Runs `body` as the chip would."""
    if body.is_high:  # It has high-level primitives, which can be written out only in a closed jaxpr.
        closed = private.expanded(tracing.trace(functools.partial(_evaluate, body), args).jaxpr)
        body = walker.body_of(closed)
        args = (*walker.consts_of(closed), *args)
    return _evaluate(walker.rewrite(body, functools.partial(substitutes.substitute, on=on)), args)


class _Saved(NamedTuple):
    args: tuple[jax.Array, ...]
    requests: autodiff.Requests


def _run_fwd(body: OpenJaxpr, on: str, *primals: CustomVJPPrimal) -> tuple[list[jax.Array], _Saved]:
    args, requests = autodiff.values_and_requests(primals)
    return _run(body, on, *args), _Saved(args, requests)


def _run_bwd(body: OpenJaxpr, on: str, saved: _Saved, cotangents: list[jax.Array | SymbolicZero]) -> autodiff.Gradients:
    """Differentiates the original program, custom rules included, and then emulates that."""
    wanted = [i for i, request in enumerate(saved.requests) if autodiff.is_wanted(request)]
    nonzero = {i: cotangent for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, SymbolicZero)}

    def backward(args: Sequence[jax.Array], nonzero: ByPosition) -> ByPosition:
        def forward(differentiated: ByPosition) -> ByPosition:
            outputs = _evaluate(body, [differentiated.get(i, x) for i, x in enumerate(args)])
            return {i: outputs[i] for i in nonzero}

        _, pull_back = jax.vjp(forward, {i: args[i] for i in wanted})
        (gradients,) = pull_back(nonzero)
        return gradients

    gradients = emulate(backward, on)(saved.args, nonzero)
    return autodiff.finish_gradients(saved.requests, tuple(gradients.get(i) for i in range(len(saved.args))))


_run.defvjp(_run_fwd, _run_bwd, symbolic_zeros=True)
