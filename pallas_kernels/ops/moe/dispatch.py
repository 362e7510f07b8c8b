"""From tokens to rows that are sorted by expert, and back.

Each expert's rows are padded with zeros to a multiple of 16, so that no two experts share a register or a copy. With
three tokens that choose [[2, 0], [0, 1], [2, 0]], and a multiple of 2 in place of 16:

    row              0  1  2  3  4  5  6  7
    expert           0  0  0  0  1  1  2  2
    choice_of_row    1  2  5  6  3  6  0  4       6 is none
    row_of_choice    6  0  1  4  7  2

Both directions are gathers, and so are their gradients. JAX's own would be scatters, which a TPU does row by row.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.core.op import standard_promotion
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.copies import ROW_ALIGNMENT


class Order(NamedTuple):
    """Where each choice's row is. An index beyond the end means none.

    Attributes:
      row_of_choice: for each token's choices.
      choice_of_row: as an index into the flattened choices.
      sizes: each expert's rows, with the padding.
    """

    row_of_choice: Int[Array, "T k"]
    choice_of_row: Int[Array, " M"]
    sizes: Int[Array, " E"]


def most_rows(choices: int, experts: int, multiple: int = ROW_ALIGNMENT) -> int:
    """M, for so many choices in all."""
    return tiling.round_up(choices + min(experts, choices) * (multiple - 1), multiple)


def order_of(choices: Int[Array, "T k"], experts: int, multiple: int = ROW_ALIGNMENT) -> Order:
    """A choice of `experts` gets no row."""
    flat, rows = choices.ravel(), most_rows(choices.size, experts, multiple)
    index = jnp.arange(len(flat), dtype=jnp.int32)
    expert, choice = lax.sort_key_val(flat, index)
    counts = jnp.sum(flat[:, None] == jnp.arange(experts), axis=0, dtype=jnp.int32)
    sizes = (counts + multiple - 1) // multiple * multiple
    padding_before = jnp.cumsum(jnp.pad(sizes - counts, (1, 0)), dtype=jnp.int32)
    row = jnp.where(expert < experts, index + padding_before[expert], rows)
    _, row_of_choice = lax.sort_key_val(choice, row)

    every_row = jnp.arange(rows, dtype=jnp.int32)
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    owner = jnp.sum(every_row[:, None] >= ends[:-1], axis=1, dtype=jnp.int32)
    is_padding = every_row >= (ends - sizes + counts)[owner]
    choice_of_row = jnp.where(is_padding, len(flat), choice.at[every_row - padding_before[owner]].get(mode="clip"))
    return Order(row_of_choice.reshape(choices.shape), choice_of_row, sizes)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0)


def token_of_row(order: Order) -> Int[Array, " M"]:
    return order.choice_of_row // order.row_of_choice.shape[1]


def _rows_of_each_choice(rows: jax.Array, order: Order) -> list[Float[Array, "T D"]]:
    """They are added one by one, since XLA might pick the order of a reduction from the number of tokens."""
    return [_take(rows, row).astype(jnp.float32) for row in order.row_of_choice.T]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@standard_promotion
def dispatch(dtype: DTypeLike, tokens: Float[Array, "T D"], order: Order) -> Float[Array, "M D"]:
    """The rows, in `dtype`. `tokens` is float32, so that its gradient is summed in that."""
    return _take(tokens.astype(dtype), token_of_row(order))


@standard_promotion
def _dispatch_bwd(dtype: DTypeLike, order: Order, d_rows: jax.Array) -> tuple[jax.Array, None]:
    return functools.reduce(jnp.add, _rows_of_each_choice(d_rows, order)), None


dispatch.defvjp(lambda dtype, tokens, order: (dispatch(dtype, tokens, order), order), _dispatch_bwd)


@jax.custom_vjp
@standard_promotion
def combine(rows: Float[Array, "M D"], weights: Float[Array, "T k"], order: Order) -> Float[Array, "T D"]:
    """Each token's weighted sum of its rows, in float32, as `weights` is. Rows that no choice has are not read."""
    terms = (weight[:, None] * own for weight, own in zip(weights.T, _rows_of_each_choice(rows, order), strict=True))
    return functools.reduce(jnp.add, terms)


@standard_promotion
def _combine_bwd(saved: tuple[jax.Array, jax.Array, Order], d_out: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    rows, weights, order = saved
    d_rows = _take(weights.ravel(), order.choice_of_row)[:, None] * _take(d_out, token_of_row(order))
    d_weights = jnp.stack([(own * d_out).sum(axis=1) for own in _rows_of_each_choice(rows, order)], axis=1)
    return d_rows.astype(rows.dtype), d_weights, None


combine.defvjp(lambda *args: (combine(*args), args), _combine_bwd)
