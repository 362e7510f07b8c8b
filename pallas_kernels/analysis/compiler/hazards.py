"""Finds kernel code that lowers, and that Mosaic's later passes then refuse.

These rules need nothing installed. tests/mosaic/test_hazards.py holds them to the passes, and lists where they differ.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from pallas_kernels.analysis import findings, primitives, walker
from pallas_kernels.analysis.cost import memory
from pallas_kernels.analysis.findings import Finding
from pallas_kernels.analysis.walker import Aval, Eqn, EqnPath, Jaxpr
from pallas_kernels.core.chips import Chip
from pallas_kernels.pallas.tiling import LANES, SUBLANES

# What divides all operands of one of these divides its result.
_KEEPS_DIVISORS = primitives.names("add convert_element_type min neg rem sub")


def find(path: EqnPath, chip: Chip) -> list[Finding]:
    """The hazards in the body of the `pallas_call` that ends `path`."""
    body = path[-1].params["jaxpr"]
    finder = _HazardFinder(chip, path)
    finder.walk(body, [_Facts() for _ in walker.inputs(body)])
    return finder.found


@dataclasses.dataclass(frozen=True)
class _Facts:
    """What the compiler can tell about a value."""

    multiple_of: int = 1  # An integer is provably a multiple of this; 0 for zero itself.
    is_constant: bool = False
    lost_axis: Literal["rows", "lanes"] | None = None  # A vector came from reducing this axis without keepdims.


class _HazardFinder(walker.Walker[_Facts]):
    def __init__(self, chip: Chip, path: EqnPath) -> None:
        self.chip = chip
        self.path = path
        self.found: list[Finding] = []

    def _report(self, kind: str, message: str, fix: str) -> None:
        self.found.append(findings.at(self.path, kind, message, fix))

    def constant(self, value: ArrayLike) -> _Facts:
        is_integer = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu"
        return _Facts(multiple_of=abs(np.asarray(value).item()), is_constant=True) if is_integer else _Facts()

    def primitive(self, eqn: Eqn, args: list[_Facts]) -> Sequence[_Facts]:
        for inner in walker.nested(eqn):
            passed = _passed_unchanged(eqn, inner, args)
            self.walk(inner, passed + [_Facts() for _ in walker.inputs(inner)[len(passed) :]])
        multiple_of = _divisor_of_result(eqn, args)
        is_constant = eqn.primitive.name == "convert_element_type" and args[0].is_constant
        lost_axis = next((x.lost_axis for x in args if x.lost_axis), None)

        def facts(out: Aval) -> _Facts:
            keeps_layout = lost_axis and len(out.shape) == len(eqn.invars[0].aval.shape)
            return _Facts(multiple_of, is_constant, lost_axis if keeps_layout else None)

        return [facts(out.aval) for out in eqn.outvars]

    # Loads and stores.

    def on_get(self, eqn: Eqn, args: list[_Facts]) -> Sequence[_Facts]:
        _ref, *indices = args
        self._check_access(eqn, indices)
        return [_Facts()]

    def on_swap(self, eqn: Eqn, args: list[_Facts]) -> Sequence[_Facts]:
        _ref, _value, *indices = args
        self._check_access(eqn, indices)
        return [_Facts() for _ in eqn.outvars]

    on_addupdate = on_swap

    def _check_access(self, eqn: Eqn, dynamic_indices: list[_Facts]) -> None:
        ref = eqn.invars[0].aval
        if ref.dtype == jnp.float16:
            self._report("float16", "A TPU cannot load or store float16.", "Convert it outside the kernel.")
        indexers = jax.tree.unflatten(eqn.params["tree"], dynamic_indices)
        is_plain_index = len(indexers) == 1 and hasattr(indexers[0], "indices")
        if memory.space_of(ref) != "vmem" or not is_plain_index:
            return
        indices = indexers[0].indices
        if len(indices) == 1:  # A 1-D array is tiled in whole registers, unless it is smaller.
            self._check_offset(indices[0], _tile(ref.shape[0], LANES, SUBLANES * LANES))
        if len(indices) >= 2:
            self._check_offset(indices[-1], LANES)
            if not _rows_are_addressable(ref, indices[-2]):
                self._check_offset(indices[-2], _tile(ref.shape[-2], _packing(ref), SUBLANES))
        self._check_strides(ref, [index.stride if isinstance(index, pl.Slice) else 1 for index in indices])

    def _check_strides(self, ref: Aval, strides: list[int]) -> None:
        if max(strides, default=1) <= 1:
            return
        if _packing(ref) > 1:
            self._report("stride", f"A stride needs 32-bit values, not {ref.dtype}.", "Bitcast the ref to uint32.")
        elif strides[-1] > 1:
            self._report("stride", "The last axis cannot have a stride.", "Transpose the array outside the kernel.")
        elif ref.shape[-1] > LANES:
            message = f"A stride needs a last axis of at most {LANES}, not {ref.shape[-1]}."
            self._report("stride", message, f"Use blocks that are {LANES} wide.")

    def _check_offset(self, index: pl.Slice | _Facts | int, tile: int) -> None:
        start: object = index.start if isinstance(index, pl.Slice) else index
        is_dynamic_and_unaligned = isinstance(start, _Facts) and start.multiple_of % tile != 0
        if is_dynamic_and_unaligned:
            message = f"This dynamic offset is not provably a multiple of {tile}."
            self._report("unaligned-slice", message, "Write it as i * tile, or use a truthful pl.multiple_of.")

    # Changes of shape.

    def on_reshape(self, eqn: Eqn, args: list[_Facts]) -> Sequence[_Facts]:
        return [self._relayout(eqn, args[0], *memory.rows_and_lanes(eqn.outvars[0].aval.shape))]

    def on_broadcast_in_dim(self, eqn: Eqn, args: list[_Facts]) -> Sequence[_Facts]:
        """One that takes the last axis elsewhere, as `x[:, None]` does, first reshapes it to a column."""
        destinations = eqn.params["broadcast_dimensions"]
        moves_last_axis = bool(destinations) and destinations[-1] != len(eqn.outvars[0].aval.shape) - 1
        if not moves_last_axis:
            return [_Facts(args[0].multiple_of)]
        _, lanes = memory.rows_and_lanes(eqn.invars[0].aval.shape)
        return [self._relayout(eqn, args[0], new_rows=lanes, new_lanes=1)]

    def _relayout(self, eqn: Eqn, operand: _Facts, new_rows: int, new_lanes: int) -> _Facts:
        """Checks an equation that may change the last two axes."""
        x = eqn.invars[0].aval
        rows, lanes = memory.rows_and_lanes(x.shape)
        becomes_column = (new_rows, new_lanes) == (lanes, 1)
        is_column_already = becomes_column and operand.lost_axis == "lanes"  # The reduction has left it lying so.
        if x.size == 1 or (rows, lanes) == (new_rows, new_lanes) or is_column_already:
            return _Facts(operand.multiple_of)

        change = f"{x.str_short(short_dtypes=True)} to {list(eqn.outvars[0].aval.shape)}"
        crosses_lanes = lanes not in (1, new_lanes)
        is_aligned = lanes % LANES == 0 and new_lanes % LANES == 0
        splits_words = lanes == new_lanes and rows > 1 and bool(rows % _packing(x) or new_rows % _packing(x))
        if crosses_lanes and x.dtype == jnp.bool_:
            message = f"This reshapes the last axis of a mask, {change}."
            self._report("boolean-reshape", message, "Compare int32 values at the final shape.")
        elif becomes_column:
            if _packing(x) > 1 and self.chip.info.generation < 6:
                message = f"Before v6e only 32-bit values can gain a trailing 1: {change}."
                self._report("reshape", message, "Widen it first.")
        elif crosses_lanes and not is_aligned:
            self._report(
                "reshape",
                f"This moves data across lanes without alignment: {change}.",
                f"Keep the last axis, or make it a multiple of {LANES} on both sides; else reshape outside the kernel.",
            )
        elif splits_words and not is_aligned:
            message = f"This parts rows that share 32-bit words, and they do not fill the lanes: {change}."
            self._report("reshape", message, f"Widen it first, or make the last axis a multiple of {LANES}.")
        return _Facts()

    # Arithmetic.

    def on_reduce_sum(self, eqn: Eqn, args: list[_Facts]) -> Sequence[_Facts]:
        if _cannot_be_summed(eqn, args[0]):
            message = 'This sum of the result of a reduction fails, with "Invalid relayout" or the like.'
            self._report("chained-reduction", message, "Pass keepdims=True, so that every intermediate is 2-D.")
        return self.on_reduce_max(eqn, args)

    def on_reduce_max(self, eqn: Eqn, args: list[_Facts]) -> Sequence[_Facts]:
        axes = _reduced_axes(eqn)
        if not eqn.outvars[0].aval.shape:
            return [_Facts()]
        return [_Facts(lost_axis="lanes" if -1 in axes else "rows" if -2 in axes else None)]

    on_reduce_min = on_reduce_max

    def on_gather(self, eqn: Eqn, args: list[_Facts]) -> Sequence[_Facts]:
        source, indices = (x.aval for x in eqn.invars)
        shape = source.shape
        if _packing(source) != _packing(indices):
            message = f"A gather needs indices as wide as its values, and has {indices.dtype} for {source.dtype}."
            self._report("gather", message, "Widen the values first.")
        for axis in eqn.params["dimension_numbers"].start_index_map:
            register_size = LANES if axis == len(shape) - 1 else SUBLANES
            if shape[axis] > register_size:
                message = f"A gather reaches across one register only, and axis {axis} of {list(shape)} is longer."
                self._report("gather", message, "Compare with an iota, select and sum.")
        return [_Facts()]

    def on_dot_general(self, eqn: Eqn, args: list[_Facts]) -> Sequence[_Facts]:
        lhs, rhs = (x.aval.dtype for x in eqn.invars)
        precision = eqn.params["precision"]
        is_highest = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
        if is_highest and jnp.bfloat16 in (lhs, rhs):
            message = 'bfloat16 operands at precision "highest" fail with "Bad lhs type".'
            fix = "Pass precision=lax.Precision.DEFAULT, which also overrides an ambient setting."
            self._report("dot", message, fix)
        has_integer_dots = self.chip.info.generation < 7  # Later chips convert both operands to floats.
        if has_integer_dots and lhs != rhs and jnp.issubdtype(lhs, jnp.integer) and jnp.issubdtype(rhs, jnp.integer):
            self._report("dot", f"A dot of {lhs} by {rhs} is refused.", "Give both operands the same integer type.")
        return [_Facts()]


def _packing(x: Aval) -> int:
    """How many of its values share a 32-bit word. A mask is as wide as what was compared, which is taken to be 32."""
    return 1 if x.dtype == jnp.bool_ else max(4 // x.dtype.itemsize, 1)


def _tile(size: int, least: int, most: int) -> int:
    """The tile of an axis of this size: the next power of two, within limits."""
    return min(max(pl.next_power_of_2(size), least), most)


def _reduced_axes(eqn: Eqn) -> set[int]:
    """Counted from the end. Reducing an axis of size 1 is only a reshape."""
    shape = eqn.invars[0].aval.shape
    return {axis - len(shape) for axis in eqn.params["axes"] if shape[axis] > 1}


def _cannot_be_summed(eqn: Eqn, operand: _Facts) -> bool:
    """After a reduction has dropped a tiled axis, few sums work but that along the lanes of several rows."""
    shape = eqn.invars[0].aval.shape
    axes = _reduced_axes(eqn)
    if not operand.lost_axis or not axes:
        return False
    sums_one_vector = len(axes) == 1 and not eqn.outvars[0].aval.shape
    if sums_one_vector:
        return operand.lost_axis == "lanes" and axes == {-1}
    return axes != {-1} or shape[-2] == 1


def _divisor_of_result(eqn: Eqn, operands: list[_Facts]) -> int:
    """What Mosaic can prove the result to be a multiple of."""
    name = eqn.primitive.name
    divisors = [x.multiple_of for x in operands]
    if name == "mul":
        return math.prod(divisors) if any(x.is_constant for x in operands) else math.lcm(*divisors)
    if name == "div" and operands[1].is_constant:
        dividend, divisor = divisors
        return dividend // divisor if divisor and dividend % divisor == 0 else 1
    if name == "multiple_of":
        return math.lcm(*eqn.params["values"], *divisors)
    if name == "select_n":
        _which, *cases = divisors
        return math.gcd(*cases)
    if name in _KEEPS_DIVISORS:
        return math.gcd(*divisors)
    return 1


def _passed_unchanged(eqn: Eqn, inner: Jaxpr, args: list[_Facts]) -> list[_Facts]:
    """The operands that become the first inputs of a branch or a loop. Nothing is known of a loop's carry."""
    match eqn.primitive.name:
        case "scan":
            return walker.scan_operands(eqn, args).consts
        case "while":
            operands = walker.while_operands(eqn, args)
            return operands.body_consts if inner is eqn.params["body_jaxpr"] else operands.cond_consts
        case "cond":
            _which, *branch_operands = args
            return branch_operands
        case "run_scoped":
            return args
    return []


def _rows_are_addressable(ref: Aval, rows: pl.Slice | _Facts | int) -> bool:
    """Whether `rows` may begin anywhere: a single row of 32-bit values, or rows of those that are one register wide."""
    if ref.dtype.itemsize == 4 and ref.shape[-1] <= LANES:
        return True
    is_single_row = not isinstance(rows, pl.Slice) or bool(rows.size == 1)
    return is_single_row and ref.dtype.itemsize >= 4
