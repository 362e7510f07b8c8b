"""The contract between the fused losses' maths and what runs it.

The maths is a *job*: a function of one tile of logits, [tokens, classes], that never sees a ref or a grid. An
implementation *walks* over the tiles. It projects each one, or loads it if it was saved, and gives it to the job. If
the job answers with the gradient of those logits, the walk multiplies that out.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from pallas_kernels.core.types import Index
from pallas_kernels.ops.fused_loss.config import ROW_MULTIPLE
from pallas_kernels.ops.fused_loss.lists import ELSEWHERE
from pallas_kernels.ops.fused_loss.plan import Head

SavedLogits = tuple[Float[Array, "tokens saved_classes"], ...]  # Each head's first classes, as the walk laid them out.


class Tile(NamedTuple):
    """Each head's float32 logits. Those of classes outside [`low`, `high`) are masked, since other tiles have them."""

    logits: Sequence[Float[Array, "tokens width"]]
    first: jax.Array  # The class of the first column.
    low: jax.Array
    high: jax.Array

    def columns(self, indices: Int[Array, "tokens k"]) -> Int[Array, "tokens k"]:
        """Where these classes are in the tile."""
        return jnp.where((indices >= self.low) & (indices < self.high), indices - self.first, ELSEWHERE)


class Visited(NamedTuple):
    """What a job makes of a tile.

    Attributes:
      parts: columns, which are kept for each tile.
      state: what these tokens take on to their next tile.
      dz: for each head whose gradients are wanted, that of its logits before any soft cap. None for the others.
      kept: a column by which the hidden states' sum so far is multiplied first.
    """

    parts: PyTree = None
    state: PyTree = None
    dz: Sequence[jax.Array | None] = ()
    kept: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Start:
    """The first value of a piece of state, which is [tokens, `width`]."""

    value: float
    width: int = 1
    dtype: str = "float32"

    def array(self, *leading: int) -> jax.Array:
        return jnp.full((*leading, self.width), self.value, self.dtype)


class Job(NamedTuple):
    """One pass over the logits.

    Attributes:
      name: the kernel's name in profiles.
      visit: `visit(tile, given, state)`, where the last two are cut down to the tile's tokens.
      given: a pytree of [tokens, k] arrays.
      start: a pytree of `Start`.
      wanted: for each head, the dtype of each gradient that is wanted, or None.
      saved: logits to load instead of projecting them.
      saves_bytes: the HBM in which to save logits.
      is_backward: whether it gives no parts and no `kept`, and takes the backward pass's tiles.
    """

    name: str
    visit: Callable[[Tile, PyTree, PyTree], Visited]
    given: PyTree
    start: PyTree = None
    wanted: tuple[Head, ...] = ()
    saved: SavedLogits = ()
    saves_bytes: int = 0
    is_backward: bool = False

    @property
    def saved_classes(self) -> int:
        return self.saved[0].shape[1] if self.saved else 0

    def parts_like(self, heads: int) -> PyTree:
        """The structure of the job's parts."""
        rows = ROW_MULTIPLE
        logits: Any = jax.ShapeDtypeStruct((rows, 128), jnp.float32)
        index: Any = jax.ShapeDtypeStruct((), jnp.int32)
        given = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype), self.given)
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, x.width), x.dtype), self.start)
        return jax.eval_shape(self.visit, Tile([logits] * heads, index, index, index), given, state).parts


class Batch(NamedTuple):
    """The heads, with hidden states for a whole number of tiles. Only the tiles of the first tokens are walked."""

    heads: Sequence[Head]
    unmasked: Index  # How many those are: at least 1.

    @property
    def tokens(self) -> int:
        return len(self.heads[0].hidden)

    def unmasked_tiles(self, height: int) -> Index:
        """How many tiles or blocks of this many tokens must be walked."""
        return (self.unmasked + height - 1) // height


class Walked(NamedTuple):
    """What a walk gives. The rows of skipped tokens may hold anything.

    A token's tiles may be shared out among several *runs*, such as cores. Each of them begins with the job's `start`.

    Attributes:
      parts: each column as [tokens, tiles].
      states: each run's last state, as [runs, tokens, k].
      saved: the logits that fit into the job's `saves_bytes`.
      gradients: those that are wanted. The hidden states' is float32 [shares, tokens, size], and its shares add up. In
        a job that uses `kept`, there is one for each run.
    """

    parts: PyTree
    states: PyTree
    saved: SavedLogits
    gradients: tuple[Head, ...]


def classes_to_save(job: Job, batch: Batch, classes: int, multiple: int) -> int:
    """How many fit into the job's `saves_bytes`: all of the `classes`, or else a `multiple`."""
    room = job.saves_bytes // (4 * batch.tokens * len(batch.heads))
    return classes if room >= classes else room // multiple * multiple


def joined(walks: Sequence[Walked]) -> Walked:
    """Walks over consecutive classes as one. The first has the saved logits, and the last the running gradients."""
    parts = jax.tree.map(lambda *x: jnp.concatenate(x, 1), *(walk.parts for walk in walks))
    states = jax.tree.map(lambda *x: jnp.concatenate(x, 0), *(walk.states for walk in walks))
    return Walked(parts, states, walks[0].saved, walks[-1].gradients)
