"""Chooses the tiles of the fused losses on a TPU.

A block of tokens stays in VMEM while the weights stream past, so it must be tall enough to hide their copies. A tile
must be large enough to hide the fixed costs of a step. Against those stand VMEM and the size of the kernel's code.
Which of them binds changes with the hidden size and the chip, so every pair of sizes is tried.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.ops.fused_loss.config import ROW_MULTIPLE, FusedLossConfig, HeadShape, Problem
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES, MIB, SUBLANES

HIDDEN_PIECE = 2048  # How much of the hidden states' gradient is made at a time, which bounds that temporary.
TOTAL_PIECES = 4  # A block of that gradient from earlier slabs is read in this many steps.

_REGISTER = SUBLANES * LANES
_MOST_OPERATIONS = 36_000  # Of a kernel's code, as `_operations` estimates it. Users wait for the compiler too.
_SPARE_VMEM = 2 * MIB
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


def _passes(problem: Problem) -> tuple[Pass, Pass]:
    """The forward and the backward pass, when all that may be wanted is."""
    trained = problem.heads[: problem.trained]
    saved_bytes = 4 * len(problem.heads) * problem.saves_logits
    dz_bytes = dz_itemsize(problem) * len(trained)
    return Pass(problem.heads, (), saved_bytes), Pass(problem.heads, trained, saved_bytes + dz_bytes, True)


def _padded_size(head: HeadShape) -> int:
    return tiling.round_up(head.size, LANES)


def _token_bytes(work: Pass) -> int:
    """Of one token's hidden states and their gradient."""
    return sum(_padded_size(x) * x.hidden_itemsize for x in work.projected) + sum(
        4 * _padded_size(x) for x in work.pulled
    )


def _class_bytes(work: Pass) -> int:
    """Of one class's weights. A head that is pulled is also projected, unless its logits were saved."""
    return sum(_padded_size(x) * x.kernel_itemsize for x in work.projected or work.pulled)


def _is_plain_product(problem: Problem) -> bool:
    """Whether the matrix unit takes the operands as they are loaded."""
    itemsize = {"bf16": 2, "fp32": 4}.get(problem.policy.dot)
    return all(x.hidden_itemsize == x.kernel_itemsize == itemsize for x in problem.heads)


def _operand_operations(problem: Problem) -> float:
    """What it takes to bring a register's worth of an operand to the matrix unit, as counted after Mosaic's passes."""
    if _is_plain_product(problem):
        return 3.3
    return 20 if problem.policy.dot == "bf16x3" else 6


def _operations(problem: Problem, work: Pass, tiles: Tiles) -> float:
    """Roughly the size of the kernel's code."""
    projected = sum(map(_padded_size, work.projected)) / tiles.turns
    pulled = sum(map(_padded_size, work.pulled)) / tiles.turns
    operands = (tiles.height + tiles.width) * projected + tiles.width * pulled
    sums = 5 * tiles.height * pulled  # Loaded, added to and stored.
    logits = tiles.height * (tiles.width + 2 * LANES) * (problem.vector_ops + 2 * work.logit_bytes)
    return (operands * _operand_operations(problem) + sums + logits) / _REGISTER


def _vmem_bytes(problem: Problem, work: Pass, tiles: Tiles) -> int:
    # Each list has its indices and its values, and the other columns share one register's width.
    list_lanes = LANES + sum(2 * tiling.round_up(k, LANES) for k in problem.lists) + 2 * LANES * bool(work.pulled)
    small_blocks = 2 * 4 * list_lanes
    earlier_total = 2 * sum(4 * _padded_size(x) for x in work.pulled) // TOTAL_PIECES * work.adds_to_total
    for_each_token = tiles.token_buffers * _token_bytes(work) + small_blocks + earlier_total
    blocks = tiles.tokens * (for_each_token + 2 * tiles.width * work.logit_bytes)
    weights = tiles.weight_buffers * tiles.width * _class_bytes(work)

    live_tiles = 4 + problem.vector_ops // 8
    logits = 4 * tiles.height * (live_tiles * (tiles.width + LANES) + 3 * list_lanes)
    pulled_piece = 8 * tiles.height * min(max(map(_padded_size, work.pulled), default=0), HIDDEN_PIECE)
    longest = max(map(_padded_size, work.projected or work.pulled), default=0) // tiles.turns
    converted = 0 if _is_plain_product(problem) else 8 * (tiles.height + tiles.width) * longest
    return blocks + weights + logits + pulled_piece + converted


def _arrangements(tokens: int, height: int, width: int) -> Iterator[Tiles]:
    """The best first."""
    for turns, buffers in itertools.product((1, 2, 3, 4, 6, 8, 16, 32), ((2, 2), (1, 2), (1, 1))):
        yield Tiles(tokens, height, width, turns, *buffers)


def _fitting(problem: Problem, work: Pass, tokens: int, height: int, width: int) -> Tiles | None:
    room = problem.chip.vmem_budget - _SPARE_VMEM
    # The turns decide the order of a sum, so there they must be the same in every pass.
    sized_for = _passes(problem)[1] if problem.is_invariant else work
    for tiles in _arrangements(tokens, height, width):
        if _operations(problem, sized_for, tiles) <= _MOST_OPERATIONS and _vmem_bytes(problem, work, tiles) <= room:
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

    passes = {"bf16": 1, "bf16x3": 3, "fp32": 6}[problem.policy.dot]
    flops = 2 * passes * logits * sum(x.size for x in (*work.projected, *work.pulled))
    flops *= max(chip.info.mxu_column_size / 2 / tiles.height, 1)  # Fewer rows do not hide the loading of weights.
    mxu = flops / chip.info.bf16_ops_per_second
    vector = logits * problem.vector_ops / 2 / _REGISTER * rates.vector_cycles / rates.hertz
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


def _slab(problem: Problem) -> int:
    """At four times the hidden size, a slab's products dwarf the trip of the hidden states' gradient through HBM."""
    largest = max(x.size for x in problem.heads[: problem.trained])
    return tiling.round_up(max(4 * largest, 4096, _SLAB_ELEMENTS // problem.tokens), LANES)


def _best_block(problem: Problem, work: Pass, height: int, width: int) -> tuple[float, int]:
    """The time with the best block of tokens, which is infinite if none fits, and that block."""
    launches = pl.cdiv(problem.classes, _slab(problem)) if work.adds_to_total else 1
    blocks = {tiling.even_tile(problem.tokens, count * height, height) for count in _BLOCKS}
    fitting = filter(None, (_fitting(problem, work, tokens, height, width) for tokens in blocks))
    return min(((_seconds(problem, work, x, launches), x.tokens) for x in fitting), default=(math.inf, height))


def _default(problem: Problem) -> FusedLossConfig:
    usual = problem._replace(tokens=_USUAL_TOKENS)
    widest = min(problem.classes + 255, _slab(usual) // (TOTAL_PIECES * problem.chip.info.num_cores))
    widths = [x for x in _WIDTHS if x <= widest]

    def seconds(tile: tuple[int, int]) -> float:
        return sum(_best_block(usual, work, *tile)[0] for work in _passes(usual))

    # Lower tiles are tried only if no higher one fits.
    best_of_each = (min(((height, width) for width in widths), key=seconds) for height in _HEIGHTS)
    height, width = next((tile for tile in best_of_each if seconds(tile) < math.inf), (ROW_MULTIPLE, LANES))
    if not problem.is_invariant:  # A power of two, so that the tiles of any two passes nest.
        height = min(height, max(tiling.floor_power_of_two(2 * problem.tokens - 1), ROW_MULTIPLE))
    forward, backward = (_best_block(problem, work, height, width)[1] for work in _passes(problem))
    slab = max(_slab(problem), TOTAL_PIECES * problem.chip.info.num_cores * width)
    return FusedLossConfig(forward, width, height, backward, slab, width)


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


class KernelGradientTiles(NamedTuple):
    """A block of the kernel's gradient, the tokens that one step adds to it, and the classes of one product."""

    size: int
    classes: int
    tokens: int
    part: int


def kernel_gradient_width(problem: Problem, config: FusedLossConfig) -> int:
    """The classes of such a block: near 2,048, and a multiple or a half of a tile's."""
    width = config.compute_classes
    if width > 2048 and width % 256 == 0:
        return width // 2
    return width * max(min(2048, config.backward_classes, tiling.round_up(problem.classes, width)) // width, 1)


def kernel_gradient_tiles(problem: Problem, head: HeadShape, classes: int, height: int) -> KernelGradientTiles:
    """The fastest block with these `classes` that fits."""
    chip, rates = problem.chip, problem.chip.rates
    itemsize = dz_itemsize(problem)
    passes = {"bf16": 1, "bf16x3": 3, "fp32": 6}[problem.policy.dot]

    def fits(tiles: KernelGradientTiles) -> bool:
        operands = tiles.tokens * (tiles.size + tiles.classes)
        block = tiles.size * tiles.classes
        copies = 2 * itemsize + (2 if passes == 1 else 8)  # Two buffers, and a transposed or split one.
        # The sum, two buffers for a gradient that may be float32, and one product with its new sum.
        vmem = operands * copies + 12 * block + 8 * tiles.size * tiles.part
        # There is a body for a whole block of tokens, and one for a single tile.
        loaded = (tiles.tokens + height) * (tiles.size + tiles.part) * (_operand_operations(problem) + 1.5)
        code = (loaded + 2 * 12 * tiles.size * tiles.part) / _REGISTER
        return vmem <= chip.vmem_budget - _SPARE_VMEM and code <= _MOST_OPERATIONS

    def seconds(tiles: KernelGradientTiles) -> float:
        steps = pl.cdiv(head.size, tiles.size) * pl.cdiv(problem.tokens, tiles.tokens)
        rows = problem.tokens / pl.cdiv(problem.tokens, tiles.tokens)
        mxu = 2 * passes * rows * tiling.round_up(tiles.size, 256) * classes / chip.info.bf16_ops_per_second
        overhead = (rates.step_cycles + classes // tiles.part * rates.stretch_cycles) / rates.hertz
        moved = tiles.tokens * (tiles.size + classes) * itemsize + 2 * tiles.size * classes * rows / problem.tokens
        return steps * max(mxu + overhead, moved / chip.sustained_bytes_per_second)

    sizes = {min(size, _padded_size(head)) for size in _WIDTHS}
    blocks = {tiling.even_tile(problem.tokens, max(tokens, height), height) for tokens in (height, 512, 1024, 2048)}
    parts = [
        part
        for part in range(LANES, classes + 1, LANES)
        if classes % part == 0 and (part % 256 == 0 or part == classes)
    ]
    choices = itertools.starmap(KernelGradientTiles, itertools.product(sorted(sizes), [classes], sorted(blocks), parts))
    return min(filter(fits, choices), key=seconds, default=KernelGradientTiles(LANES, classes, height, LANES))
