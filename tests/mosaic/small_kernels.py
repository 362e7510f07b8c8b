"""Small kernels on both sides of each hazard rule."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

WIDTHS = ("float32", "bfloat16", "int8")


class Case(NamedTuple):
    """A kernel that stores `body(step, *refs)`."""

    name: str
    body: Callable
    inputs: tuple[jax.ShapeDtypeStruct, ...]

    def __call__(self, *arrays):
        def result(step, *arrays):
            return self.body(step, *map(jax.new_ref, arrays))

        def kernel(*refs):
            *in_refs, out_ref = refs
            out_ref[...] = self.body(pl.program_id(0), *in_refs)

        out = jax.eval_shape(result, 0, *arrays)
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(out.shape, out.dtype), grid=(2,))(*arrays)


def case(name, body, dtype, *shapes):
    inputs = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    return Case(f"{name} of {dtype}{list(shapes[0])}", body, inputs)


def slices():
    def sliced(step_size, size, axis, dtype, shape):
        def body(i, x):
            return x[(slice(None),) * axis + (pl.ds(i * step_size, size),)]

        return case(f"{size} from {step_size}i on axis {axis}", body, dtype, shape)

    for dtype in WIDTHS:
        for step_size, size in itertools.product((64, 128), (64, 128)):
            yield sliced(step_size, size, 1, dtype, (32, 512))
        for lanes, step_size, size in itertools.product((64, 128, 256), (1, 4, 8), (1, 32)):
            yield sliced(step_size, size, 0, dtype, (128, lanes))
        for rows, step_size in itertools.product((2, 3, 4, 12), (1, 2, 4)):
            yield sliced(step_size, 2, 0, dtype, (rows, 256))
        yield case("a leading index", lambda i, x: x[i], dtype, (2, 32, 256))
        yield case("a row", lambda i, x: x[i][None], dtype, (32, 256))
        yield case("static slices", lambda i, x: x[3:11, 5:133], dtype, (32, 256))
    for length, step_size in itertools.product((256, 512, 4096), (128, 256, 512, 1024)):
        yield sliced(step_size, 128, 0, "float32", (length,))


_OFFSETS = {
    "sum": lambda i: i * 128 + 256,
    "odd sum": lambda i: i * 128 + 1,
    "difference": lambda i: 256 - i * 128,
    "product": lambda i: i * 16 * 8,
    "square": lambda i: (i * 16) * (i * 8),
    "hint": lambda i: pl.multiple_of(i, 128),
    "weak hint": lambda i: pl.multiple_of(i, 64),
    "doubled hint": lambda i: pl.multiple_of(i, 64) * 2,
    "needless hint": lambda i: pl.multiple_of(i * 128, 2),
    "minimum": lambda i: jnp.minimum(i * 128, 256),
    "maximum": lambda i: jnp.maximum(i * 128, 256),
    "clip": lambda i: jnp.clip(i * 128, 0, 256),
    "negation": lambda i: -(i * -128),
    "choice": lambda i: jnp.where(i > 0, i * 128, 256),
    "shift": lambda i: i << 7,
    "quotient": lambda i: lax.div(i * 256, 2),
    "odd quotient": lambda i: lax.div(i * 128, 2),
    "remainder": lambda i: lax.rem(i * 128, 256),
    "rounding": lambda i: i // 128 * 128,
    "bit mask": lambda i: i & -128,
}


def offsets():
    for name, offset in _OFFSETS.items():
        yield case(f"offset by {name}", lambda i, x, at=offset: x[:, pl.ds(at(i), 128)], "float32", (8, 512))


def strides():
    for dtype, lanes in itertools.product(WIDTHS, (64, 128, 256)):
        yield case("every other row", lambda i, x: x[::2, :], dtype, (64, lanes))
        yield case("every other lane", lambda i, x: x[:, ::2], dtype, (64, lanes))
        yield case("every other matrix", lambda i, x: x[::2], dtype, (4, 32, lanes))


# Each is tried both ways.
_RESHAPES = (
    ((8, 256), (16, 128)),
    ((3, 256), (6, 128)),
    ((32, 512), (32, 4, 128)),
    ((32, 384), (32, 3, 128)),
    ((8, 300), (24, 100)),
    ((32, 128), (64, 64)),
    ((32, 128), (32, 2, 64)),
    ((2, 32, 100), (64, 100)),
    ((4, 2, 100), (8, 100)),
    ((4, 3, 100), (12, 100)),
    ((4, 3, 128), (12, 128)),
    ((32, 128), (32, 1, 128)),
    ((32, 100), (32, 1, 100)),
    ((32, 128), (1, 32, 128)),
    ((32, 128), (32, 128, 1)),
    ((1, 128), (128, 1)),
    ((128,), (1, 128)),
    ((32, 128), (4096, 1)),
    ((32, 128), (1, 4096)),
)
_BOTH_WAYS = (*_RESHAPES, *(pair[::-1] for pair in _RESHAPES))


def reshapes():
    def reshaped(i, x, y):
        """The products keep the reshape from becoming part of a load or a store."""
        return (x[...] * x[...]).reshape(y.shape) * y[...]

    for dtype in WIDTHS:
        for old, new in _BOTH_WAYS:
            yield case(f"reshape to {list(new)}", reshaped, dtype, old, new)
        yield case("a column", lambda i, x: x[0][:, None], dtype, (32, 128))
        yield case("repeated rows", lambda i, x: jnp.repeat(x[...], 2, 0), dtype, (32, 128))
        yield case("repeated lanes", lambda i, x: jnp.repeat(x[...], 2, 1), dtype, (32, 128))


def masks():
    def reshaped(i, x, y):
        return jnp.where((x[...] > 0).reshape(y.shape), y[...], 0)

    for old, new in _BOTH_WAYS:
        yield case(f"mask to {list(new)}", reshaped, "float32", old, new)
    vectors = {
        "a row": lambda i, x: x[0],
        "an iota": lambda i, x: jnp.arange(128) - i,
        "sums of rows": lambda i, x: x[...].sum(1),
        "sums of columns": lambda i, x: x[...].sum(0),
    }
    for (name, vector), axis in itertools.product(vectors.items(), (0, 1)):

        def body(i, x, vector=vector, axis=axis):
            return jnp.where(jnp.expand_dims(vector(i, x) > 0, axis), x[...], 0)

        yield case(f"mask from {name} with a new axis {axis}", body, "float32", (128, 128))


def reductions():
    shapes = ((8, 128), (1, 8, 128), (8, 8, 128), (8, 1, 128), (3, 5, 100), (2, 4, 8, 128))
    for shape, outer in itertools.product(shapes, (jnp.sum, jnp.max)):
        for first, second in itertools.product(range(len(shape)), (*range(len(shape) - 1), None)):

            def body(i, x, outer=outer, first=first, second=second):
                return jnp.atleast_2d(outer(x[...].max(first) * 2, second, keepdims=True))

            yield case(f"{outer.__name__} over {second} after max over {first}", body, "float32", shape)


def gathers():
    for dtype, shape, axis in itertools.product(WIDTHS[:2], ((8, 128), (4, 64), (8, 256), (16, 128)), (0, 1)):

        def body(i, x, axis=axis):
            return jnp.take_along_axis(x[...], x[...].astype(jnp.int32), axis)

        yield case(f"gather along {axis}", body, dtype, shape)


def dots():
    pairs = [(x, x) for x in (*WIDTHS, "int4", "float8_e4m3fn")]
    pairs += [("bfloat16", "float32"), ("bfloat16", "int8"), ("int8", "int4")]
    for pair, precision in itertools.product(pairs, ("default", "highest")):

        def body(i, x, y, precision=precision):
            result = "int32" if jnp.issubdtype(x.dtype, jnp.integer) else "float32"
            return jnp.dot(x[...], y[...], precision=precision, preferred_element_type=result)

        inputs = tuple(jax.ShapeDtypeStruct((128, 128), dtype) for dtype in pair)
        yield Case(f"{precision} dot of {' by '.join(pair)}", body, inputs)


def types():
    for dtype in (*WIDTHS, "float16", "int16"):
        yield case("a copy", lambda i, x: x[...], dtype, (32, 128))
        yield case("a sum", lambda i, x: x[...] + x[...], dtype, (32, 128))
        yield case("a roll", lambda i, x: pltpu.roll(x[...], 3, 1), dtype, (32, 128))


FAMILIES = (slices, offsets, strides, reshapes, masks, reductions, gathers, dots, types)
