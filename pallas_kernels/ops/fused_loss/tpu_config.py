"""Chooses the tiles of the fused losses on a TPU.

A block of tokens stays in VMEM while the weights stream past, so it must be tall enough to hide their copies. A tile
must be large enough to hide the fixed costs of a step. Against those stand VMEM and the size of the kernel's code.
Which of them binds changes with the hidden size and the chip, so every pair of sizes is tried.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.ops.fused_loss.config import ROW_MULTIPLE, FusedLossConfig, HeadShape, Problem
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES, MIB, SUBLANES

HIDDEN_PIECE = 2048  # How much of the hidden states' gradient is made at a time, which bounds that temporary.
TOTAL_PIECES = 4  # A block of that gradient from earlier slabs is read in this many steps.

REGISTER = SUBLANES * LANES
MOST_OPERATIONS = 37_500  # Of a kernel's code, as `_operations` estimates it. Users wait for the compiler too.
SPARE_VMEM = 2 * MIB
_LARGE_HIDDEN_SIZE = 2048
_USUAL_TOKENS = 4096  # Tiles are chosen for this many, so that their width does not depend on the batch.
_SLAB_ELEMENTS = 2**26  # A slab of fewer logits than this is over too soon to pay for starting its kernels.
_HEIGHTS = (256, 128, 64, 32, 16)  # Of a tile. A taller one would skip fewer masked tokens.
_WIDTHS = (LANES, *range(256, 4097, 256))
_BLOCKS = (1, 2, 3, 4, 6, 8, 12, 16)  # The tiles of tokens in a block.


class Pass(NamedTuple):
    """What one kernel does beside its job's arithmetic."""

    projected: tuple[HeadShape, ...]
    pulled: tuple[HeadShape, ...] = ()  # The heads whose hidden states' gradient it sums.
    logit_bytes: int = 0  # What it moves for each logit: saved logits, and their gradients.
    adds_to_total: bool = False  # Whether it also reads the gradient that earlier slabs have summed.


class Tiles(NamedTuple):
    """Of one kernel.

    Attributes:
      tokens: of a block.
      height: the tokens of a tile.
      width: its classes.
      turns: in how many turns of a loop a product goes over the hidden size. More make the kernel's code smaller.
      token_buffers: how many blocks of hidden states, and of their gradient, are in VMEM.
      weight_buffers: the same for the weights.
    """

    tokens: int
    height: int
    width: int
    turns: int
    token_buffers: int
    weight_buffers: int


def dz_itemsize(problem: Problem) -> int:
    return 2 if problem.policy.dot == "bf16" else 4


def mxu_passes(problem: Problem) -> int:
    return {"bf16": 1, "bf16x3": 3, "fp32": 6}[problem.policy.dot]


def pulls_apart(problem: Problem) -> bool:
    """Whether a backward pass that projects leaves the hidden states' gradient to a kernel of its own.

    At a large hidden size that gradient would crowd the tokens out of VMEM. At a small one, a second product in the
    same kernel helps to hide the vector work, and saves reading `dz` once more.
    """
    return max(x.size for x in problem.heads[: problem.trained]) >= _LARGE_HIDDEN_SIZE


def _projecting(problem: Problem) -> list[Pass]:
    """The kernels that take `tokens` and `classes`."""
    forward = Pass(problem.heads, logit_bytes=4 * len(problem.heads) * problem.saves_logits)
    backward = Pass(problem.heads, logit_bytes=dz_itemsize(problem) * problem.trained)
    return [forward, backward] if pulls_apart(problem) else [forward]


def _pulling(problem: Problem) -> list[Pass]:
    """The kernels that may take `backward_tokens` and `compute_classes`."""
    trained = problem.heads[: problem.trained]
    dz_bytes = dz_itemsize(problem) * problem.trained
    passes = [] if pulls_apart(problem) else [Pass(problem.heads, trained, dz_bytes, adds_to_total=True)]
    if problem.saves_logits:
        passes.append(Pass((), trained, dz_bytes + 4 * len(problem.heads), adds_to_total=True))
    if len(problem.heads) == 1 and problem.lists == (1,):  # For a frozen kernel.
        passes.append(Pass(problem.heads, trained))
    return passes


def padded_size(head: HeadShape) -> int:
    return tiling.round_up(head.size, LANES)


def _token_bytes(work: Pass) -> int:
    """Of one token's hidden states and their gradient."""
    return sum(padded_size(x) * x.hidden_itemsize for x in work.projected) + sum(
        4 * padded_size(x) for x in work.pulled
    )


def _class_bytes(work: Pass) -> int:
    """Of one class's weights. A head that is pulled is also projected, unless its logits were saved."""
    return sum(padded_size(x) * x.kernel_itemsize for x in work.projected or work.pulled)


def operand_operations(problem: Problem) -> float:
    """What it takes to bring a register's worth of an operand to the matrix unit, as counted after Mosaic's passes."""
    if problem.is_plain_product:
        return 3.3
    return 20 if problem.policy.dot == "bf16x3" else 6


def _operations(problem: Problem, work: Pass, tiles: Tiles) -> float:
    """Roughly the size of the kernel's code."""
    projected = sum(map(padded_size, work.projected)) / tiles.turns
    pulled = sum(map(padded_size, work.pulled)) / tiles.turns
    operands = (tiles.height + tiles.width) * projected + tiles.width * pulled
    sums = 5 * tiles.height * pulled  # Loaded, added to and stored.
    logits = tiles.height * (tiles.width + 2 * LANES) * (problem.vector_ops + work.logit_bytes / 2)
    return (operands * operand_operations(problem) + sums + logits) / REGISTER


def _vmem_bytes(problem: Problem, work: Pass, tiles: Tiles) -> int:
    # Each list has its indices and its values, and the other columns share one register's width.
    list_lanes = LANES + sum(2 * tiling.round_up(k, LANES) for k in problem.lists) + 2 * LANES * bool(work.pulled)
    small_blocks = 2 * 4 * list_lanes
    earlier_total = 2 * sum(4 * padded_size(x) for x in work.pulled) // TOTAL_PIECES * work.adds_to_total
    for_each_token = tiles.token_buffers * _token_bytes(work) + small_blocks + earlier_total
    blocks = tiles.tokens * (for_each_token + 2 * tiles.width * work.logit_bytes)
    weights = tiles.weight_buffers * tiles.width * _class_bytes(work)

    live_tiles = 4 + problem.vector_ops // 8
    logits = 4 * tiles.height * (live_tiles * (tiles.width + LANES) + 3 * list_lanes)
    pulled_piece = 8 * tiles.height * min(max(map(padded_size, work.pulled), default=0), HIDDEN_PIECE)
    longest = max(map(padded_size, work.projected or work.pulled), default=0) // tiles.turns
    converted = 0 if problem.is_plain_product else 8 * (tiles.height + tiles.width) * longest
    return blocks + weights + logits + pulled_piece + converted


def _arrangements(tokens: int, height: int, width: int) -> Iterator[Tiles]:
    """The best first."""
    for turns, buffers in itertools.product((1, 2, 3, 4, 6, 8, 16, 32), ((2, 2), (1, 2), (1, 1))):
        yield Tiles(tokens, height, width, turns, *buffers)


def _fitting(problem: Problem, work: Pass, tokens: int, height: int, width: int) -> Tiles | None:
    room = problem.chip.vmem_budget - SPARE_VMEM
    # The turns decide the order of a sum, so there they must be the same in every pass.
    sized_for = Pass(problem.heads, problem.heads, 4) if problem.is_invariant else work
    for tiles in _arrangements(tokens, height, width):
        if _operations(problem, sized_for, tiles) <= MOST_OPERATIONS and _vmem_bytes(problem, work, tiles) <= room:
            return tiles
    return None


def tiles_for(problem: Problem, work: Pass, tokens: int, height: int, width: int) -> Tiles:
    """The best arrangement of these sizes. A user's may fit in none, and then get the leanest."""
    return _fitting(problem, work, tokens, height, width) or Tiles(tokens, height, width, 4, 1, 1)


def _seconds(problem: Problem, work: Pass, tiles: Tiles, launches: int) -> float:
    """Roughly one core's time, to choose between tiles."""
    chip, rates = problem.chip, problem.chip.rates
    steps_across = pl.cdiv(problem.classes, tiles.width * chip.info.num_cores)
    steps = pl.cdiv(problem.tokens, tiles.tokens) * steps_across
    logits = problem.tokens * steps_across * tiling.round_up(tiles.width, chip.info.mxu_column_size)

    flops = 2 * mxu_passes(problem) * logits * sum(x.size for x in (*work.projected, *work.pulled))
    slowdown = max(chip.info.mxu_column_size / 2 / tiles.height, 1)  # Few rows do not hide the loading of weights.
    mxu = flops * slowdown / chip.info.bf16_ops_per_second
    vector = logits * problem.vector_ops * 0.75 / REGISTER * rates.vector_cycles / rates.hertz
    # Only in straight-line code does the vector unit work beside the matrix unit.
    compute = max(mxu, vector) if tiles.turns == 1 else mxu + vector

    stretches = 1 if tiles.turns == 1 else 1 + tiles.turns * len((*work.projected, *work.pulled))
    overhead = (
        steps * (rates.step_cycles + tiles.tokens // tiles.height * stretches * rates.stretch_cycles) / rates.hertz
    )

    weight_bytes = tiles.width * _class_bytes(work)
    streamed = (steps * weight_bytes + logits * work.logit_bytes) / chip.sustained_bytes_per_second
    unhidden_tokens = min(tiles.tokens, problem.tokens) if tiles.token_buffers == 2 else problem.tokens
    first_and_last = unhidden_tokens * _token_bytes(work) + weight_bytes + tiles.tokens * tiles.width * work.logit_bytes
    waiting = launches * first_and_last / chip.sustained_bytes_per_second
    return waiting + (max(compute + overhead, streamed) if tiles.weight_buffers == 2 else compute + overhead + streamed)


def slab_classes(problem: Problem) -> int:
    """At four times the hidden size, a slab's products dwarf the trip of the hidden states' gradient through HBM."""
    largest = max(x.size for x in problem.heads[: problem.trained])
    return tiling.round_up(max(4 * largest, 4096, _SLAB_ELEMENTS // problem.tokens), LANES)


class _Block(NamedTuple):
    seconds: float  # Infinite if it does not fit.
    tokens: int
    width: int


def _best_block(problem: Problem, passes: Sequence[Pass], height: int, widths: Sequence[int]) -> _Block:
    """For kernels that share their sizes."""

    def seconds(work: Pass, tokens: int, width: int) -> float:
        tiles = _fitting(problem, work, tokens, height, width)
        launches = pl.cdiv(problem.classes, slab_classes(problem)) if work.logit_bytes else 1
        return math.inf if tiles is None else _seconds(problem, work, tiles, launches)

    blocks = {tiling.even_tile(problem.tokens, count * height, height) for count in _BLOCKS}
    return min(_Block(sum(seconds(x, *sizes) for x in passes), *sizes) for sizes in itertools.product(blocks, widths))


def _widths(problem: Problem, height: int) -> tuple[int, int] | None:
    """`classes` and `compute_classes`, if any fit beside this height."""
    widest = min(problem.classes + 255, slab_classes(problem) // (TOTAL_PIECES * problem.chip.info.num_cores))
    widths = [x for x in _WIDTHS if x <= widest]
    projecting, pulling = _projecting(problem), _pulling(problem)
    if problem.is_invariant:  # The tiles decide the order of a sum, so they must be the same in every pass.

        def both(width: int) -> float:
            return sum(_best_block(problem, x, height, [width]).seconds for x in (projecting, pulling))

        widths = [min(widths, key=both)]
    first = _best_block(problem, projecting, height, widths)
    if problem.saves_logits:  # The two must meet wherever the saved classes end.
        widths = [x for x in widths if max(x, first.width) % min(x, first.width) == 0]
    second = _best_block(problem, pulling, height, widths) if pulling else first
    return (first.width, second.width) if first.seconds + second.seconds < math.inf else None


def _default(problem: Problem) -> FusedLossConfig:
    usual = problem._replace(tokens=_USUAL_TOKENS)
    for height in _HEIGHTS:
        if widths := _widths(usual, height):
            break
    classes, compute_classes = widths or (LANES, LANES)
    if not problem.is_invariant:  # A power of two, so that the tiles of any two passes nest.
        height = min(height, max(tiling.floor_power_of_two(2 * problem.tokens - 1), ROW_MULTIPLE))
    return FusedLossConfig(
        tokens=_best_block(problem, _projecting(problem), height, [classes]).tokens,
        classes=classes,
        compute_tokens=height,
        backward_tokens=_best_block(problem, _pulling(problem), height, [compute_classes]).tokens,
        backward_classes=slab_classes(problem),
        compute_classes=compute_classes,
    )


def _cut_to_fit(problem: Problem, given: FusedLossConfig) -> FusedLossConfig:
    height = min(given.compute_tokens, given.tokens, given.backward_tokens)
    if not problem.is_invariant:
        height = tiling.even_tile(problem.tokens, height, ROW_MULTIPLE)
    return FusedLossConfig(
        tokens=tiling.even_tile(problem.tokens, given.tokens, height),
        classes=tiling.even_tile(problem.classes, given.classes),
        compute_tokens=height,
        backward_tokens=tiling.even_tile(problem.tokens, given.backward_tokens, height),
        backward_classes=given.backward_classes,
        compute_classes=tiling.even_tile(problem.classes, given.compute_classes),
    )


@functools.lru_cache(maxsize=256)
def for_tpu(problem: Problem, given: FusedLossConfig | None) -> FusedLossConfig:
    return _default(problem) if given is None else _cut_to_fit(problem, given)
