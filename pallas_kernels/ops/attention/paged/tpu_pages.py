"""Streams the pages that some queries see through VMEM. Both of the kernels that attend are built on this.

A step is one sequence, one block of key heads and one block of their queries. It loops over the blocks of keys that
those queries see. The grid is (core, group of steps), and Pallas copies the queries of a group. The pages stay in HBM,
and the kernel copies them into a ring of buffers, several blocks ahead. A cursor in SMEM says how far it has got, so
the copies run on into the next steps, and HBM never idles between sequences.

Only the pages in sight are copied. Rows out of sight may hold NaN, which a mask cannot keep out of P·V, so a kernel
must zero those values with `Stream.values_in_sight`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int, PyTree

from pallas_kernels.core.types import Index, Ref, ShapeAndDtype
from pallas_kernels.ops.attention import masks
from pallas_kernels.ops.attention.paged.config import Sizes
from pallas_kernels.ops.attention.paged.plan import Queries
from pallas_kernels.ops.attention.paged.sequences import Sequences
from pallas_kernels.ops.attention.plan import Plan
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.copies import Action, copy, slot_of
from pallas_kernels.pallas.launch import in_space, launch
from pallas_kernels.pallas.loops import loop, tile_slice, unrolled_loop

Carry = TypeVar("Carry")

_DEPTH = 4  # The blocks in the ring.
_COPIES_PER_TURN = 8  # A turn of a loop takes longer than starting a copy does.
# The cursor: the step that is being fetched, its blocks fetched so far, and all the blocks fetched and used.
_STEP, _BLOCK, _FETCHED, _USED = range(4)


class Tables(NamedTuple):
    sequences: Sequences  # With a flat page table.
    first_head: Int[Array, " 1"]


class Step(NamedTuple):
    """The last two count blocks."""

    sequence: jax.Array
    heads: jax.Array
    queries: jax.Array


class _At(NamedTuple):
    core: jax.Array
    group: jax.Array
    member: jax.Array


class Sight(NamedTuple):
    """The keys that any of some queries sees, and those that all see, as in `masks.TileBounds`."""

    any_start: jax.Array
    any_stop: jax.Array
    all_start: jax.Array
    all_stop: jax.Array


class Block(NamedTuple):
    """A block of keys, or the arrays or the ring that it comes from.

    Attributes:
      rows: [heads, keys, lanes]
      scales: [heads, 2, keys], if the cache has any. Those of keys out of sight may be NaN.
    """

    rows: Ref
    scales: Ref | None


class _Scratch(NamedTuple):
    ring: Block
    semaphores: Ref  # One for each of its slots.
    cursor: Ref  # In SMEM.


@dataclasses.dataclass(frozen=True)
class Walk:
    """All that is static about the steps. In the plan's config, `heads` counts key heads.

    Attributes:
      together: the steps in a group. If it is more than 1, each is a whole sequence.
    """

    plan: Plan
    sizes: Sizes
    window: masks.Window
    together: int = 1

    @property
    def query_blocks(self) -> int:
        return pl.cdiv(self.sizes.rows, self.plan.config.queries)

    @property
    def grid(self) -> tuple[int, int]:
        groups = self.sizes.batch * (self.sizes.kv_heads // self.plan.config.heads) * self.query_blocks // self.together
        cores = math.gcd(groups, self.plan.backend.chip.info.num_cores)
        return cores, groups // cores

    def step(self, core: Index, number: Index) -> Step:
        """A core's step. Cores take the groups in turns, which shares out a causal prefill evenly."""
        group = lax.div(jnp.int32(number), jnp.int32(self.together)) * self.grid[0] + core
        index = group * self.together + slot_of(number, self.together)
        rest = lax.div(index, jnp.int32(self.query_blocks))
        head_blocks = self.sizes.kv_heads // self.plan.config.heads
        sequence = lax.div(rest, jnp.int32(head_blocks))
        return Step(sequence, slot_of(rest, head_blocks), slot_of(index, self.query_blocks))

    def sight(self, tables: Tables, sequence: jax.Array, first_row: jax.Array, rows: int) -> Sight:
        """Of some of a key head's queries, which lie token after token. Padding is left out."""
        start, length = tables.sequences.start[sequence], tables.sequences.length[sequence]
        group_size = jnp.int32(self.sizes.group_size)
        first = start + lax.div(first_row, group_size)
        last = start + jnp.minimum(lax.div(first_row + rows - 1, group_size), length - 1)
        left = self.window.reach_left
        any_start = jnp.where(first <= last, jnp.maximum(first - left, 0), 0)
        return Sight(any_start, jnp.where(first <= last, last + 1, 0), last - left, first + 1)

    def spec(self, block_shape: Sequence[int | None], *axes: str | None) -> pl.BlockSpec:
        """`axes` has the field of `Step` that picks the block along each of the first axes, if any does."""

        def index_map(core: Index, number: Index, _: Tables) -> tuple[Index, ...]:
            step = self.step(core, number * self.together)
            step = step._replace(sequence=lax.div(step.sequence, jnp.int32(self.together)))
            named = [*axes, *[None] * (len(block_shape) - len(axes))]
            return tuple(jnp.int32(0) if axis is None else getattr(step, axis) for axis in named)

        return pl.BlockSpec(block_shape, index_map)


class Stream:
    """The blocks of keys of one step.

    Attributes:
      step: which it is.
      member: its place in its group.
    """

    def __init__(self, walk: Walk, tables: Tables, arrays: Block, at: _At, scratch: _Scratch) -> None:
        self._walk = walk
        self._tables = tables
        self._arrays = arrays
        self._ring = scratch.ring
        self._semaphores = scratch.semaphores
        self._cursor = scratch.cursor
        self._core = at.core
        self._number = at.group * walk.together + at.member
        self.member = at.member
        self._keys = walk.plan.config.keys
        self.step = walk.step(self._core, self._number)
        self._sight, self._first_block, self._stop_block = self._blocks(self.step)

    def sight(self, first_row: jax.Array, rows: int) -> Sight:
        """Of some of the present sequence's queries."""
        return self._walk.sight(self._tables, self.step.sequence, first_row, rows)

    def fold(self, body: Callable[[Block, jax.Array, Carry], Carry], carry: Carry) -> Carry:
        """Folds `body(block, first_key, carry)` over the blocks. There is always at least one."""
        cursor = self._cursor

        @pl.when(self._number == 0)
        def fill_the_ring() -> None:
            for entry in (_STEP, _BLOCK, _FETCHED, _USED):
                cursor[entry] = jnp.int32(0)
            loop(_DEPTH - 1, lambda _: self._fetch())

        def one_block(number: jax.Array, carry: Carry) -> Carry:
            self._fetch()
            block = self._copy("wait", self.step, self._sight, number, cursor[_USED])
            cursor[_USED] += 1
            return body(block, number * self._keys, carry)

        return lax.fori_loop(self._first_block, self._stop_block, one_block, carry)

    def values_in_sight(self, values: Float[Array, "keys lanes"], first_key: jax.Array) -> Float[Array, "keys lanes"]:
        """As float32, with zeros for the keys that none of the step's queries sees."""
        key = lax.broadcasted_iota(jnp.int32, values.shape, 0)
        is_seen = (key >= self._sight.any_start - first_key) & (key < self._sight.any_stop - first_key)
        return jnp.where(is_seen, values.astype(jnp.float32), 0)

    def _blocks(self, step: Step) -> tuple[Sight, jax.Array, jax.Array]:
        rows = self._walk.plan.config.queries
        sight = self._walk.sight(self._tables, step.sequence, step.queries * rows, rows)
        first = lax.div(sight.any_start, jnp.int32(self._keys))
        return sight, first, jnp.maximum(pl.cdiv(sight.any_stop, jnp.int32(self._keys)), first + 1)

    def _fetch(self) -> None:
        """Starts the copies of the next block, if this core has another."""
        cursor = self._cursor

        @pl.when(cursor[_STEP] < self._walk.grid[1] * self._walk.together)
        def start_and_advance() -> None:
            step = self._walk.step(self._core, cursor[_STEP])
            sight, first_block, stop_block = self._blocks(step)
            number = first_block + cursor[_BLOCK]
            self._copy("start", step, sight, number, cursor[_FETCHED])
            is_last = number + 1 == stop_block
            cursor[_STEP] += is_last.astype(jnp.int32)
            cursor[_BLOCK] = jnp.where(is_last, 0, cursor[_BLOCK] + 1)
            cursor[_FETCHED] += 1

    def _copy(self, action: Action, step: Step, sight: Sight, number: jax.Array, count: jax.Array) -> Block:
        """The copies of a step's block `number`, which is the ring's item `count`."""
        slot = slot_of(count, _DEPTH)
        block, semaphore = jax.tree.map(lambda ring: ring.at[slot], self._ring), self._semaphores.at[slot]
        sequences, page_size = self._tables.sequences, self._arrays.rows.shape[2]
        first_entry = step.sequence * (sequences.page_table.shape[0] // self._walk.sizes.batch)
        block_heads = self._walk.plan.config.heads
        heads = pl.ds(self._tables.first_head[0] + step.heads * block_heads, block_heads)
        first_key = number * self._keys
        piece = math.gcd(page_size, self._keys)  # The most keys that are sure to lie in one page and one block.
        first_entry += lax.div(first_key, jnp.int32(page_size))

        def one_piece(i: jax.Array) -> None:
            if piece == page_size:
                source = self._arrays.rows.at[sequences.page_table[first_entry + i], heads]
            else:
                offset = slot_of(first_key, page_size) + i * piece
                page = sequences.page_table[first_entry + lax.div(offset, jnp.int32(page_size))]
                slots = pl.ds(pl.multiple_of(slot_of(offset, page_size), piece), piece)
                source = self._arrays.rows.at[page, heads, slots]
            copy(action, source, block.rows.at[:, tile_slice(i, piece)], semaphore)

        start, stop = (jnp.clip(x - first_key, 0, self._keys) for x in (sight.any_start, sight.any_stop))
        start, stop = lax.div(start, jnp.int32(piece)), pl.cdiv(stop, jnp.int32(piece))
        if self._walk.plan.backend.implementation == "interpret":  # It has no copy of a varying size.
            loop(stop, one_piece, start)
        elif action == "start":
            unrolled_loop(start, stop, one_piece, min(_COPIES_PER_TURN, self._keys // piece))
        else:  # A semaphore counts bytes, so one wait serves for all the pieces.
            as_large = block.rows.at[:, pl.ds(0, pl.multiple_of((stop - start) * piece, piece))]
            pl.when(start < stop)(lambda: copy("wait", as_large, as_large, semaphore))
        if self._arrays.scales is not None:
            scales = self._arrays.scales.at[step.sequence, heads, :, tile_slice(number, self._keys)]
            copy(action, scales, block.scales, semaphore)
        return block


def run(
    kernel: Callable[..., None],
    name: str,
    walk: Walk,
    queries: Queries,
    cache: Block,
    *,
    inputs: PyTree,
    in_specs: PyTree,
    out_shape: ShapeAndDtype,
    out_spec: pl.BlockSpec,
    scratch: Sequence[Ref] = (),
) -> jax.Array:
    """Runs `kernel(stream, inputs, output, *scratch)` at each step."""
    config, sizes = walk.plan.config, walk.sizes
    ring = Block(
        rows=pltpu.VMEM((_DEPTH, config.heads, config.keys, sizes.lanes), cache.rows.dtype),
        scales=None if cache.scales is None else pltpu.VMEM((_DEPTH, config.heads, 2, config.keys), jnp.float32),
    )

    def with_a_stream(tables: Tables, arrays: Block, refs: PyTree, out_ref: Ref, own: _Scratch, *others: Ref) -> None:
        core, group = pl.program_id(0), pl.program_id(1)

        def one_step(member: jax.Array) -> None:
            kernel(Stream(walk, tables, arrays, _At(core, group, member), own), refs, out_ref, *others)

        loop(walk.together, one_step)

    sequences = queries.sequences._replace(page_table=queries.sequences.page_table.ravel())
    keys = sizes.batch * sizes.kv_heads * sizes.capacity
    (out,) = launch(
        with_a_stream,
        (cache, inputs),
        (out_shape,),
        name=name,
        backend=walk.plan.backend,
        grid=walk.grid,
        semantics=("parallel", "arbitrary"),
        in_specs=(in_space(pl.ANY, cache), in_specs),
        out_specs=(out_spec,),
        tables=Tables(sequences, queries.heads.first[None]),
        scratch=[_Scratch(ring, pltpu.SemaphoreType.DMA((_DEPTH,)), pltpu.SMEM((4,), jnp.int32)), *scratch],
        cost=pl.CostEstimate(
            flops=2 * keys * sizes.rows * sizes.lanes,
            transcendentals=keys * sizes.rows,
            bytes_accessed=keys * sizes.lanes * cache.rows.dtype.itemsize + tiling.nbytes(inputs, out_shape),
        ),
    )
    return out


def folded(x: jax.Array, kv_heads: int) -> jax.Array:
    """From [B, T, N, H] to [B, K, T·group, H]: the query heads of a key head become further queries."""
    batch, tokens, _, size = x.shape
    return x.reshape(batch, tokens, kv_heads, -1, size).swapaxes(1, 2).reshape(batch, kv_heads, -1, size)


def unfolded(x: jax.Array, tokens: int) -> jax.Array:
    """The inverse of `folded`."""
    batch, kv_heads, _, size = x.shape
    return x.reshape(batch, kv_heads, tokens, -1, size).swapaxes(1, 2).reshape(batch, tokens, -1, size)


def folded_sinks(walk: Walk, sinks: jax.Array) -> jax.Array:
    """float32 [K, T·group]."""
    return jnp.tile(sinks.astype(jnp.float32).reshape(walk.sizes.kv_heads, -1), (1, walk.sizes.tokens))


def folded_intervals(walk: Walk, sequences: Sequences) -> Int[Array, "B 2 T*group"]:
    """`masks.packed_intervals`, which are the same for every key head."""
    intervals = masks.packed_intervals(sequences.intervals(walk.sizes.tokens, walk.window), walk.sizes.tokens)
    return intervals.repeat(walk.sizes.group_size, axis=2)
