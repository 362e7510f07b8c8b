"""The shape of a TPU's registers, and arithmetic on tile sizes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.core.types import ShapeAndDtype

# A register holds 8 × 128 words of 32 bits.
SUBLANES = 8
LANES = 128
MIB = 2**20

Size = TypeVar("Size", int, np.ndarray)


def round_up(n: Size, multiple: int) -> Size:
    return (n + multiple - 1) // multiple * multiple


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def even_tile(size: int, most: int, multiple: int = LANES) -> int:
    """The smallest tile that covers `size` in as few steps as a tile of `most` does, so that the last is not tiny."""
    largest = max(most // multiple * multiple, multiple)
    steps = max(pl.cdiv(size, largest), 1)
    return max(round_up(pl.cdiv(size, steps), multiple), multiple)


def dividing_tile(size: int, most: int, multiple: int = LANES) -> int:
    """The largest tile of at most `most` that divides `size` and is a `multiple`; or 0 if there is none."""
    return max((tile for tile in range(multiple, min(size, most) + 1, multiple) if size % tile == 0), default=0)


def sublanes(*dtypes: DTypeLike) -> int:
    """The rows in one register of the narrowest of `dtypes`."""
    narrowest = min(np.dtype(dtype).itemsize for dtype in dtypes)
    return SUBLANES * max(1, 4 // narrowest)


def loadable(x: jax.Array) -> jax.Array:
    """`x` in a dtype that a TPU can load, which float16 is not."""
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


def loaded_itemsize(*arrays: ShapeAndDtype) -> int:
    """The bytes of the widest element of these arrays, once they are `loadable`."""
    return max(4 if x.dtype == jnp.float16 else x.dtype.itemsize for x in arrays)


def nbytes(*arrays: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def padded_bytes(shape: Sequence[int], dtype: DTypeLike) -> int:
    """The size of an array once its last two axes fill whole registers."""
    *leading, rows, lanes = 1, 1, *shape
    return math.prod(leading) * round_up(rows, sublanes(dtype)) * round_up(lanes, LANES) * np.dtype(dtype).itemsize


def padded(x: jax.Array, *sizes: int) -> jax.Array:
    """`x` with zeros that extend its last axes to `sizes`."""
    shape = (*x.shape[: -len(sizes)], *sizes)
    if shape == x.shape:
        return x
    return jnp.pad(x, [(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)])


def check_multiples(config: Any, **multiples: int) -> None:
    """Checks that each field of the dataclass `config` is a positive multiple of the number given for it."""
    for name, value in dataclasses.asdict(config).items():
        if type(value) is not int or value <= 0 or value % multiples[name]:
            raise ValueError(f"{name}: expected a positive multiple of {multiples[name]}, got {value!r}")
