"""Gathers rows of bfloat16 inside a kernel, from an array that stays in VMEM.

A register holds parts of 16 rows, so picking one row out of such an array would take a load for every 128 columns.
So the source is laid out anew, with each row filling registers by itself: 32-bit words hold two columns, half a row
apart, and a row's words are folded into [·, 128]. Rows are copied whole to a staging buffer. Strided loads then read
the same 128 words of consecutive rows, which is the usual layout.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, BFloat16, Int

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.types import Ref, ShapeAndDtype
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.loops import fold, tile_slice
from pallas_kernels.pallas.tiling import LANES, SUBLANES

_ROW_MULTIPLE = 2 * LANES  # The columns in one line of words.
_HALF_BITS = 16
_MOST_INDEX_ENTRIES = 2**17  # Half of SMEM.


class RowGather(NamedTuple):
    """Row i is the source's `source_row[i]`. Inside a kernel, `words` is a ref in VMEM, and the other in SMEM."""

    words: Int[Array, "T lines 128"]
    source_row: Int[Array, " M"]

    @classmethod
    def of(cls, source: BFloat16[Array, "T D"], index: Int[Array, " M"], overhang: int) -> "RowGather":
        """An index out of range gives some row. So do the `overhang` after the last."""
        low, high = jnp.split(lax.bitcast_convert_type(source, jnp.uint16).astype(jnp.int32), 2, axis=1)
        words = (low | high << _HALF_BITS).reshape(len(source), -1, LANES)
        index = tiling.padded(jnp.clip(index, 0, len(source) - 1), len(index) + overhang)
        return cls(tiling.padded(words, _lines(source.shape[1]), LANES), index)

    def staging(self, rows: int) -> Ref:
        """The scratch that `fill` needs for so many rows."""
        return pltpu.VMEM((rows * self.words.shape[1], LANES), jnp.int32)

    def fill(self, target: Ref, rows: pl.Slice, first: jax.Array, staging: Ref) -> None:
        """Writes the rows from number `first` on to the `rows` of `target`."""
        lines, half = self.words.shape[1], target.shape[1] // 2

        def stage(i: jax.Array, _: None) -> None:
            staging[tile_slice(i, lines), :] = self.words[self.source_row[first + i]]

        fold(int(rows.size), stage, None, unroll=int(rows.size))
        for line in range(half // LANES):
            words = staging[pl.ds(line, rows.size, stride=lines), :]
            # A bfloat16 is the upper half of a float32.
            for start, bits in ((0, words << _HALF_BITS), (half, words & (-1 << _HALF_BITS))):
                values = lax.bitcast_convert_type(bits, jnp.float32)
                target[rows, pl.ds(start + line * LANES, LANES)] = values.astype(target.dtype)


def _lines(columns: int) -> int:
    return tiling.round_up(columns // _ROW_MULTIPLE, SUBLANES)


def pays(source: ShapeAndDtype, rows: int, chip: Chip) -> bool:
    """Whether it can gather so many rows from `source`, and would save traffic. It takes three passes over that."""
    tokens, columns = source.shape
    source_bytes = tokens * _lines(columns) * LANES * 4
    can = source.dtype == jnp.bfloat16 and columns % _ROW_MULTIPLE == 0 and rows <= _MOST_INDEX_ENTRIES
    return can and 3 * source_bytes <= chip.vmem_budget and source_bytes < rows * columns
