"""How a chip carries out a dot or a convolution."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels.analysis.walker import Eqn

Format = tuple[int, int]  # Exponent and mantissa bits.
FORMATS: dict[str, Format] = {"BF16": (8, 7), "F16": (5, 10), "TF32": (8, 10), "F32": (8, 23), "F64": (11, 52)}


class Method(NamedTuple):
    """Each operand is split into pieces of `format`, and `passes` products of pieces are summed.

    `asked` says whether the program chose this, or the chip did.
    """

    format: Format
    passes: int
    asked: bool


def format_of(dtype: Any) -> Format:
    """A format that holds every value of `dtype`, or for wide integers the one that they are converted to."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return FORMATS["BF16" if jnp.dtype(dtype).itemsize == 1 else "F32"]
    return jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant


def fits(narrow: Format, wide: Format) -> bool:
    return narrow[0] <= wide[0] and narrow[1] <= wide[1]


def method(eqn: Eqn, on: str) -> Method | None:
    """None if the operands are multiplied as they are: integers, and floats that the matrix unit takes whole."""
    dtypes, precision = [x.aval.dtype for x in eqn.invars[:2]], eqn.params["precision"]
    if not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
        return None
    if isinstance(precision, lax.DotAlgorithm):
        return Method(format_of(precision.lhs_precision_type), precision.num_primitive_operations, True)
    if isinstance(precision, lax.DotAlgorithmPreset) and precision != lax.DotAlgorithmPreset.DEFAULT:
        first, *_, last = precision.name.split("_")
        return Method(FORMATS[first], int(last[1:]) if last[0] == "X" else 1, True) if first in FORMATS else None
    native = FORMATS["TF32" if on == "h100" else "BF16"]
    if all(fits(format_of(dtype), native) for dtype in dtypes) or FORMATS["F64"] in map(format_of, dtypes):
        return None
    level = max((x.value for x in precision), default=0) if isinstance(precision, tuple) else 0
    if level == lax.Precision.HIGHEST.value:
        return Method(FORMATS["F32"], 1, True) if on == "h100" else Method(native, 6, True)
    if level == lax.Precision.HIGH.value and on != "h100":
        return Method(native, 3, True)
    return Method(native, 1, False)


def sizes(eqn: Eqn) -> tuple[int, int, int, int]:
    """The equation as a batch of matrix products: batch, rows, contraction and columns."""
    lhs, rhs, out = (x.aval.shape for x in (*eqn.invars[:2], eqn.outvars[0]))
    if eqn.primitive.name == "conv_general_dilated":
        features, *window = (rhs[axis] for axis in eqn.params["dimension_numbers"].rhs_spec)
        return 1, math.prod(out) // max(features, 1), math.prod(window), features
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    (_, contracted), (_, batched) = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    groups = ragged.rhs_group_dimensions if ragged else ()
    batch, depth, group = (math.prod(rhs[axis] for axis in axes) for axes in (batched, contracted, groups))
    return batch, math.prod(lhs) // max(batch * depth, 1), depth, math.prod(rhs) // max(batch * depth * group, 1)


def contraction(eqn: Eqn) -> int:
    return sizes(eqn)[2]
