"""Which elements of which buffer an access or a copy in a kernel touches."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.analysis.cost import memory
from pallas_kernels.analysis.walker import Aval
from pallas_kernels.pallas import tiling

Transform = (
    Any  # One of a `TransformedRef`'s: an indexer, a reshape, a bitcast and so on. JAX keeps the classes private.
)


class Axis(NamedTuple):
    """One axis of a `View`."""

    size: int | str  # Python for it, if it is not static.
    most: int  # The size cannot exceed this.
    stride: int  # In elements of the buffer.


@dataclasses.dataclass(frozen=True)
class View:
    """A ref, or a part of one. Whatever varies while the kernel runs is held as a Python expression.

    Attributes:
      buffer: the variable that holds the known elements of the whole buffer, in a dict by their flat position.
      space: where the buffer is; see `memory.space_of`.
      dtype: the type of the elements.
      axes: the view's shape, and how it lies in the buffer.
      offset: the flat position of its first element.
    """

    buffer: str
    space: str
    dtype: np.dtype
    axes: tuple[Axis, ...]
    offset: str = "0"

    @property
    def may_be_table(self) -> bool:
        """Whether its contents are followed: scalars, and the integers that a copy could turn into scalars."""
        return self.space == "smem" or self.dtype in (jnp.int32, jnp.uint32)

    @property
    def elements(self) -> str:
        """Python for the number of elements."""
        return " * ".join(str(axis.size) for axis in self.axes) or "1"

    @property
    def most_elements(self) -> int:
        return math.prod(axis.most for axis in self.axes)

    @property
    def padding(self) -> float:
        """The bytes that a copy moves for each of its own, since rows take up whole lanes."""
        if len(self.axes) < 2 or isinstance(lanes := self.axes[-1].size, str):
            return 1.0
        return tiling.round_up(lanes, tiling.LANES) / max(lanes, 1)

    @property
    def positions(self) -> str:
        """Python for the arguments of `recorder.positions`."""
        return f"({self.offset}, [{', '.join(f'({axis.size}, {axis.stride})' for axis in self.axes)}])"

    def transformed(self, transforms: Sequence[Transform]) -> "View":
        """The view through `transforms`, in which each dynamic index prints as Python for its value."""
        view = self
        for transform in transforms:
            view = view._indexed(transform.indices) if hasattr(transform, "indices") else view._changed(transform)
        return view

    def _indexed(self, indices: Sequence[pl.Slice | object]) -> "View":
        terms = [self.offset]
        axes = []
        for index, axis in zip(indices, self.axes, strict=True):
            if isinstance(index, pl.Slice):
                terms.append(f"{index.start} * {axis.stride}")
                is_static = isinstance(index.size, int)
                size: int | str = index.size if isinstance(index.size, int) else str(index.size)
                axes.append(Axis(size, int(size) if is_static else axis.most, axis.stride * index.stride))
            else:
                terms.append(f"{index} * {axis.stride}")
        return dataclasses.replace(self, axes=tuple(axes), offset=" + ".join(terms))

    def _changed(self, transform: Transform) -> "View":
        """After a reshape, a bitcast or the like. Only a reshape of contiguous elements keeps track of them."""
        shape = tuple(axis.most for axis in self.axes)
        after = transform.transform_type(jax.core.ShapedArray(shape, self.dtype))
        if after.shape == shape:
            return dataclasses.replace(
                self, dtype=after.dtype, offset=self.offset if after.dtype == self.dtype else "UNKNOWN"
            )
        is_reshape = after.dtype == self.dtype and math.prod(after.shape) == math.prod(shape)
        keeps_track = is_reshape and self.axes == contiguous(shape)
        axes = list(contiguous(after.shape))
        if any(isinstance(axis.size, str) for axis in self.axes):  # The first axis takes over what varies.
            axes[0] = axes[0]._replace(size=f"({self.elements} * {axes[0].most} // {self.most_elements})")
        return View(self.buffer, self.space, after.dtype, tuple(axes), self.offset if keeps_track else "UNKNOWN")


def contiguous(shape: Sequence[int]) -> tuple[Axis, ...]:
    """The axes of a whole array."""
    strides = list(itertools.accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]
    return tuple(Axis(size, size, stride) for size, stride in zip(shape, strides, strict=True))


def whole(buffer: str, ref: Aval) -> View:
    """All of a ref."""
    return View(buffer, memory.space_of(ref), ref.dtype, contiguous(ref.shape))
