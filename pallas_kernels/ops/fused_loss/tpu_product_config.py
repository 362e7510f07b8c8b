"""Chooses the tiles of the two ordinary products that turn a slab's `dz` into gradients."""

import functools
import itertools
import math
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.ops.fused_loss import tpu_config
from pallas_kernels.ops.fused_loss.config import Problem
from pallas_kernels.ops.fused_loss.tpu_config import MOST_OPERATIONS, REGISTER, SPARE_VMEM
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES

_MXU = 256  # The width of the widest matrix unit.
_LEAST_HALF = 1024  # A quarter of a usual batch, which is all that is left of it when prompts are masked.


class ProductTiles(NamedTuple):
    """The blocks of one step, and how many rows of the result it makes at a time."""

    tokens: int
    size: int
    classes: int
    rows: int

    def products(self, height: int) -> list[tuple[int, int]]:
        """The tokens and the rows of each kind of product for the kernel's gradient. Each divides the one before.

        After the whole block come a half, and one tile of this `height`. They are rarer, and get less of the code.
        """
        half = self.tokens // 2
        depths = [half] if half >= _LEAST_HALF and half % height == 0 else []
        rest = [x for x in dict.fromkeys([*depths, height]) if x < self.tokens]
        return [(self.tokens, self.rows), *((x, math.gcd(self.rows, _MXU)) for x in rest)]


def block_classes(problem: Problem, tile: int, slab: int) -> int:
    """The classes of a block in both products: near 2,048, and a multiple or a half of those of the walk's `tile`."""
    if tile > 2560 and tile % (2 * _MXU) == 0:
        return tile // 2
    return tile * max(min(2560, slab, tiling.round_up(problem.classes, tile)) // tile, 1)


def _sizes(size: int) -> list[int]:
    return sorted({min(x, tiling.round_up(size, LANES)) for x in (LANES, *range(_MXU, 4097, _MXU))})


def _token_blocks(problem: Problem, height: int) -> list[int]:
    return sorted({tiling.even_tile(problem.tokens, max(x, height), height) for x in (height, 512, 1024, 2048)})


def _divisors(whole: int, multiple: int) -> list[int]:
    return [x for x in range(multiple, whole, multiple) if whole % x == 0] + [whole]


def _seconds(
    problem: Problem, size: int, tiles: ProductTiles, products: int, step_bytes: float, result_bytes: int, depth: int
) -> float:
    """Roughly the time of a slab.

    Args:
      products: how many a step makes.
      step_bytes: what a step reads.
      result_bytes: what a block of the result moves in all, once in `depth` steps.
    """
    chip, rates = problem.chip, problem.chip.rates
    token_steps = pl.cdiv(problem.tokens, tiles.tokens)
    volume = problem.tokens / token_steps * tiling.round_up(tiles.size, _MXU) * tiles.classes
    mxu = 2 * tpu_config.mxu_passes(problem) * volume / chip.info.bf16_ops_per_second
    overhead = (rates.step_cycles + products * rates.stretch_cycles) / rates.hertz
    copies, result = step_bytes / chip.sustained_bytes_per_second, result_bytes / chip.sustained_bytes_per_second
    # Copies run only one step ahead, so a block of the result has just that step's slack to hide in.
    block = (depth - 1) * max(mxu + overhead, copies) + max(mxu + overhead, copies + result)
    steps = pl.cdiv(size, tiles.size * chip.info.num_cores) * token_steps * _blocks_in_slab(problem, tiles.classes)
    return steps / depth * block + copies + result  # The first and last copies overlap nothing.


def _blocks_in_slab(problem: Problem, classes: int) -> int:
    return pl.cdiv(min(tpu_config.slab_classes(problem), problem.classes), classes)


def _converted_bytes(problem: Problem) -> int:
    """What an operand's element takes in VMEM while it is cast or split."""
    return 0 if problem.is_plain_product else 8


@functools.lru_cache(maxsize=256)
def for_kernel(problem: Problem, size: int, classes: int, height: int, tied: bool) -> ProductTiles:
    """For the kernel's gradient, whose rows are classes if it is `tied`."""
    itemsize = tpu_config.dz_itemsize(problem)

    def rows_and_columns(size: int) -> tuple[int, int]:
        return (classes, size) if tied else (size, classes)

    def fits(tiles: ProductTiles) -> bool:
        _, columns = rows_and_columns(tiles.size)
        blocks = (
            2 * itemsize * tiles.tokens * (tiles.size + classes) + 12 * tiles.size * classes
        )  # The sum, and 2 outputs.
        operands = tiles.tokens * (tiles.rows + columns)
        values = itemsize * tiles.tokens * tiles.rows + _converted_bytes(problem) * operands + 8 * tiles.rows * columns

        def operations(tokens: int, rows: int) -> float:
            loaded = tokens * (1.5 * rows + columns) * tpu_config.operand_operations(problem)  # One side is transposed.
            return (loaded + 7 * rows * columns) / REGISTER

        code = sum(itertools.starmap(operations, tiles.products(height)))
        return blocks + values <= problem.chip.vmem_budget - SPARE_VMEM and code <= MOST_OPERATIONS

    def seconds(tiles: ProductTiles) -> float:
        products = rows_and_columns(tiles.size)[0] // tiles.rows
        step_bytes = itemsize * tiles.tokens * (tiles.size + classes)
        steps = pl.cdiv(problem.tokens, tiles.tokens)
        sums = 1 + 600 * problem.chip.rates.exposed_share / tiles.tokens  # Each product loads and stores them.
        return sums * _seconds(problem, size, tiles, products, step_bytes, 2 * tiles.size * classes, steps)

    choices = (
        ProductTiles(tokens, own, classes, rows)
        for tokens, own in itertools.product(_token_blocks(problem, height), _sizes(size))
        for rows in _divisors(rows_and_columns(own)[0], LANES)
    )
    return min(filter(fits, choices), key=seconds, default=ProductTiles(height, LANES, classes, LANES))


@functools.lru_cache(maxsize=256)
def for_hidden(problem: Problem, size: int, kernel_itemsize: int, classes: int, height: int) -> ProductTiles:
    """For the hidden states' gradient, whose rows are tokens."""
    itemsize = tpu_config.dz_itemsize(problem)

    def copied(tiles: ProductTiles) -> int:
        return classes * (tiles.tokens * itemsize + tiles.size * kernel_itemsize)

    def fits(tiles: ProductTiles) -> bool:
        blocks = 2 * copied(tiles) + 16 * tiles.tokens * tiles.size  # The earlier total and the new, twice each.
        operands = classes * (tiles.rows + tiles.size)
        values = _converted_bytes(problem) * operands + 8 * tiles.rows * tiles.size
        code = (operands * tpu_config.operand_operations(problem) + 7 * tiles.rows * tiles.size) / REGISTER
        return blocks + values <= problem.chip.vmem_budget - SPARE_VMEM and code <= MOST_OPERATIONS

    def seconds(tiles: ProductTiles) -> float:
        return _seconds(
            problem,
            size,
            tiles,
            tiles.tokens // tiles.rows,
            copied(tiles),
            8 * tiles.tokens * tiles.size,
            _blocks_in_slab(problem, classes),
        )

    most_rows = 512  # More would skip fewer masked tokens.
    choices = (
        ProductTiles(tokens, own, classes, rows)
        for tokens, own in itertools.product(_token_blocks(problem, height), _sizes(size))
        for rows in _divisors(tokens, height)
        if rows <= max(most_rows, height)
    )
    return min(filter(fits, choices), key=seconds, default=ProductTiles(height, LANES, classes, height))
