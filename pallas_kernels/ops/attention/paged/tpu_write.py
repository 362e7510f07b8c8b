"""The TPU kernel that writes new tokens' rows into their pages, in place.

A copy moves whole registers: a *unit* of 8, 16 or 32 rows, by the dtype. So XLA first shifts each sequence's new rows
to where they lie in their units. The kernel reads the units that they do not fill, merges, and writes all of them.

The grid is (sequences, units), in blocks. A step starts all its reads before it waits for any, and so with its writes,
since one copy after another would leave decoding waiting for their latency.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Shaped

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.types import Ref
from pallas_kernels.ops.attention.paged.sequences import Sequences
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.copies import Action, align_down, copy, slot_of
from pallas_kernels.pallas.launch import launch
from pallas_kernels.pallas.loops import loop, tile_slice
from pallas_kernels.pallas.tiling import MIB

_BLOCK_ELEMENTS = MIB


class _New(NamedTuple):
    rows: Ref  # [sequences, K, rows, lanes]
    is_token: Ref  # [sequences, 1, rows, 1]: 1 for a new token's row, else 0.


def _kernel(
    unit: int, table: Sequences, new: _New, old_pages: Ref, pages: Ref, merged_ref: Ref, semaphore: Ref
) -> None:
    block_sequences, _, block_rows, _ = merged_ref.shape
    batch, page_size = table.start.shape[0], pages.shape[2]
    entries = table.page_table.shape[0] // batch
    first_sequence, first_row = pl.program_id(0) * block_sequences, pl.program_id(1) * block_rows

    def copy_units(action: Action, is_reading: bool) -> None:
        def one_sequence(i: jax.Array) -> None:
            sequence = first_sequence + i
            start = table.start[sequence]
            stop = start + table.length[sequence]
            top = align_down(start, unit) + first_row  # The position of the block's first row.

            def one_unit(j: jax.Array) -> None:
                position = top + j * unit
                is_partial = (position < start) | (position + unit > stop)

                @pl.when((position < stop) & is_partial if is_reading else position < stop)
                def if_needed() -> None:
                    page = table.page_table[sequence * entries + lax.div(position, jnp.int32(page_size))]
                    place = page, slice(None), pl.ds(pl.multiple_of(slot_of(position, page_size), unit), unit)
                    merged = merged_ref.at[i, :, tile_slice(j, unit)]
                    ends = (old_pages.at[place], merged) if is_reading else (merged, pages.at[place])
                    copy(action, *ends, semaphore)

            loop(block_rows // unit, one_unit)

        loop(jnp.minimum(batch - first_sequence, block_sequences), one_sequence)

    copy_units("start", is_reading=True)
    copy_units("wait", is_reading=True)
    new_rows, old_rows = (ref[...].astype(jnp.float32) for ref in (new.rows, merged_ref))
    is_token = jnp.broadcast_to(new.is_token[...], new_rows.shape) != 0
    merged_ref[...] = jnp.where(is_token, new_rows, old_rows).astype(merged_ref.dtype)
    copy_units("start", is_reading=False)
    copy_units("wait", is_reading=False)


def write(
    backend: Backend,
    pages: Shaped[Array, "pages K page_size lanes"],
    rows: Shaped[Array, "B T K lanes"],
    sequences: Sequences,
) -> jax.Array:
    """The pages with the new `rows`."""
    batch, tokens, heads, lanes = rows.shape
    unit = tiling.sublanes(pages.dtype)
    units = pl.cdiv(tokens + unit - 1, unit)
    most_units = max(_BLOCK_ELEMENTS // (unit * heads * lanes), 1)
    block_units = tiling.even_tile(units, most_units, multiple=1)
    block_sequences = min(max(most_units // units, 1), batch)
    block_rows = block_units * unit
    block = (block_sequences, heads, block_rows, lanes)

    token = jnp.arange(tiling.round_up(units, block_units) * unit, dtype=jnp.int32) - sequences.start[:, None] % unit
    shifted = jax.vmap(lambda own, index: own[index])(rows, jnp.clip(token, 0, tokens - 1)).swapaxes(1, 2)
    is_token = ((token >= 0) & (token < sequences.length[:, None])).astype(jnp.int32)[:, None, :, None]

    def spec(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda i, j, _: (i, jnp.int32(0), j, jnp.int32(0)))

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    (written,) = launch(
        functools.partial(_kernel, unit),
        (_New(shifted, is_token), pages),
        (pages,),
        name="paged_write",
        backend=backend,
        grid=(pl.cdiv(batch, block_sequences), pl.cdiv(units, block_units)),
        semantics=("arbitrary", "arbitrary"),
        in_specs=(_New(spec(*block), spec(block_sequences, 1, block_rows, 1)), in_hbm),
        out_specs=(in_hbm,),
        tables=sequences._replace(page_table=sequences.page_table.ravel()),
        scratch=[pltpu.VMEM(block, pages.dtype), pltpu.SemaphoreType.DMA(())],
        aliases={len(Sequences._fields) + len(_New._fields): 0},
        cost=pl.CostEstimate(flops=0, transcendentals=0, bytes_accessed=2 * tiling.nbytes(shifted)),
    )
    return written
