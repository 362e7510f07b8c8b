"""The passes as XLA loops: over tiles of classes and, inside, tiles of tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import varying
from pallas_kernels.distillation import tile
from pallas_kernels.distillation.tile import Head, Logits, Pass, Plan
from pallas_kernels.softmax import Row

_WIDTH = 1024


def _over_classes(plan: Plan, heads: Sequence[Head], body: Callable[..., Any], carry: Any) -> Any:
    """Folds `body(carry, project, first, low)`, where `project(hidden states)` gives a tile's logits.

    The last tile moves back to fit, and masks the classes before `low`. It comes first, so that its neighbour
    overwrites what it stores for those.
    """
    width = min(_WIDTH, plan.classes)

    def step(carry: Any, start: jax.Array) -> tuple[Any, None]:
        first, low = jnp.minimum(start, plan.classes - width), start if plan.classes % width else None
        layers = [
            [
                None if x is None else lax.dynamic_slice_in_dim(x, first, width, axis)
                for x, axis in ((head.kernel, form.axis), (head.bias, 1))
            ]
            for form, head in zip(plan.forms, heads, strict=True)
        ]

        def project(hiddens: Sequence[jax.Array]) -> list[Logits]:
            return [
                plan.project(form, Head(x, *layer), first, low)
                for form, x, layer in zip(plan.forms, hiddens, layers, strict=True)
            ]

        return body(carry, project, first, low), None

    starts = jnp.arange(0, plan.classes, width, dtype=jnp.int32)
    return lax.scan(step, varying.over(carry, varying.axes(heads)), starts, reverse=True)[0]


def _tiled(plan: Plan, tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, plan.config.backward_tokens, x.shape[1]), tree)


def _flat(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[2]), tree)


def _pick(picked: jax.Array, z: jax.Array, indices: jax.Array, first: jax.Array, low: Any) -> jax.Array:
    """`tile.pick` by a gather, which a TPU kernel does not have."""
    inside = tile.hits(indices, first, low, z.shape[1])
    return jnp.where(inside, jnp.take_along_axis(z, indices - first, 1, mode="clip"), picked)


def fold(plan: Plan, forward: Pass, heads: Sequence[Head], row: Row, indices: Any) -> tuple[Row, Any]:
    """The pass's final state, and the student's logits at `indices`."""
    given = _tiled(plan, ([head.hidden for head in heads], row, indices))

    def step(carry: Any, project: Callable[..., list[Logits]], first: jax.Array, low: Any) -> Any:
        def one_tile(args: Any) -> Any:
            (state, picked), (hiddens, row, indices) = args
            logits = [x.values for x in project(hiddens)]
            return forward.step(state, row, logits), None if indices is None else _pick(
                picked, logits[0], indices, first, low
            )

        return lax.map(one_tile, (carry, given))

    state = {name: jnp.full((len(heads[0].hidden), 1), x, jnp.float32) for name, x in forward.start.items()}
    picked = None if indices is None else jnp.zeros(indices.shape, jnp.float32)
    return _flat(_over_classes(plan, heads, step, _tiled(plan, (state, picked))))


def gradients(
    plan: Plan, heads: Sequence[Head], row: Row, picks: Any, dtypes: Sequence[Head], scale: bool
) -> tuple[list[Head], Any]:
    """The gradients that are given `dtypes`, those of the hidden states in float32; and that of 1/T if `scale`."""
    wanted = [Head(*(dtype is not None for dtype in head)) for head in dtypes]
    given, width = _tiled(plan, ([head.hidden for head in heads], row, picks)), min(_WIDTH, plan.classes)
    axes = [(form.axis, 1) for form in plan.forms]

    def step(carry: Any, project: Callable[..., list[Logits]], first: jax.Array, low: Any) -> Any:
        d_hiddens, layers, d_scale = carry

        def one_tile(sums: Any, args: Any) -> Any:
            d_hiddens, (hiddens, row, picks) = args
            logits = project(hiddens)
            dz, d_scale = tile.logit_gradients(
                plan, row, [x.values for x in logits], picks, [*map(any, wanted), scale], first, low
            )
            shares = [
                plan.unproject(*x) if any(x[-1]) else Head(None, None, None)
                for x in zip(plan.forms, hiddens, logits, dz, wanted, strict=True)
            ]
            new = ([x[1:] for x in shares], d_scale), [x.hidden for x in shares]
            return jax.tree.map(jnp.add, (sums, d_hiddens), new)

        zeros = jax.tree.map(
            lambda x, axis: jnp.zeros_like(lax.slice_in_dim(x, 0, width, axis=axis), jnp.float32),
            layers,
            _like(layers, axes),
        )
        (sums, d_scale), d_hiddens = lax.scan(one_tile, (zeros, d_scale), (d_hiddens, given))
        layers = jax.tree.map(
            lambda x, y, axis: lax.dynamic_update_slice_in_dim(x, y.astype(x.dtype), first, axis),
            layers,
            sums,
            _like(layers, axes),
        )
        return d_hiddens, layers, d_scale

    start = (
        _tiled(
            plan,
            [
                jnp.zeros(head.hidden.shape, jnp.float32) if on.hidden else None
                for head, on in zip(heads, wanted, strict=True)
            ],
        ),
        [
            tuple(
                None if dtype is None else jnp.zeros_like(x, dtype) for x, dtype in zip(head[1:], own[1:], strict=True)
            )
            for head, own in zip(heads, dtypes, strict=True)
        ],
        jnp.zeros((1, width), jnp.float32) if scale else None,
    )
    d_hiddens, layers, d_scale = _over_classes(plan, heads, step, start)
    return [
        Head(x, *layer) for x, layer in zip(_flat(d_hiddens), layers, strict=True)
    ], d_scale.sum() if scale else None


def _like(layers: Any, axes: Any) -> Any:
    """`axes` without the entries for which `layers` has no array."""
    return jax.tree.map(lambda x, axis: None if x is None else axis, layers, axes, is_leaf=lambda x: x is None)
