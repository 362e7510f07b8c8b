"""The shape of a TPU's registers, and arithmetic on tile sizes."""

import dataclasses
from typing import Any

import numpy as np
from jax.typing import DTypeLike

LANES = 128
SUBLANES = 8
MIB = 2**20


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def sublanes(*dtypes: DTypeLike) -> int:
    """The rows in one register of the narrowest of `dtypes`."""
    return SUBLANES * max(1, 4 // min(np.dtype(dtype).itemsize for dtype in dtypes))


def check_multiples(config: Any, **multiples: int) -> None:
    """Checks that each field of the dataclass `config` is a positive multiple of the number given for it."""
    for name, value in dataclasses.asdict(config).items():
        if type(value) is not int or value <= 0 or value % multiples[name]:
            raise ValueError(f"{name}: expected a positive multiple of {multiples[name]}, got {value!r}")
