"""A TPU kernel that streams groups of rows through a chain of products with each group's weights.

One product makes `grouped_dense`. Two stages make a whole expert, whose hidden features then never leave VMEM.

The kernel makes its own copies, since Pallas's pipeline looks only one block ahead: that leaves HBM idle during a long
group, and the matrix unit during a short one. The grid only shares out the rows between two cores, and the columns if
they are too wide for VMEM or the rows too few to share. Inside a step, the loops are:

    for each span of a group's rows (`spans.py`)      whole rows of every input and output are in VMEM
      for each stage
        for each tile of its weights, k innermost     these pass through a ring of buffers, far ahead of their use
          for each slice of the span                  one product, and the stage's `finish`

If a ring holds a stage's weights twice over, a group's are fetched once however many spans it has.

Partial sums. With several k tiles, `finish` runs after each and the last overwrites the others. That vector work hides
behind the product, while a branch would double the code. Only the k tile decides the order of a row's sums.

Shared rows. Copies move 16 rows at a time, so one block of rows may belong to several groups. The kernel writes only
the blocks that a span completes, and carries the last in VMEM to the next span, which puts it before its own rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.core.backend import Backend
from pallas_kernels.core.precision import SCALE_BLOCK
from pallas_kernels.core.types import Index, Ref, ShapeAndDtype
from pallas_kernels.pallas import chain_memory, spans, tiling
from pallas_kernels.pallas.chain_memory import Buffers
from pallas_kernels.pallas.copies import ROW_ALIGNMENT, Action, align_down, align_up, aligned, copy, copy_rows, slot_of
from pallas_kernels.pallas.launch import in_space, launch
from pallas_kernels.pallas.loops import loop
from pallas_kernels.pallas.row_gather import RowGather
from pallas_kernels.pallas.spans import Offsets, Spans
from pallas_kernels.pallas.tiling import LANES

T = TypeVar("T")


class Matrix(NamedTuple, Generic[T]):
    """Each group's weights: the arrays, the rings of their tiles, or one tile.

    Attributes:
      values: [G, k, n], or [G, n, k] in a transposed stage.
      scales: float32 [G, 1, n], for the stage to apply.
      bias: likewise.
      block_scales: float32 [G, k/128, n/128]. The kernel applies these as it loads a tile.
    """

    values: T
    scales: T | None = None
    bias: T | None = None
    block_scales: T | None = None


class RowSlice(NamedTuple):
    """What a stage reads of one slice of rows. It names them as the kernel's inputs, outputs and kept arrays are."""

    refs: Mapping[str, Ref]
    rows: pl.Slice
    k: pl.Slice
    n: pl.Slice

    def k_tile(self, name: str) -> jax.Array:
        return self.refs[name][self.rows, self.k]

    def n_tile(self, name: str) -> jax.Array:
        return self.refs[name][self.rows, self.n]

    def whole(self, name: str) -> jax.Array:
        return self.refs[name][self.rows, :]


@dataclasses.dataclass(frozen=True)
class Stage:
    """Some products of the same sizes.

    Attributes:
      matrices: the weights, which are fetched together.
      tk: the tile of the contraction, which it must divide.
      tn: the tile of the columns. The last moves back to end with them.
      multiply: from a slice's rows and a tile of each matrix's values, to float32 sums [rows, `sums` · tn].
      finish: from those over all k tiles so far, and each matrix's scales and bias, to the n tile of some outputs.
      sums: how many sums of width tn `multiply` puts side by side.
      transposed: whether the weights are [G, n, k].
      prepare: runs once on each slice before the products. It gives columns [rows, 1], for kept arrays of 128 lanes.
    """

    matrices: tuple[Matrix[jax.Array], ...]
    tk: int
    tn: int
    multiply: Callable[[RowSlice, Sequence[jax.Array]], jax.Array]
    finish: Callable[[RowSlice, jax.Array, Sequence[Matrix[jax.Array]]], Mapping[str, jax.Array]]
    sums: int = 1
    transposed: bool = False
    prepare: Callable[[RowSlice], Mapping[str, jax.Array]] | None = None

    def ordered(self, k: T, n: T) -> tuple[T, T]:
        """In the order of the weights' axes; or the other way."""
        return (n, k) if self.transposed else (k, n)

    @property
    def k_and_n(self) -> tuple[int, int]:
        return self.ordered(*self.matrices[0].values.shape[1:])

    @property
    def tiles_k(self) -> int:
        return self.k_and_n[0] // self.tk

    def footprint(self, column_shares: int) -> chain_memory.StageFootprint:
        tile_bytes = sum(self.tk * self.tn * x.values.dtype.itemsize for x in self.matrices)
        tiles = self.tiles_k * pl.cdiv(self.k_and_n[1] // column_shares, self.tn)
        sum_bytes = 4 * self.sums * self.tn if self.tiles_k > 1 else 0  # The partial sums are float32.
        return chain_memory.StageFootprint(tile_bytes, tiles, sum_bytes)


@dataclasses.dataclass(frozen=True)
class Chain:
    """A kernel.

    Attributes:
      name: for profiles.
      backend: what it is built for.
      stages: in order.
      inputs: [m, ·] each, where m is a multiple of 16.
      outputs: the shapes and dtypes of those that the stages' results are written to.
      kept: those of the results that only later stages read.
      most_rows: of a span.
      heights: of the slices, as `spans.for_each_slice` takes them.
      fill: what the rows of no group get. None leaves them unwritten, and then each group must begin and end on a
        multiple of 16 rows. Otherwise there must be one stage and one output.
      gathered: where the rows of the kept array called "rows" come from, if there is one.
    """

    name: str
    backend: Backend
    stages: tuple[Stage, ...]
    inputs: Mapping[str, jax.Array]
    outputs: Mapping[str, ShapeAndDtype]
    kept: Mapping[str, ShapeAndDtype]
    most_rows: int
    heights: tuple[int, ...]
    fill: Float[Array, ""] | None = None
    gathered: RowGather | None = None

    @property
    def m(self) -> int:
        return next(iter(self.outputs.values())).shape[0]


class _Table(NamedTuple):
    spans: Spans
    own_rows: Ref  # Core c writes the rows from `own_rows[c]` up to `own_rows[c + 1]`.
    grouped_rows: Ref  # The first row of any group, and one past the last.
    fill: Ref | None
    source_row: Ref | None  # As in `RowGather`.


class _Ring(NamedTuple):
    buffers: Ref  # Or a pytree of them. The first axis counts slots.
    semaphores: Ref  # One for each slot.


class _Scratch(NamedTuple):
    inputs: _Ring
    outputs: _Ring
    kept: Mapping[str, Ref]
    weights: Sequence[_Ring]  # For each stage, as is the next.
    partial_sums: Sequence[Ref | None]
    carried: Ref | None  # [16, n]: the block of rows that the last span left unfinished.
    staging: Ref | None  # For `RowGather`.


class _WeightStream:
    """One stage's tiles, numbered in the order in which a core uses them."""

    def __init__(
        self, stage: Stage, arrays: Sequence[Matrix[Ref]], ring: _Ring, table: Spans, share: Index, columns: pl.Slice
    ) -> None:
        self._stage = stage
        self._arrays = arrays
        self._ring = ring
        self._table = table
        self._columns = columns
        self._slots = ring.semaphores.shape[0]
        self.tiles = stage.tiles_k * pl.cdiv(int(columns.size), stage.tn)
        # It fetches all the tiles once for each run if they stay that long, or else once for each span.
        self._stays = self._slots >= max(2 * self.tiles, self.tiles + 2)
        self._ahead = self._slots - (self.tiles if self._stays else 1)
        bounds = table.run_bounds if self._stays else table.bounds
        self._first = bounds[share]
        self._count = (bounds[share + 1] - self._first) * self.tiles

    def place(self, tile: Index) -> tuple[pl.Slice, pl.Slice]:
        """A tile's part of the contraction, and of this core's columns."""
        stage = self._stage
        k_tile = slot_of(tile, stage.tiles_k)
        n_start = jnp.minimum(lax.div(tile, jnp.int32(stage.tiles_k)) * stage.tn, self._columns.size - stage.tn)
        return _lanes(k_tile * stage.tk, stage.tk), _lanes(n_start, stage.tn)

    def start_early(self, step: jax.Array) -> None:
        """Before any work, starts as many of the tiles of the core's run or span number `step` as there is room for."""
        stop = jnp.minimum((step + 1) * self.tiles, jnp.minimum(self._ahead, self._count))
        loop(stop, functools.partial(self._copy, "start"), start=step * self.tiles)

    def arrive(self, span: Index, tile: Index) -> Sequence[Matrix[Ref]]:
        """Waits for a tile that the core is about to use, and refills the slot that has come free."""
        table = self._table
        unit = table.run[span] if self._stays else span
        index = (unit - self._first) * self.tiles + tile
        is_new = (span == 0) | (table.run[jnp.maximum(span - 1, 0)] != unit) if self._stays else True

        @pl.when(is_new)
        def advance() -> None:
            pl.when(index + self._ahead < self._count)(lambda: self._copy("start", index + self._ahead))
            self._copy("wait", index)

        return self._slot(index)

    def load(self, tile: Matrix[Ref], k: pl.Slice, n: pl.Slice) -> jax.Array:
        """A tile's values. If blocks of them have scales, those are scalars in SMEM."""
        if tile.block_scales is None:
            return tile.values[...]
        first_row, first_column = (lax.div(x, jnp.int32(SCALE_BLOCK)) for x in (k.start, self._columns.start + n.start))
        blocks_across = self._stage.k_and_n[1] // SCALE_BLOCK

        def block(i: int, j: int) -> jax.Array:
            values = tile.values[pl.ds(i * SCALE_BLOCK, SCALE_BLOCK), pl.ds(j * SCALE_BLOCK, SCALE_BLOCK)]
            return values.astype(jnp.float32) * tile.block_scales[0, (first_row + i) * blocks_across + first_column + j]  # type: ignore[index]

        rows, columns = range(k.size // SCALE_BLOCK), range(n.size // SCALE_BLOCK)
        return jnp.block([[block(i, j) for j in columns] for i in rows])

    def _slot(self, index: Index) -> Sequence[Matrix[Ref]]:
        slot = slot_of(index, self._slots)
        return jax.tree.map(lambda ring: ring.at[slot], self._ring.buffers)

    def _copy(self, action: Action, index: Index) -> None:
        groups = self._table.run_group if self._stays else self._table.group
        group = groups[self._first + lax.div(index, jnp.int32(self.tiles))]
        k, own_n = self.place(slot_of(index, self.tiles))
        n = _lanes(self._columns.start + own_n.start, self._stage.tn)
        per_column = (group, slice(None), n)
        places = Matrix((group, *self._stage.ordered(k, n)), per_column, per_column, (group,))
        semaphore = self._ring.semaphores.at[slot_of(index, self._slots)]
        for matrix, tile in zip(self._arrays, self._slot(index), strict=True):
            for array, place, buffer in zip(matrix, places, tile, strict=True):
                if array is not None:
                    copy(action, array.at[place], buffer, semaphore)


def _lanes(start: Index, size: int) -> pl.Slice:
    return pl.ds(pl.multiple_of(jnp.int32(start), LANES), size)  # type: ignore[return-value]


def _prepare(prepare: Callable[[RowSlice], Mapping[str, jax.Array]], refs: Mapping[str, Ref], rows: pl.Slice) -> None:
    first_lanes = _lanes(0, LANES)
    for name, column in prepare(RowSlice(refs, rows, first_lanes, first_lanes)).items():
        refs[name][rows, :] = jnp.broadcast_to(column, (rows.size, LANES))


class _Step:
    """One step of the grid: a share of the rows, and a share of the columns."""

    def __init__(
        self,
        chain: Chain,
        column_shares: int,
        table: _Table,
        inputs: Mapping[str, Ref],
        weights: Sequence[Sequence[Matrix[Ref]]],
        words: Ref | None,
        outputs: Mapping[str, Ref],
        scratch: _Scratch,
    ) -> None:
        self._chain = chain
        self._table = table
        self._inputs = inputs
        self._gather = None if words is None else RowGather(words, table.source_row)  # type: ignore[arg-type]
        self._scratch = scratch
        self._share = pl.program_id(0)
        self._first = table.spans.bounds[self._share]
        self._stop = table.spans.bounds[self._share + 1]
        self._depth = scratch.inputs.semaphores.shape[0]

        def own_columns(n: int) -> pl.Slice:
            return _lanes(pl.program_id(1) * (n // column_shares), n // column_shares)

        self._outputs = {name: ref.at[:, own_columns(ref.shape[1])] for name, ref in outputs.items()}
        self._streams = [
            _WeightStream(stage, arrays, ring, table.spans, self._share, own_columns(stage.k_and_n[1]))
            for stage, arrays, ring in zip(chain.stages, weights, scratch.weights, strict=True)
        ]

    def run(self) -> None:
        def start_early(step: jax.Array) -> None:
            """Copies arrive in order, so they start in the order in which they will be needed."""
            pl.when(step < self._depth - 1)(lambda: self._read("start", self._first + step))
            for stream in self._streams:
                stream.start_early(step)

        loop(self._depth, start_early)
        if self._scratch.carried is not None:
            self._fill(self._scratch.carried)

        loop(self._stop, self._one_span, start=self._first)

        loop(self._stop, functools.partial(self._write, "wait"), start=self._stop - self._depth)
        if self._scratch.carried is not None:
            self._write_rows_of_no_group(self._scratch.carried)

    def _one_span(self, span: jax.Array) -> None:
        self._read("start", span + self._depth - 1)
        self._read("wait", span)
        self._write("wait", span - self._depth)  # That span had the same buffers.
        top, start, stop = self._rows(span)
        outputs = self._buffers(self._scratch.outputs, span)
        refs = {**self._buffers(self._scratch.inputs, span), **self._scratch.kept, **outputs}
        shortest = self._chain.heights[-1:]
        if (gather := self._gather) is not None:
            staging = self._scratch.staging
            spans.for_each_slice(stop - top, shortest, lambda x: gather.fill(refs["rows"], x, top + x.start, staging))
        for stage, stream, sums in zip(self._chain.stages, self._streams, self._scratch.partial_sums, strict=True):
            if stage.prepare is not None:
                spans.for_each_slice(stop - top, shortest, functools.partial(_prepare, stage.prepare, refs))
            loop(stream.tiles, functools.partial(self._one_tile, stage, stream, sums, refs, span, stop - top))
        if self._scratch.carried is not None:
            (out,) = outputs.values()
            self._carry(self._scratch.carried, out, start - top, stop - top)
        self._write("start", span)

    def _one_tile(
        self,
        stage: Stage,
        stream: _WeightStream,
        partial_sums: Ref | None,
        refs: Mapping[str, Ref],
        span: jax.Array,
        height: jax.Array,
        tile: jax.Array,
    ) -> None:
        matrices = stream.arrive(span, tile)
        k, n = stream.place(tile)

        def one_slice(rows: pl.Slice) -> None:
            row_slice = RowSlice(refs, rows, k, n)
            total = stage.multiply(row_slice, [stream.load(x, k, n) for x in matrices])
            if partial_sums is not None:
                total += jnp.where(k.start == 0, 0, partial_sums[rows, :])
                partial_sums[rows, :] = total
            per_column = [Matrix(None, *(None if x is None else x[...] for x in (y.scales, y.bias))) for y in matrices]
            for name, result in stage.finish(row_slice, total, per_column).items():  # type: ignore[arg-type]
                refs[name][rows, n] = result.astype(refs[name].dtype)

        spans.for_each_slice(height, self._chain.heights, one_slice)

    # Rows.

    def _rows(self, span: Index) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The row at the top of a span's buffers, and where its own start and stop."""
        start = self._table.spans.row_start[span]
        return align_down(start), start, self._table.spans.row_stop[span]

    def _buffers(self, ring: _Ring, span: Index) -> dict[str, Ref]:
        return {name: ref.at[slot_of(span, self._depth)] for name, ref in ring.buffers.items()}

    def _read(self, action: Action, span: Index) -> None:
        @pl.when(span < self._stop)
        def if_there_is_one() -> None:
            top, _, stop = self._rows(span)
            ring, backend = self._scratch.inputs, self._chain.backend
            semaphore = ring.semaphores.at[slot_of(span, self._depth)]
            for name, buffer in self._buffers(ring, span).items():
                rows = align_up(stop) - top
                copy_rows(action, self._inputs[name], buffer, semaphore, backend, rows=rows, source_row=top)

    def _write(self, action: Action, span: Index) -> None:
        @pl.when(span >= self._first)
        def if_there_is_one() -> None:
            top, _, stop = self._rows(span)
            ring, backend = self._scratch.outputs, self._chain.backend
            semaphore = ring.semaphores.at[slot_of(span, self._depth)]
            for name, buffer in self._buffers(ring, span).items():
                rows = align_down(stop) - top
                copy_rows(action, buffer, self._outputs[name], semaphore, backend, rows=rows, target_row=top)

    def _carry(self, carried: Ref, out: Ref, start: jax.Array, stop: jax.Array) -> None:
        """Puts the earlier spans' rows at the top of `out`, and keeps its last block. Rows count from its top."""
        row = lax.broadcasted_iota(jnp.int32, carried.shape, 0)
        head = pl.ds(0, ROW_ALIGNMENT)
        out[head, :] = jnp.where(row < start, carried[...], out[head, :].astype(jnp.float32)).astype(out.dtype)
        last = align_down(stop - 1)
        tail = out[pl.ds(aligned(last), ROW_ALIGNMENT), :].astype(jnp.float32)
        carried[...] = jnp.where(row < stop - last, tail, self._table.fill[0])  # type: ignore[index]

    def _fill(self, ref: Ref) -> None:
        ref[...] = jnp.full(ref.shape, self._table.fill[0], jnp.float32).astype(ref.dtype)  # type: ignore[index]

    def _write_rows_of_no_group(self, carried: Ref) -> None:
        """Those before this core's groups and after them, and the block in which its last group ends."""
        (out,), (ring,) = self._outputs.values(), self._scratch.outputs.buffers.values()
        semaphore, backend = self._scratch.outputs.semaphores.at[jnp.int32(0)], self._chain.backend
        low, high = self._table.own_rows[self._share], self._table.own_rows[self._share + 1]
        start, stop = (jnp.clip(self._table.grouped_rows[i], low, high) for i in range(2))
        height = min(ring.shape[1], 8 * ROW_ALIGNMENT)
        filled, last_block = ring.at[jnp.int32(0)], ring.at[jnp.int32(1), pl.ds(0, ROW_ALIGNMENT)]

        def write(action: Action, first: jax.Array, end: jax.Array) -> None:
            def one_copy(i: jax.Array) -> None:
                row = first + i * height
                copy_rows(action, filled, out, semaphore, backend, rows=jnp.minimum(end - row, height), target_row=row)

            loop(pl.cdiv(end - first, jnp.int32(height)), one_copy)

        @pl.when((low < align_down(start)) | (align_down(stop) < high))
        def if_there_are_any() -> None:
            blocks = height // ROW_ALIGNMENT
            loop(blocks, lambda i: self._fill(filled.at[pl.ds(aligned(i * ROW_ALIGNMENT), ROW_ALIGNMENT)]))
            last_block[...] = carried[...].astype(last_block.dtype)
            unfinished = align_up(stop) - align_down(stop)
            action: Action
            for action in ("start", "wait"):
                write(action, low, align_down(start))
                copy_rows(action, last_block, out, semaphore, backend, rows=unfinished, target_row=align_down(stop))
                write(action, align_up(stop), high)


def fits(chain: Chain) -> bool:
    """It does not depend on the number of rows or groups."""
    return _buffers(chain, _possible_column_shares(chain)[-1]) is not None


def runs_well(chain: Chain, groups: int) -> bool:
    """Whether it fits with spans that hold a usual group, or that take far longer than their weights' copies."""
    sizes, chip = _buffers(chain, 1), chain.backend.chip
    enough = min(chain.m // groups, chain.most_rows, 1.5 * chip.ridge_rows)
    return sizes is not None and sizes.rows >= enough


def _buffers(chain: Chain, column_shares: int) -> Buffers | None:
    def row_bytes(arrays: Mapping[str, ShapeAndDtype]) -> int:
        return sum(x.shape[1] * x.dtype.itemsize for x in arrays.values())

    return chain_memory.share_out(
        chain.backend.chip,
        [stage.footprint(column_shares) for stage in chain.stages],
        copied_row_bytes=row_bytes(chain.inputs) + row_bytes(chain.outputs) // column_shares,
        kept_row_bytes=row_bytes(chain.kept),
        resident_bytes=0 if chain.gathered is None else tiling.nbytes(chain.gathered.words),
        most_rows=min(chain.most_rows, chain.m),
        unit=chain.heights[-1],
    )


def _possible_column_shares(chain: Chain) -> list[int]:
    """Only a lone stage's columns can be shared out, since a later stage needs them all. It may read no `n_tile`."""
    stage, *later = chain.stages
    tiles, rest = divmod(stage.k_and_n[1], stage.tn)
    return [1] if later or rest else [shares for shares in range(1, tiles + 1) if tiles % shares == 0]


def _column_shares(chain: Chain, groups: int) -> int:
    """Each share reads the rows again, so it takes the fewest that leave room for nearly the tallest spans."""
    choices = {x: sizes.rows for x in _possible_column_shares(chain) if (sizes := _buffers(chain, x))}
    tall = [shares for shares, rows in choices.items() if 3 * rows >= 2 * max(choices.values())]
    has_few_rows = chain.m <= max(ROW_ALIGNMENT * groups, 512)  # Too few to cut finely between two cores.
    return next((x for x in tall if has_few_rows and x % chain.backend.chip.info.num_cores == 0), tall[0])


def run(chain: Chain, offsets: Offsets) -> dict[str, jax.Array]:
    """The outputs of a chain that fits."""
    chip, m = chain.backend.chip, chain.m
    # Room for spans far taller than the usual group is better spent on more of them.
    chain = dataclasses.replace(chain, most_rows=min(chain.most_rows, max(2 * m // (len(offsets) - 1), 512)))
    column_shares = _column_shares(chain, groups=len(offsets) - 1)
    row_shares = chip.info.num_cores if column_shares % 2 else 1
    sizes = _buffers(chain, column_shares)
    assert sizes is not None
    # The fast interpreter's sums depend on a product's height, which a TPU's do not.
    heights = chain.heights[-1:] if chain.backend.implementation == "interpret" else chain.heights
    chain = dataclasses.replace(chain, heights=tuple(x for x in heights if x <= sizes.rows))
    cut = spans.balanced_cut(offsets, m, chip) if row_shares == 2 else None
    table = _Table(
        spans.of_rows(offsets, m, sizes.rows, chain.heights[-1], cut),
        own_rows=jnp.stack([jnp.int32(x) for x in (0, cut, m) if x is not None]),
        grouped_rows=jnp.stack([offsets[0], offsets[-1]]),
        fill=None if chain.fill is None else chain.fill[None],
        source_row=None if chain.gathered is None else chain.gathered.source_row,
    )
    weights = [[_with_flat_block_scales(x) for x in stage.matrices] for stage in chain.stages]
    words = None if chain.gathered is None else chain.gathered.words
    in_hbm, outputs = [dict(chain.inputs), weights], [dict(chain.outputs)]
    inputs = [*in_hbm, words]
    flops = sum(2 * m * math.prod(stage.k_and_n) * len(stage.matrices) for stage in chain.stages)
    (results,) = launch(
        lambda *refs: _Step(chain, column_shares, *refs).run(),
        inputs,
        outputs,
        name=chain.name,
        backend=chain.backend,
        grid=(row_shares, column_shares),
        semantics=("parallel", "parallel"),
        in_specs=[*in_space(pl.ANY, in_hbm), in_space(pltpu.VMEM, words)],
        out_specs=in_space(pl.ANY, outputs),
        tables=table,
        scratch=[_scratch(chain, weights, sizes, column_shares)],
        cost=pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=tiling.nbytes(inputs, outputs)),
    )
    return results


def _with_flat_block_scales(matrix: Matrix[jax.Array]) -> Matrix[jax.Array]:
    """Each group's as one row of whole tiles, which can be copied."""
    if matrix.block_scales is None:
        return matrix
    flat = matrix.block_scales.reshape(len(matrix.block_scales), 1, -1)
    return matrix._replace(block_scales=tiling.padded(flat, tiling.round_up(flat.shape[2], LANES)))


def _scratch(
    chain: Chain, weights: Sequence[Sequence[Matrix[jax.Array]]], sizes: Buffers, column_shares: int
) -> _Scratch:
    def rows_ring(arrays: Mapping[str, ShapeAndDtype], shares: int) -> _Ring:
        refs = {
            name: pltpu.VMEM((sizes.depth, sizes.rows, x.shape[1] // shares), x.dtype) for name, x in arrays.items()
        }
        return _Ring(refs, pltpu.SemaphoreType.DMA((sizes.depth,)))

    def weights_ring(stage: Stage, matrices: Sequence[Matrix[jax.Array]], slots: int) -> _Ring:
        def ring(x: Matrix[jax.Array]) -> Matrix[Ref]:
            per_column = pltpu.VMEM((slots, 1, stage.tn), jnp.float32)
            return Matrix(
                values=pltpu.VMEM((slots, *stage.ordered(stage.tk, stage.tn)), x.values.dtype),
                scales=None if x.scales is None else per_column,
                bias=None if x.bias is None else per_column,
                block_scales=None
                if x.block_scales is None
                else pltpu.SMEM((slots, *x.block_scales.shape[1:]), jnp.float32),
            )

        return _Ring([ring(x) for x in matrices], pltpu.SemaphoreType.DMA((slots,)))

    def partial_sums(stage: Stage) -> Ref | None:
        return pltpu.VMEM((sizes.rows, stage.sums * stage.tn), jnp.float32) if stage.tiles_k > 1 else None

    own_columns = chain.stages[-1].k_and_n[1] // column_shares
    return _Scratch(
        inputs=rows_ring(chain.inputs, 1),
        outputs=rows_ring(chain.outputs, column_shares),
        kept={name: pltpu.VMEM((sizes.rows, x.shape[1]), x.dtype) for name, x in chain.kept.items()},
        weights=list(map(weights_ring, chain.stages, weights, sizes.slots)),
        partial_sums=list(map(partial_sums, chain.stages)),
        carried=None if chain.fill is None else pltpu.VMEM((ROW_ALIGNMENT, own_columns), jnp.float32),
        staging=None if chain.gathered is None else chain.gathered.staging(chain.heights[-1]),
    )
