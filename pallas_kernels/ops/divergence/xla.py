"""Runs a program with XLA."""

import functools
from collections.abc import Sequence

import jax
from jaxtyping import PyTree

from pallas_kernels.ops.divergence.plan import Block, Plan
from pallas_kernels.ops.divergence.sweep import Out, Program, in_slabs, on_whole_rows, totals_of

_SLAB_ELEMENTS = 2**18


def holds_whole_rows(inputs: Sequence[jax.Array], block: Block) -> bool:
    return True


def run(program: Program, inputs: Sequence[jax.Array], row: PyTree, _: Block, plan: Plan) -> Out:
    """XLA's CPU compiler stores a pass's terms before it sums them, so there we take rows that fit the cache."""
    rows, classes = inputs[0].shape
    height = max(_SLAB_ELEMENTS // classes, 1)
    if plan.backend.platform == "cpu" and rows > 2 * height and totals_of(program, inputs, row) is not None:
        return in_slabs(functools.partial(on_whole_rows, program), height, inputs, row)
    return on_whole_rows(program, inputs, row)
