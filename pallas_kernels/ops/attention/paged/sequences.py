"""Where each sequence's tokens are, and whether that is possible."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Int

from pallas_kernels.ops.attention import masks


class Sequences(NamedTuple):
    """Token i of sequence b is in slot `i % page_size` of the page `page_table[b, i // page_size]`. All is int32.

    Attributes:
      page_table: an entry that no new token can see may hold anything.
      start: the tokens that were cached before the call.
      length: the new ones.
    """

    page_table: Int[Array, "B P"]
    start: Int[Array, " B"]
    length: Int[Array, " B"]

    def seen(self, window: masks.Window) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
        """The range of positions that any new token sees. It works on NumPy arrays too."""
        first = (self.start - window.reach_left).clip(0)
        has_tokens = self.length > 0
        return first * has_tokens, (self.start + self.length) * has_tokens

    def slots(self, positions: Int[Array, "B n"], page_size: int) -> tuple[Int[Array, "B n"], Int[Array, "B n"]]:
        """The page and the slot of some positions in each sequence."""
        entry, slot = jnp.divmod(positions, page_size)
        return jnp.take_along_axis(self.page_table, entry, axis=1, mode="clip"), slot

    def intervals(self, tokens: int, window: masks.Window) -> masks.Intervals:
        """Which keys each of the new tokens sees. Padding sees none."""
        positions = masks.Positions(self.start, self.length, key_lengths=None, segment_ids=None)
        return masks.key_intervals(jnp.arange(tokens, dtype=jnp.int32), masks.FAR, window, positions)


class Limits(NamedTuple):
    """What sequences must keep within."""

    num_pages: int
    page_size: int
    tokens: int  # The new ones in the arrays, with padding.
    window: masks.Window


def _overflows(sequences: Sequences, limits: Limits) -> Bool[Array, " B"]:
    page_table, start, length = sequences
    capacity = page_table.shape[1] * limits.page_size
    return (length < 0) | (length > limits.tokens) | ((length > 0) & ((start < 0) | (start > capacity - length)))


def _bad_pages(sequences: Sequences, limits: Limits) -> Bool[Array, "B P"]:
    first, stop = sequences.seen(limits.window)
    page_start = np.arange(sequences.page_table.shape[1], dtype=np.int32) * limits.page_size
    is_seen = (first[:, None] < page_start + limits.page_size) & (stop[:, None] > page_start)
    return is_seen & ((sequences.page_table < 0) | (sequences.page_table >= limits.num_pages))


def _written_pages(sequences: Sequences, limits: Limits) -> Int[Array, "B n"]:
    """The pages that the new tokens go to, padded with `num_pages`."""
    page_table, start, length = sequences
    xp = page_table.__array_namespace__()
    entries = page_table.shape[1]
    most_pages = min(pl.cdiv(limits.tokens - 1, limits.page_size) + 1, entries)
    entry = start[:, None] // limits.page_size + np.arange(most_pages, dtype=np.int32)
    is_written = (length[:, None] > 0) & (entry * limits.page_size < (start + length)[:, None])
    pages = xp.take_along_axis(page_table, entry.clip(0, entries - 1), axis=1)
    return xp.where(is_written, pages, limits.num_pages)


def check(sequences: Sequences, limits: Limits) -> None:
    """Raises for whatever mistake the values that are known already show."""
    page_table, start, length = sequences
    if not isinstance(start, np.ndarray) or not isinstance(length, np.ndarray):
        return
    for b in np.flatnonzero(_overflows(sequences, limits)):
        room = f"{page_table.shape[1]} pages of {limits.page_size}"
        raise ValueError(f"start: expected tokens within {room}, got {length[b]} from {start[b]} on in sequence {b}")
    if not isinstance(page_table, np.ndarray):
        return
    for b, entry in np.argwhere(_bad_pages(sequences, limits)):
        got = f"{page_table[b, entry]} at [{b}, {entry}]"
        raise ValueError(f"page_table: expected 0 to {limits.num_pages - 1} for each page in use, got {got}")
    written = np.asarray(_written_pages(sequences, limits))
    pages, writers = np.unique(written[written < limits.num_pages], return_counts=True)
    for page in pages[writers > 1]:
        first, second, *_ = np.nonzero(written == page)[0]
        raise ValueError(
            f"page_table: expected one writer for each page, got page {page} from sequences {first} and {second}. "
            "Sequences may share full pages. Each needs its own copy of one that is partly filled."
        )


def without_mistakes(
    sequences: Sequences, limits: Limits, from_all_writers: Callable[[jax.Array], jax.Array]
) -> tuple[Sequences, Bool[Array, " B"]]:
    """The sequences, where each that is impossible has no new token; and which those are.

    `from_all_writers` adds the rows of the other devices that write to these pages.
    """
    is_bad = _overflows(sequences, limits) | _bad_pages(sequences, limits).any(axis=1)

    written = _written_pages(_idle_where(is_bad, sequences), limits)
    writers = jnp.zeros(limits.num_pages, jnp.int32).at[from_all_writers(written)].add(1, mode="drop")
    is_bad |= (writers.at[written].get(mode="fill", fill_value=0) > 1).any(axis=1)

    return _idle_where(is_bad | (sequences.length == 0), sequences), is_bad


def _idle_where(is_idle: Bool[Array, " B"], sequences: Sequences) -> Sequences:
    start, length = jax.tree.map(lambda x: jnp.where(is_idle, 0, x), (sequences.start, sequences.length))
    return Sequences(sequences.page_table, start, length)
