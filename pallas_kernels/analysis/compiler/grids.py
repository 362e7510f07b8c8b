"""Checks that a kernel's blocks stay in their arrays, and write all of each output, once and without a race."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.analysis import primitives, walker
from pallas_kernels.analysis.cost import memory, pipeline, pricing
from pallas_kernels.analysis.cost.pipeline import Pipeline, Window
from pallas_kernels.analysis.walker import Eqn, Jaxpr, Var
from pallas_kernels.pallas import tiling


class Problem(NamedTuple):
    """A finding about a whole kernel, before that kernel's name and place are added."""

    kind: str
    message: str
    fix: str


def problems(call: Pipeline, caller: Jaxpr) -> Iterator[Problem]:
    """What is wrong with the blocks of `call`, which is one of the equations of `caller`."""
    kernel = call.kernel
    outputs = [window for window in call.windows if window.is_output]
    aliased = {output for _, output in kernel.params["input_output_aliases"]}
    # A grid whose length is computed is there to skip work, and so some of its output.
    is_grid_static = not kernel.params["grid_mapping"].num_dynamic_grid_bounds
    for window in call.windows:
        if _splits_a_1d_register(window):
            message = f"the 1-D block of {window.mapping.origin} is not a whole number of registers."
            yield Problem("1d-block", message, "Make the array 2-D.")
        if call.num_steps and pricing.leaves_array(window):
            message = f"the index map of {window.mapping.origin} leaves the array."
            yield Problem("block-index", message, "Clamp the index, or shorten the grid.")

    for position, (window, var) in enumerate(zip(outputs, kernel.outvars, strict=True)):
        is_padded = any(any(getattr(dim, "padding", ())) for dim in window.mapping.block_shape)
        if not call.num_steps or is_padded or memory.space_of(window.mapping.block_aval) == "hbm":
            continue
        origin = window.mapping.origin
        if window.is_known and _revisits_a_block(window, call.num_steps):
            message = f"it leaves a block of {origin} and later returns to it."
            yield Problem("output-revisit", message, "Put reduction axes last.")

        readers = list(_readers(var, caller))
        if not readers:  # It serves as scratch.
            continue
        for axis in _racing_axes(call, window):
            message = (
                f'axis {axis} of the grid is marked "parallel", but its steps write the same block of {origin}. '
                "Two cores, as on v5p, would overwrite each other's results."
            )
            yield Problem("parallel-reduction", message, 'Mark that axis "arbitrary".')
        if window.is_known and is_grid_static and position not in aliased and not pricing.leaves_array(window):
            written = _written(window, _extent_read(var, readers))
            if not written.all():
                message = (
                    f"the grid reaches only {np.count_nonzero(written):,} of the {written.size:,} blocks of {origin}. "
                    "The others hold garbage."
                )
                fix = "Make the grid cover the output, with pl.cdiv; or alias it to an input that holds the rest."
                yield Problem("unwritten-output", message, fix)


def _splits_a_1d_register(window: Window) -> bool:
    shape = window.mapping.array_aval.shape
    if len(shape) != 1 or memory.space_of(window.mapping.block_aval) != "vmem":
        return False
    (size,) = window.sizes
    return size < shape[0] and size % (tiling.SUBLANES * tiling.LANES) != 0


def _block_numbers(window: Window, num_steps: int) -> np.ndarray:
    """For each step, a number that tells its block from the others."""
    if not window.starts:  # A scalar.
        return np.zeros(num_steps, int)
    return np.unique(np.stack(window.known_starts, axis=1), axis=0, return_inverse=True)[1].ravel()


def _revisits_a_block(window: Window, num_steps: int) -> bool:
    visits = _block_numbers(window, num_steps)[window.moves(np.arange(num_steps), if_unknown=False)]
    return len(np.unique(visits)) < len(visits)


def _racing_axes(call: pipeline.Pipeline, window: Window) -> Iterator[int]:
    """The parallel axes along which two steps write the same block, as the user numbers them."""
    semantics = getattr(call.kernel.params["compiler_params"], "dimension_semantics", None) or ()
    added_by_vmap = call.kernel.params["grid_mapping"].vmapped_dims
    own_axes = [axis for axis in range(len(call.grid)) if axis not in added_by_vmap]
    parallel = [
        axis for axis, kind in zip(own_axes, semantics, strict=False) if getattr(kind, "value", kind) == "parallel"
    ]
    if not parallel:
        return
    index_map = window.mapping.index_map_jaxpr
    blocks = _block_numbers(window, call.num_steps) if window.is_known else None
    for axis in parallel:
        if blocks is None:
            is_shared = not list(_readers(walker.inputs(index_map)[axis], index_map))
        else:
            ids = np.unravel_index(np.arange(call.num_steps), call.grid)[axis]
            is_shared = len(np.unique(blocks * call.grid[axis] + ids)) > blocks.max() + 1
        if is_shared and call.grid[axis] > 1:
            yield own_axes.index(axis)


def _written(window: Window, extent: list[int]) -> np.ndarray:
    """Whether each block that begins within `extent` is written. Blocks that overlap are cut at each other's edges."""
    edges = []
    for starts, size, end, dim in zip(
        window.known_starts, window.sizes, extent, window.mapping.block_shape, strict=True
    ):
        cuts = np.concatenate([[0], starts, starts + size]) if isinstance(dim, pl.Element) else np.arange(0, end, size)
        edges.append(np.unique(cuts[cuts < end]))
    written = np.zeros([len(x) for x in edges], bool)
    if not edges:  # A scalar.
        return ~written
    corners = np.unique(np.stack(window.known_starts, axis=1), axis=0)
    firsts = np.stack([np.searchsorted(x, corners[:, axis]) for axis, x in enumerate(edges)], axis=1)
    stops = np.stack(
        [np.searchsorted(x, corners[:, axis] + window.sizes[axis]) for axis, x in enumerate(edges)], axis=1
    )
    for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True):
        written[tuple(map(slice, first, stop))] = True
    return written


def _extent_read(var: Var, readers: list[Eqn | None]) -> list[int]:
    """How far along each axis an output matters. A slice may cut its end off, and a `where` may replace any part."""
    extent = [0] * var.aval.ndim
    for reader in readers:
        name = reader and reader.primitive.name
        if name != "select_n":
            limits = reader.params["limit_indices"] if reader and name == "slice" else var.aval.shape
            extent = list(map(max, extent, limits))
    return extent


def _readers(var: Var, jaxpr: Jaxpr) -> Iterator[Eqn | None]:
    """The equations that read a variable, inside calls too. None stands for the jaxpr's caller."""
    body = walker.body_of(jaxpr)
    if any(x is var for x in body.outvars):
        yield None
    for eqn in body.eqns:
        for position in (position for position, x in enumerate(eqn.invars) if x is var):
            if eqn.primitive.name == "jit":
                yield from _readers(walker.inputs(eqn.params["jaxpr"])[position], eqn.params["jaxpr"])
            elif eqn.primitive.name in primitives.ANNOTATIONS:
                yield from _readers(eqn.outvars[position], jaxpr)
            else:
                yield eqn
