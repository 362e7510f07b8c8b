"""The walk as XLA loops: over tiles of classes and, inside, over tiles of tokens.

The last tile of classes moves back to end with the row, and masks what it shares with the one before.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import PyTree

from pallas_kernels.core import vma
from pallas_kernels.core.types import Index
from pallas_kernels.ops.fused_loss import projection
from pallas_kernels.ops.fused_loss.plan import Head, HeadOptions, Plan, with_hidden
from pallas_kernels.ops.fused_loss.walk import Batch, Job, SavedLogits, Tile, Visited, Walked, classes_to_save


class _Carry(NamedTuple):
    """Inside the loop over tokens, `parts` and the layers' gradients are those of one tile of classes."""

    parts: PyTree
    state: PyTree
    saved: SavedLogits
    gradients: tuple[Head, ...]


def _update(whole: jax.Array, part: jax.Array, row: Index = 0, column: Index = 0) -> jax.Array:
    return lax.dynamic_update_slice(whole, part.astype(whole.dtype), (jnp.int32(row), jnp.int32(column)))


def _width(plan: Plan) -> int:
    """Equal tiles need no mask, which would cost a CPU a pass over each. Other devices prefer aligned ones."""
    most = min(plan.config.classes, plan.classes)
    divisors = (x for x in range(most, most // 2, -1) if plan.classes % x == 0)
    return next(divisors, most) if plan.backend.platform == "cpu" else most


class _Walk:
    def __init__(self, plan: Plan, job: Job, batch: Batch) -> None:
        self.plan = plan
        self.job = job
        self.batch = batch
        self.height = plan.config.compute_tokens
        self.width = _width(plan)
        self.tiles = pl.cdiv(plan.classes, self.width)
        self.parts_like = job.parts_like(len(plan.heads))

    def varying(self, tree: PyTree) -> PyTree:
        return vma.vary_over(tree, vma.varying_axes(self.batch))

    def classes_of(self, layers: Sequence[Head], first: jax.Array) -> list[Head]:
        """One tile of each kernel and bias."""

        def cut(x: jax.Array | None, axis: int) -> jax.Array | None:
            return None if x is None else lax.dynamic_slice_in_dim(x, first, self.width, axis)

        each = zip(self.plan.heads, layers, strict=False)
        return [Head(x.hidden, cut(x.kernel, options.class_dimension), cut(x.bias, 1)) for options, x in each]

    def rows_of(self, tree: PyTree, row: jax.Array) -> PyTree:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, row, self.height), tree)

    def add_gradients(self, n: int, sums: Head, head: Head, visited: Visited, row: jax.Array) -> Head:
        """Multiplies one tile's `dz` out, for head number `n`."""
        options, dz = self.plan.heads[n], visited.dz[n]
        if dz is None:
            return sums
        d_hidden, d_kernel, d_bias = sums
        operand = dz.astype(projection.operand_dtype(self.plan))
        if d_hidden is not None:
            earlier = self.rows_of(d_hidden, row)
            earlier = earlier if visited.kept is None else earlier * visited.kept
            own = projection.hidden_gradient(self.plan, options, operand, head.kernel)
            d_hidden = _update(d_hidden, earlier + own, row)
        if d_kernel is not None:
            d_kernel += projection.kernel_gradient(self.plan, options, head.hidden, operand)
        if d_bias is not None:
            d_bias += dz.sum(0, keepdims=True)
        return Head(d_hidden, d_kernel, d_bias)

    def one_tile_of_classes(self, carry: _Carry, low: jax.Array, loads: bool, saves: bool) -> tuple[_Carry, PyTree]:
        """That which has the classes from `low` on. It gives the job's parts."""
        plan, job = self.plan, self.job
        first = jnp.minimum(low, plan.classes - self.width)
        is_new = first + jnp.arange(self.width, dtype=jnp.int32)[None] >= low if plan.classes % self.width else None
        layers = self.classes_of(self.batch.heads, first)

        def project(options: HeadOptions, head: Head) -> jax.Array:
            product = projection.product(plan, options, head.hidden, head.kernel)
            return projection.logits(plan, options, product, head.bias, is_new)

        def one_tile(i: jax.Array, inner: _Carry) -> _Carry:
            row = i * self.height
            heads = [head._replace(hidden=self.rows_of(head.hidden, row)) for head in layers]
            if loads:
                logits = [lax.dynamic_slice(x, (row, low), (self.height, self.width)) for x in job.saved]
            else:
                logits = list(map(project, plan.heads, heads))
            tile = Tile(logits, first, low, high=first + self.width)
            visited = job.visit(tile, self.rows_of(job.given, row), self.rows_of(inner.state, row))

            update = functools.partial(_update, row=row)
            gradients = (self.add_gradients(n, x, heads[n], visited, row) for n, x in enumerate(inner.gradients))
            return _Carry(
                parts=jax.tree.map(update, inner.parts, visited.parts),
                state=jax.tree.map(update, inner.state, visited.state),
                saved=tuple(map(functools.partial(update, column=low), inner.saved, logits)) if saves else inner.saved,
                gradients=tuple(gradients),
            )

        parts = jax.tree.map(lambda _: jnp.ones((self.batch.tokens, 1), jnp.float32), self.parts_like)
        earlier = self.classes_of(carry.gradients, first)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), earlier)
        start = self.varying(
            carry._replace(parts=parts, gradients=tuple(with_hidden(zeros, (x.hidden for x in earlier))))
        )
        tiles = jnp.int32(self.batch.unmasked_tiles(self.height))
        first_tile = jnp.zeros_like(tiles)  # A constant has no mesh, which `vmap` over an explicit axis needs.
        inner = lax.fori_loop(first_tile, tiles, one_tile, start)

        def store(whole: jax.Array | None, old: jax.Array, new: jax.Array, axis: int) -> jax.Array | None:
            if whole is None:
                return None
            new = new.astype(whole.dtype)
            merged = new if is_new is None else jnp.where(is_new if axis else is_new.T, new, old)
            return lax.dynamic_update_slice_in_dim(whole, merged, first, axis)

        def stored(options: HeadOptions, whole: Head, old: Head, new: Head) -> Head:
            kernel = store(whole.kernel, old.kernel, new.kernel, options.class_dimension)
            return Head(new.hidden, kernel, store(whole.bias, old.bias, new.bias, 1))

        gradients = tuple(map(stored, plan.heads, carry.gradients, earlier, inner.gradients))
        return inner._replace(parts=None, gradients=gradients), jax.tree.map(lambda x: x[:, 0], inner.parts)


def _zero_gradients(head: Head, dtypes: Head) -> Head:
    dtypes = dtypes._replace(hidden=None if dtypes.hidden is None else jnp.float32)
    return Head(*(None if dtype is None else jnp.zeros(x.shape, dtype) for x, dtype in zip(head, dtypes, strict=True)))


def walk(plan: Plan, job: Job, batch: Batch) -> Walked:
    loops = _Walk(plan, job, batch)
    end = loops.tiles * loops.width
    to_save = classes_to_save(job, batch, end, loops.width)
    carry = _Carry(
        parts=None,
        state=jax.tree.map(lambda start: start.array(batch.tokens), job.start),
        saved=tuple(jnp.zeros((batch.tokens, to_save), jnp.float32) for _ in plan.heads) if to_save else (),
        gradients=tuple(map(_zero_gradients, batch.heads, job.wanted)),
    )
    carry = loops.varying(carry)

    parts = []
    boundary = to_save or job.saved_classes
    for start, stop, is_saved in ((0, boundary, True), (boundary, end, False)):
        if start < stop:
            step = functools.partial(
                loops.one_tile_of_classes, loads=is_saved and not to_save, saves=is_saved and bool(to_save)
            )
            carry, own = lax.scan(step, carry, jnp.arange(start, stop, loops.width, dtype=jnp.int32))
            parts.append(own)

    gradients = tuple(x if x.hidden is None else x._replace(hidden=x.hidden[None]) for x in carry.gradients)
    states = jax.tree.map(lambda x: x[None], carry.state)
    return Walked(jax.tree.map(lambda *x: jnp.concatenate(x).T, *parts), states, carry.saved, gradients)
