"""What `audit` knows of how large a value is. It is rough: whatever is unknown counts as about 1."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.analysis import dots, primitives
from pallas_kernels.analysis.primitives import is_narrow
from pallas_kernels.analysis.walker import Eqn, EqnPath, Var

_KEEPS = primitives.MOVES | primitives.names("abs convert_element_type floor max neg reduce_precision round")
_ONLY_DATA = primitives.names("complex div dot_general mul")
_ANY_POSITION = 2.0**20  # For an integer that is not known.
_MOST_READ = 2**20  # The elements of an array that is looked at.
_MOST_EXACT = 256  # bfloat16 holds every integer up to this.
_MOST_CONSTANTS = 4  # An array with more different values is data.


class Size(NamedTuple):
    """Of one value.

    Attributes:
      magnitude: of its largest element.
      factor: the product of the known scalars by which it was last multiplied, such as a learning rate.
      is_scalar: whether all its elements are one number.
      constants: values of the program's own constants that it holds.
      is_constant: whether it holds nothing else.
      is_position: whether it was made from integers, by sums and products.
      is_known: whether its magnitude is certain.
      blurred_at: where it, or a factor of it, was rounded to 16 bits. The path is empty if it came that way.
      position_at: where positions in it were rounded to their neighbours.
    """

    magnitude: float = 1.0
    factor: float = 1.0
    is_scalar: bool = False
    constants: frozenset[float] = frozenset()
    is_constant: bool = False
    is_position: bool = False
    is_known: bool = False
    blurred_at: EqnPath | None = None
    position_at: EqnPath | None = None


def of_array(x: ArrayLike | jax.ShapeDtypeStruct, is_constant: bool) -> Size:
    """Of an argument, or of a constant. Its values are read if they are at hand, and few."""
    shape, dtype = np.shape(x), getattr(x, "dtype", None) or np.result_type(x)  # type: ignore[arg-type]
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    if not is_integer and not jnp.issubdtype(dtype, jnp.floating):
        return Size()
    size = Size(
        is_scalar=not shape, is_position=is_integer, blurred_at=() if dtype.itemsize <= 2 and not is_integer else None
    )
    is_worth_reading = 0 < math.prod(shape) <= _MOST_READ * (64 if is_integer else 1)
    is_at_hand = not isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer | jax.Ref)
    if not (is_at_hand and getattr(x, "is_fully_addressable", True) and is_worth_reading):
        return size._replace(magnitude=min(jnp.iinfo(dtype).max, _ANY_POSITION)) if is_integer else size

    values = np.asarray(float(x) if isinstance(x, float) else x).astype(np.float64)  # A Python float keeps its range.
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    distinct = np.unique(values) if is_constant else ()
    is_exact = (values == np.round(values)).all() and largest <= _MOST_EXACT
    is_factor = not shape and (is_constant or not is_integer)
    return size._replace(
        magnitude=largest if is_factor else max(largest, 1),
        factor=largest if is_factor else 1.0,
        constants=frozenset(map(float, distinct)) if len(distinct) <= _MOST_CONSTANTS else frozenset(),
        is_constant=is_constant,
        is_known=True,
        blurred_at=None if is_factor or is_exact else size.blurred_at,
    )


def either(*options: Size) -> Size:
    """Of a value that may be any of these."""
    if not options:
        return Size()
    return Size(
        magnitude=max(x.magnitude for x in options),
        factor=max(x.factor for x in options),
        is_scalar=all(x.is_scalar for x in options),
        # One that was mixed with data before may be a sentinel, which this very choice takes out again.
        constants=frozenset().union(*(x.constants for x in options if x.is_constant or len(options) == 1)),
        is_constant=all(x.is_constant for x in options),
        is_position=any(x.is_position for x in options),
        is_known=all(x.is_known for x in options),
        blurred_at=max((x.blurred_at for x in options if x.blurred_at is not None), key=bool, default=None),
        position_at=next((x.position_at for x in options if x.position_at), None),
    )


def of_result(path: EqnPath, args: Sequence[Size], out: Var) -> Size:
    """Of `out`, a result of the equation that ends `path`."""
    eqn = path[-1]
    dtype = getattr(out.aval, "dtype", np.dtype(bool))
    if not jnp.issubdtype(dtype, jnp.number):
        return Size(is_scalar=not getattr(out.aval, "shape", ()))
    size = _before_rounding(eqn, args, out)
    if size.blurred_at == () and eqn.primitive.name not in _KEEPS:  # Its first use takes the blame.
        size = size._replace(blurred_at=path)
    if not is_narrow(out) or eqn.primitive.name in primitives.MOVES:
        return size

    is_cast = eqn.primitive.name in ("convert_element_type", "iota")
    if is_cast and size.is_position and size.magnitude <= 2 ** (jnp.finfo(dtype).nmant + 1):
        return size
    if is_cast and size.is_position and size.blurred_at is None:
        size = size._replace(position_at=path)
    return size._replace(blurred_at=size.blurred_at or path)


def _before_rounding(eqn: Eqn, args: Sequence[Size], out: Var) -> Size:
    name = eqn.primitive.name
    if name == "iota":
        return Size(max(out.aval.shape[eqn.params["dimension"]] - 1, 1), is_position=True, is_known=True)
    if name in ("gather", "dynamic_slice", "convert_element_type", "real", "imag"):
        return args[0]

    # Operands of another dtype are indices or conditions.
    pairs = zip(eqn.invars, args, strict=True)
    data = [x for var, x in pairs if name in _ONLY_DATA or getattr(var.aval, "dtype", None) == out.aval.dtype]
    merged = either(*data)
    if name in _KEEPS:
        return merged
    computed = merged._replace(constants=frozenset(), is_constant=False)
    if name in ("add", "complex", "sub"):
        return computed
    if name in ("min", "rem", "clamp"):
        return computed._replace(magnitude=min(x.magnitude for x in data[-2:]))
    if name == "mul" or (name == "dot_general" and dots.sizes(eqn).k == 1):
        a, b = data
        return computed._replace(magnitude=a.magnitude * b.magnitude, factor=a.factor * b.factor)
    if name == "div":
        a, b = data
        if b.is_scalar and b.is_known and b.magnitude:
            return computed._replace(magnitude=a.magnitude / b.magnitude, factor=a.factor / b.magnitude)
        return computed._replace(magnitude=max(a.magnitude, 1), factor=1.0, is_known=False)
    if name == "cumsum" and not primitives.is_float(out):
        return Size(out.aval.shape[eqn.params["axis"]], is_position=True)
    if name in primitives.ELEMENTWISE:
        return Size(is_scalar=merged.is_scalar, blurred_at=merged.blurred_at)
    return Size(is_scalar=not out.aval.shape)


def spoiled_constants(size: Size, dtype: np.dtype) -> list[tuple[float, float]]:
    """Each of its constants that `dtype` turns into 0, 1 or an infinity, with what it becomes."""
    with np.errstate(all="ignore"):
        pairs = [(x, float(np.array(x).astype(dtype))) for x in sorted(size.constants) if math.isfinite(x)]
    return [(x, cast) for x, cast in pairs if x != cast and (cast in (0, 1) or not math.isfinite(cast))]
