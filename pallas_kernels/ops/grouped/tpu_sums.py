"""Adds a slice of a group's rows to the gradients of its weights and its bias. Both kernels for those do this."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import Index, Ref
from pallas_kernels.numerics import mxu
from pallas_kernels.ops.grouped.math import row_mask
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.loops import in_bands, loop, tile_slice
from pallas_kernels.pallas.tiling import LANES

_MOST_SUMS = 2**21  # In one product, whose code grows with them.


class Sums(NamedTuple):
    """One block of a group's gradients, in VMEM.

    Attributes:
      dkernel: [tk, tn], or None if it is not wanted.
      accumulator: the same in float32. None also if `dkernel` is float32 itself.
      dbias: float32 [1, tn], or None if it is not wanted.
    """

    dkernel: Ref | None
    accumulator: Ref | None
    dbias: Ref | None

    def fill(self, value: jax.Array) -> None:
        """For a group with no rows."""
        for ref in (self.dkernel, self.dbias):
            if ref is not None:
                in_bands(ref, _filling(ref, value), most_registers=512)

    def add(
        self,
        policy: PrecisionPolicy,
        x_ref: Ref | None,
        d_out_ref: Ref,
        rows: pl.Slice,
        own: tuple[Index, Index],
        is_first: jax.Array,
    ) -> None:
        """Adds those of the `rows` that lie in the range `own`. The group's first slice overwrites the sums.

        Each slice also stores its rounded total. That hides behind the product, as no pass of its own would.
        """

        def own_rows(ref: Ref, columns: pl.Slice | slice) -> jax.Array:
            """Both operands are masked, because other rows may hold NaN, and 0 · NaN is NaN."""
            value = ref[rows, columns].astype(jnp.float32)
            return jnp.where(row_mask(value.shape, rows.start, *own), value, 0)

        if self.dbias is not None:
            earlier = jnp.where(is_first, 0, self.dbias[...])
            self.dbias[...] = earlier + own_rows(d_out_ref, slice(None)).sum(0, keepdims=True)
        if x_ref is None or (dkernel := self.dkernel) is None:
            return
        accumulator = dkernel if self.accumulator is None else self.accumulator
        tk, tn = dkernel.shape
        band = band_height(tk, tn)

        def add_band(i: jax.Array) -> None:
            part = slice(None) if band == tk else tile_slice(i, band)
            x = own_rows(x_ref, part).T.astype(x_ref.dtype)
            product = mxu.dot(x, own_rows(d_out_ref, slice(None)).astype(d_out_ref.dtype), policy)
            total = jnp.where(is_first, 0, accumulator[part, :]) + product
            accumulator[part, :] = total
            if self.accumulator is not None:
                dkernel[part, :] = total.astype(dkernel.dtype)

        loop(tk // band, add_band)


def band_height(tk: int, tn: int) -> int:
    """The rows of a block of dkernel that one product gives."""
    most = max(_MOST_SUMS // tiling.round_up(tn, LANES), LANES)
    return tiling.dividing_tile(tk, most) or tk


def _filling(ref: Ref, value: jax.Array) -> Callable[[pl.Slice], None]:
    def fill(rows: pl.Slice) -> None:
        ref[rows, :] = jnp.full((rows.size, ref.shape[1]), value, jnp.float32).astype(ref.dtype)

    return fill
