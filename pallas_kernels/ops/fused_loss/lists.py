"""Works with each token's own list of classes in a tile of logits: its label, or a top k.

XLA gathers, scatters and sorts. A TPU kernel cannot, so it compares with an iota, for one class of each row at a time.
Few of a list fall into one tile, so that takes few turns.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.numerics.softmax import LAST_AXIS, LOWEST

T = TypeVar("T")
Logits = Float[Array, "tokens width"]
Columns = Int[Array, "tokens k"]  # Where each listed class is in the tile, or `ELSEWHERE`.
Values = Float[Array, "tokens k"]

ELSEWHERE = 2**30


class Taken(NamedTuple):
    values: Values  # 0 for a class that is elsewhere.
    rest: Logits  # The tile, with −inf in their places.


class Placed(NamedTuple):
    is_listed: Bool[Array, "tokens width"]
    values: jax.Array  # It broadcasts to the tile, and means nothing where no class is listed.


class Ranking(NamedTuple):
    """The largest logits so far, largest first, and their classes. Among equals the lowest class is first."""

    logits: Values
    indices: Int[Array, "tokens k"]


class ListOps(NamedTuple):
    """What differs between implementations.

    Attributes:
      take: takes the listed classes out of a tile.
      place_many: `place`, below, for lists of more than one class.
      rank: `rank(ranking, logits, first, k)` brings a tile that begins at class `first` into the top k.
      multiple: what the length of a `Ranking` must be a multiple of.
    """

    take: Callable[[Logits, Columns], Taken]
    place_many: Callable[[Values, Columns, int], Placed]
    rank: Callable[[Ranking, Logits, jax.Array, int], Ranking]
    multiple: int


def place(ops: ListOps, values: Values, columns: Columns, width: int) -> Placed:
    """Puts a value for each listed class at its place in a tile."""
    if columns.shape[1] > 1:
        return ops.place_many(values, columns, width)
    return Placed(_column_numbers(len(values), width) == columns, values)


def _column_numbers(rows: int, width: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (rows, width), 1)


# With XLA.


def _scatter(tile: jax.Array, columns: Columns, values: jax.Array | float) -> jax.Array:
    return tile.at[jnp.arange(len(tile), dtype=jnp.int32)[:, None], columns].set(values, mode="drop")


def _take_by_gather(logits: Logits, columns: Columns) -> Taken:
    values = jnp.take_along_axis(logits, columns, 1, mode="fill", fill_value=0)
    return Taken(values, _scatter(logits, columns, -jnp.inf))


def _place_by_scatter(values: Values, columns: Columns, width: int) -> Placed:
    placed = _scatter(jnp.full_like(values, LOWEST, shape=(len(values), width)), columns, values)
    return Placed(placed != LOWEST, placed)


def _rank_by_sorting(ranking: Ranking, logits: Logits, first: jax.Array, k: int) -> Ranking:
    top, places = lax.top_k(jnp.concatenate([ranking.logits, logits], 1), k)
    earlier = jnp.take_along_axis(ranking.indices, places, 1, mode="clip")
    return Ranking(top, jnp.where(places < k, earlier, first + places - k))


XLA = ListOps(_take_by_gather, _place_by_scatter, _rank_by_sorting, multiple=1)


# In a TPU kernel.


def _least(x: jax.Array) -> jax.Array:
    """Of each row of int32. Only floats can be reduced across lanes."""
    return x.astype(jnp.float32).min(1, keepdims=True).astype(jnp.int32)


def _repeat(flags: jax.Array, most: int, step: Callable[[T], T], carry: T) -> T:
    """Takes as many steps as any row has flags, up to `most`."""
    turns = LAST_AXIS.sum(jnp.where(flags, jnp.float32(1), 0)).max().astype(jnp.int32)

    def continues(state: tuple[jax.Array, T]) -> jax.Array:
        turn, _ = state
        return (turn < most) & (turn < turns)

    return lax.while_loop(continues, lambda state: (state[0] + 1, step(state[1])), (jnp.int32(0), carry))[1]


def _one_by_one(columns: Columns, width: int, body: Callable[[T, jax.Array, jax.Array], T], carry: T) -> T:
    """Folds `body(carry, in_list, in_tile)` over the tile's listed classes. The two masks mark one of each row."""
    rows, k = columns.shape

    def step(state: tuple[T, Columns]) -> tuple[T, Columns]:
        carry, left = state
        chosen = _least(left)
        in_list = (left == chosen) & (left != ELSEWHERE)
        return body(carry, in_list, _column_numbers(rows, width) == chosen), jnp.where(in_list, ELSEWHERE, left)

    return _repeat(columns != ELSEWHERE, min(k, width), step, (carry, columns))[0]


def _take_one(logits: Logits, is_chosen: jax.Array) -> Taken:
    return Taken(LAST_AXIS.sum(jnp.where(is_chosen, logits, 0)), jnp.where(is_chosen, -jnp.inf, logits))


def _take_by_turns(logits: Logits, columns: Columns) -> Taken:
    if columns.shape[1] == 1:
        return _take_one(logits, _column_numbers(*logits.shape) == columns)

    def body(taken: Taken, in_list: jax.Array, in_tile: jax.Array) -> Taken:
        one = _take_one(taken.rest, in_tile)
        return Taken(jnp.where(in_list, one.values, taken.values), one.rest)

    return _one_by_one(columns, logits.shape[1], body, Taken(jnp.zeros(columns.shape, jnp.float32), logits))


def _place_by_turns(values: Values, columns: Columns, width: int) -> Placed:
    def body(placed: jax.Array, in_list: jax.Array, in_tile: jax.Array) -> jax.Array:
        return jnp.where(in_tile, LAST_AXIS.sum(jnp.where(in_list, values, 0)), placed)

    placed = _one_by_one(columns, width, body, jnp.full((len(values), width), LOWEST, jnp.float32))
    return Placed(placed != LOWEST, placed)


def _rank_by_insertion(ranking: Ranking, logits: Logits, first: jax.Array, k: int) -> Ranking:
    """Each turn moves a row's largest remaining logit into its ranking. One that is too small lands beyond k."""
    numbers = _column_numbers(*logits.shape)
    is_front = _column_numbers(*ranking.logits.shape) == 0

    def step(state: tuple[Ranking, Logits]) -> tuple[Ranking, Logits]:
        ranking, left = state
        largest = LAST_AXIS.max(left)
        column = _least(jnp.where(left == largest, numbers, ELSEWHERE))
        behind = Ranking(*(pltpu.roll(x, jnp.int32(1), axis=1) for x in ranking))
        stays = ranking.logits >= largest
        is_its_place = is_front | (behind.logits >= largest)

        def inserted(old: jax.Array, moved: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.where(stays, old, jnp.where(is_its_place, new, moved))

        ranking = jax.tree.map(inserted, ranking, behind, Ranking(largest, first + column))
        return ranking, jnp.where(numbers == column, -jnp.inf, left)

    threshold = ranking.logits[:, k - 1 : k]
    return _repeat(logits > threshold, min(k, logits.shape[1]), step, (ranking, logits))[0]


TPU = ListOps(_take_by_turns, _place_by_turns, _rank_by_insertion, multiple=128)
