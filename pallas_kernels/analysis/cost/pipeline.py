"""Follows one `pallas_call` through its grid: which blocks each step copies, and how long the steps take."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Bool, Int

from pallas_kernels.analysis import kernels, walker
from pallas_kernels.analysis.cost import memory, recorder, timeline, translator, views
from pallas_kernels.analysis.cost.scalars import UNKNOWN
from pallas_kernels.analysis.cost.timeline import Cost, Event
from pallas_kernels.analysis.cost.usage import Usage
from pallas_kernels.analysis.walker import Aval, BlockMapping, Eqn
from pallas_kernels.core.chips import Chip
from pallas_kernels.pallas import tiling

MOST_STEPS = 2**22  # Each block's position becomes an array with one element per step.

_MOST_TABLE_ELEMENTS = 2**22

PerStep: TypeAlias = Int[np.ndarray, " steps"]  # A value for each grid step.
Steps: TypeAlias = Int[np.ndarray, " steps"]  # Grid steps by number, in the order in which a core takes them.


def kernel_name(kernel: Eqn) -> str:
    """The `name` of a `pallas_call`, or else that of its kernel function."""
    return kernel.params.get("name") or kernel.params["jaxpr"].debug_info.func_name


def scalar_operands(kernel: Eqn) -> list[int]:
    """The positions of the operands that can steer the grid: its dynamic bounds, and what is or may get in SMEM."""
    num_bounds = kernel.params["grid_mapping"].num_dynamic_grid_bounds
    # The bounds come first, and have no ref.
    body = kernel.params["jaxpr"]
    refs = zip(range(num_bounds, len(kernel.invars)), memory.refs_of(kernel), strict=False)
    fills_smem = any(_copies_to_smem(eqn) for eqn in walker.equations(body))

    def can_steer(ref: Aval) -> bool:
        is_table = ref.dtype in (np.int32, np.uint32) and math.prod(ref.shape) <= _MOST_TABLE_ELEMENTS
        return memory.space_of(ref) == "smem" or (fills_smem and is_table)

    return [*range(num_bounds), *(position for position, ref in refs if can_steer(ref))]


def _copies_to_smem(eqn: Eqn) -> bool:
    if eqn.primitive.name != "dma_start":
        return False
    return memory.space_of(kernels.copy_of(eqn, eqn.invars).target.ref.aval) == "smem"


@dataclasses.dataclass
class Window:
    """Where one operand's block is at each step.

    Attributes:
      mapping: the operand's `BlockSpec`.
      starts: for each axis, the block's first element at each step. None if that depends on data.
      sizes: the block's size on each axis.
      is_output: whether the kernel writes the block.
    """

    mapping: BlockMapping
    starts: list[PerStep | None]
    sizes: list[int]
    is_output: bool

    @property
    def known_starts(self) -> list[PerStep]:
        return [start for start in self.starts if start is not None]

    @property
    def is_known(self) -> bool:
        return len(self.known_starts) == len(self.starts)

    def moves(self, steps: Steps, if_unknown: bool) -> Bool[np.ndarray, " steps"]:
        """Whether each step's block differs from the previous step's. An unknown index counts as `if_unknown`."""
        moved = np.full(len(steps), if_unknown and not self.is_known)
        for start in self.known_starts:
            moved[1:] |= np.diff(start[steps]) != 0
        moved[:1] = True
        return moved

    def block_bytes(self, steps: Steps) -> PerStep:
        """What one copy of the block moves. An edge block is cut off at the array's end, but copies whole tiles."""
        array = self.mapping.array_aval
        shape = [
            np.asarray(size) if start is None else np.clip(end - start[steps].astype(np.int64), 0, size)
            for start, size, end in zip(self.starts, self.sizes, array.shape, strict=True)
        ]
        *leading, rows, lanes = np.asarray(1), np.asarray(1), *shape
        block_rows, _ = memory.rows_and_lanes(self.sizes)
        tile_rows = min(block_rows, tiling.SUBLANES)
        elements = math.prod(leading) * tiling.round_up(rows, tile_rows) * tiling.round_up(lanes, tiling.LANES)
        return elements * array.dtype.itemsize


class _Copies(NamedTuple):
    """What the pipeline copies of some blocks, at each step."""

    nbytes: list[int]
    number: list[int]


class Pipeline:
    """One `pallas_call`, with its grid laid out and its index maps evaluated.

    Args:
      kernel: the `pallas_call`.
      scalars: the values of those of its `scalar_operands` that are known, by position.
      chip: the TPU that runs it.
      worst_case: whether what depends on data goes the costliest way, or the cheapest.
      most_events: how many iterations, branches and copies of the body are followed on one core.

    Attributes:
      grid: the size of each axis, those that `vmap` added included. One that depends on unknown data counts as 1.
      num_steps: their product.
      windows: the block of each input and output.
      unseen: the work that could not be counted. It is complete after `cost`.
      has_guessed: whether the best and the worst case may differ. It is settled after `cost`.
    """

    def __init__(
        self,
        kernel: Eqn,
        scalars: dict[int, np.ndarray],
        chip: Chip,
        worst_case: bool,
        most_events: int = recorder.MOST_EVENTS,
    ) -> None:
        self.kernel = kernel
        self.unseen: list[str] = []
        self._chip = chip
        self._worst_case = worst_case
        self._most_events = most_events
        grid_mapping = kernel.params["grid_mapping"]

        # The operands are the grid's dynamic bounds, then the scalar-prefetch tables, then the blocked inputs.
        operands = [scalars.get(position) for position in range(len(kernel.invars))]
        tables_start = grid_mapping.num_dynamic_grid_bounds
        self._contents = operands[tables_start:]

        bounds = iter(operands[:tables_start])
        sizes = [size if isinstance(size, int) else next(bounds) for size in grid_mapping.grid]
        self.grid = [1 if size is None else int(size) for size in sizes]
        self.num_steps = math.prod(self.grid)
        if self.num_steps > MOST_STEPS:
            raise ValueError(f"fn: expected kernels of at most {MOST_STEPS} grid steps, got a grid of {self.grid}")
        if any(size is None for size in sizes):
            self.unseen.append("further steps of a grid whose size depends on data; pass that array's values")
        self._program_ids = list(np.indices(self.grid, np.int32).reshape(len(self.grid), self.num_steps))
        # The kernel's own code does not see the axes that `vmap` added.
        self._own_axes = [axis for axis in range(len(self.grid)) if axis not in grid_mapping.vmapped_dims]

        self._prefetched = [recorder.table_of(array) for array in self._contents[: grid_mapping.num_index_operands]]
        self.windows = [
            self._window(mapping, is_output=position >= grid_mapping.num_inputs)
            for position, mapping in enumerate(grid_mapping.block_mappings)
        ]
        self.has_guessed = not all(window.is_known for window in self._copied_windows())

    def cost(self) -> Cost:
        """Runs the kernel, and times each core's share of it."""
        return timeline.cost(self.events(), self._chip)

    def events(self) -> list[list[Event]]:
        """What each core does."""
        body = self._body()
        self.unseen += body.program.unseen
        return [self._core_events(steps, body) for steps in self._steps_of_cores()]

    # Index maps.

    def _window(self, mapping: BlockMapping, is_output: bool) -> Window:
        sizes = [getattr(dim, "block_size", 1) for dim in mapping.block_shape]  # A squeezed axis has none.
        indices = self._block_indices(mapping)
        if len(indices) != len(sizes):  # The index map gives slices of a size that varies.
            return Window(mapping, [None] * len(sizes), sizes, is_output)

        starts: list[PerStep | None] = []
        for index, size, dim in zip(indices, sizes, mapping.block_shape, strict=True):
            stride = 1 if isinstance(dim, pl.Element) else size
            starts.append(None if index is None else index * stride)
        return Window(mapping, starts, sizes, is_output)

    def _block_indices(self, mapping: BlockMapping) -> list[PerStep | None]:
        """The results of an index map. It runs only along the axes of the grid that it reads."""
        index_map = mapping.index_map_jaxpr
        translating = translator.Translator(self._chip)
        ids = [translating.parameter() for _ in self.grid]
        refs = [views.whole(translating.buffer(), var.aval) for var in walker.inputs(index_map)[len(ids) :]]
        program = translating.translate(index_map, [*ids, *refs])
        tables = {ref.buffer: table for ref, table in zip(refs, self._prefetched, strict=True)}
        function = program.bound(recorder.Recorder(self._chip, self._worst_case), tables)

        is_read = [index.code in program.parameters for index in ids]
        shape = [size if read else 1 for size, read in zip(self.grid, is_read, strict=True)]
        points = itertools.product(*map(range, itertools.compress(self.grid, is_read)))
        results = list(itertools.starmap(function, points))
        indices: list[PerStep | None] = []
        for axis in range(len(walker.body_of(index_map).outvars)):
            values = [result[axis] for result in results]
            if any(value is UNKNOWN for value in values):
                indices.append(None)
            else:
                indices.append(np.broadcast_to(np.array(values, np.int64).reshape(shape), self.grid).ravel())
        return indices

    # The body.

    def _body(self) -> "_Body":
        grid_mapping = self.kernel.params["grid_mapping"]
        jaxpr = self.kernel.params["jaxpr"]
        translating = translator.Translator(self._chip)
        arguments: dict[str, PerStep] = {}

        def parameter(values: PerStep) -> translator.Scalar:
            scalar = translating.parameter()
            arguments[scalar.code] = values
            return scalar

        translating.program_ids = [parameter(self._program_ids[axis]) for axis in self._own_axes]
        translating.grid = [self.grid[axis] for axis in self._own_axes]
        translating.axes_by_name = dict(zip(grid_mapping.grid_names or (), translating.program_ids, strict=False))

        args: list[translator.Value] = []
        contents: dict[str, np.ndarray | None] = {}
        windows = [None] * grid_mapping.num_index_operands + self.windows
        for ref, array, window in itertools.zip_longest(memory.refs_of(self.kernel), self._contents, windows):
            if not kernels.is_ref(ref):  # A scalar that a `pl.kernel` closes over.
                args.append(translating.opaque() if array is None else translating.constant(array))
                continue
            view = views.whole(translating.buffer(), ref)
            is_known = array is not None and (window is None or window.is_known)
            if is_known and window and ref.shape != window.mapping.array_aval.shape:
                view = _block_view(view, window, [parameter(start) for start in window.known_starts])
            contents[view.buffer] = array if is_known else None
            args.append(view)
        program = translating.translate(jaxpr, args)
        return _Body(program, [arguments[name] for name in program.parameters], contents)

    def _body_events(self, steps: Steps, body: "_Body") -> Iterator[Sequence[Event]]:
        """What the body does in each of one core's steps."""
        core = recorder.Recorder(self._chip, self._worst_case, self._most_events)
        tables = {name: recorder.table_of(array) for name, array in body.contents.items()}
        function = body.program.bound(core, tables)

        def run(*arguments: int) -> Sequence[Event]:
            start = len(core.events)
            function(*arguments)
            core.check_length()
            return core.events[start:]

        step = run if body.program.writes_tables else functools.cache(run)
        for _, *arguments in zip(steps, *(values[steps].tolist() for values in body.arguments), strict=True):
            yield step(*arguments)
        self.unseen += sorted(core.unseen)
        self.has_guessed |= core.has_guessed

    # The steps.

    def _copied_windows(self) -> list[Window]:
        """An operand that stays in HBM is left to the kernel's own copies."""
        return [window for window in self.windows if memory.space_of(window.mapping.block_aval) != "hbm"]

    def _parallel_axes(self) -> list[int]:
        semantics = getattr(self.kernel.params["compiler_params"], "dimension_semantics", None) or ()
        kinds = zip(self._own_axes, semantics, strict=False)
        declared = [axis for axis, kind in kinds if getattr(kind, "value", kind) == "parallel"]
        return sorted([*declared, *self.kernel.params["grid_mapping"].vmapped_dims])

    def _steps_of_cores(self) -> Sequence[Steps]:
        """A second core takes half of a parallel axis, an even one if there is one."""
        axes = [axis for axis in self._parallel_axes() if self.grid[axis] > 1]
        if self._chip.info.num_cores == 1 or not axes:
            return [np.arange(self.num_steps)]
        even_axes = [axis for axis in axes if self.grid[axis] % 2 == 0]
        axis = (even_axes or axes)[0]
        in_first_half = self._program_ids[axis] < pl.cdiv(self.grid[axis], 2)
        return [np.flatnonzero(in_first_half), np.flatnonzero(~in_first_half)]

    def _copies(self, steps: Steps, is_output: bool, is_buffered: bool) -> _Copies:
        """A block is read by the first step that uses it, and written by the last."""
        nbytes = np.zeros(len(steps), np.int64)
        count = np.zeros(len(steps), np.int64)
        for window in self._copied_windows():
            if window.is_output == is_output and (memory.buffer_count(window.mapping) > 1) == is_buffered:
                is_first_use = window.moves(steps, if_unknown=self._worst_case)
                is_copied = np.roll(is_first_use, -1) if is_output else is_first_use
                nbytes += window.block_bytes(steps) * is_copied
                count += is_copied
        return _Copies(nbytes.tolist(), count.tolist())

    def _core_events(self, steps: Steps, body: "_Body") -> list[Event]:
        """Double buffering: a step starts the next one's reads, waits for its own, computes, and starts its writes.

        Then it waits for the writes of the step before. A block with one buffer cannot overlap the step that uses it.
        """
        reads = self._copies(steps, is_output=False, is_buffered=True)
        writes = self._copies(steps, is_output=True, is_buffered=True)
        blocking_reads = self._copies(steps, is_output=False, is_buffered=False)
        blocking_writes = self._copies(steps, is_output=True, is_buffered=False)
        counts = np.sum([x.number for x in (reads, writes, blocking_reads, blocking_writes)], axis=0).tolist()

        @functools.cache
        def overhead(copies: int) -> Event:
            usage = Usage(steps=1, copies=copies)
            return timeline.Work(usage, block=usage)

        @functools.cache
        def start(semaphore: str, nbytes: int, route: timeline.Route) -> list[Event]:
            return [timeline.Start(semaphore, nbytes, route)] if nbytes else []

        @functools.cache
        def wait(semaphore: str, nbytes: int) -> list[Event]:
            return [timeline.Wait(semaphore, nbytes)] if nbytes else []

        @functools.cache
        def before_body(next_read: int, read: int, blocking: int, copies: int) -> list[Event]:
            started = [*start("one", blocking, timeline.READ), *start("in", next_read, timeline.READ)]
            return [*started, overhead(copies), *wait("in", read), *wait("one", blocking)]

        @functools.cache
        def after_body(write: int, last_write: int, blocking: int) -> list[Event]:
            started = [*start("one", blocking, timeline.WRITE), *start("out", write, timeline.WRITE)]
            return [*started, *wait("one", blocking), *wait("out", last_write)]

        befores = map(before_body, [*reads.nbytes[1:], 0], reads.nbytes, blocking_reads.nbytes, counts)
        afters = map(after_body, writes.nbytes, [0, *writes.nbytes], blocking_writes.nbytes)
        events = list(start("in", sum(reads.nbytes[:1]), timeline.READ))
        for before, inside, after in zip(befores, self._body_events(steps, body), afters, strict=True):
            events += before
            events += inside
            events += after
        return events


class _Body(NamedTuple):
    """A kernel's translated body, and what it runs on."""

    program: translator.Program
    arguments: list[PerStep]
    contents: dict[str, np.ndarray | None]  # Of each buffer, as the kernel begins.


def _block_view(view: views.View, window: Window, starts: Sequence[translator.Scalar]) -> views.View:
    """The view of a block as a part of its whole operand."""
    operand = dataclasses.replace(view, axes=views.contiguous(window.mapping.array_aval.shape))
    offset = " + ".join(f"{start} * {axis.stride}" for start, axis in zip(starts, operand.axes, strict=True))
    kept = zip(window.sizes, operand.axes, window.mapping.block_shape, strict=True)
    axes = [views.Axis(size, size, axis.stride) for size, axis, dim in kept if not isinstance(dim, pl.Squeezed)]
    return dataclasses.replace(view, axes=tuple(axes), offset=offset)
