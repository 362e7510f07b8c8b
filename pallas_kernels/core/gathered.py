"""Inside `shard_map`, an operand of which a device holds only a shard until an op needs it.

Gathering it before the op would cost twice. JAX would keep the whole array for the backward pass, and would sum the
devices' gradients in its dtype, from terms already rounded to that. So `autodiff` gathers it inside each pass, and
takes a float32 gradient back along the same way.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.core import vma
from pallas_kernels.core.meshes import AxisNames
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import Shape


class _Move(NamedTuple):
    """`function(x, *arguments)` copies elements of x, perhaps from other devices."""

    function: Callable[..., jax.Array]
    arguments: tuple[Hashable, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gathered:
    """Stands for the array that `moves` make of `shard`. It has what an op's API uses on the way to `autodiff.apply`.

    Attributes:
      shard: this device's part. In a tree of gradients, tangents or their dtypes, it is that part's.
      moves: from the shard to the array.
      shape: of the array.
      dtype: of the array, and in which it is moved.
    """

    shard: Any
    moves: tuple[_Move, ...] = dataclasses.field(metadata={"static": True})
    shape: Shape = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def astype(self, dtype: DTypeLike) -> "Gathered":
        return dataclasses.replace(self, dtype=jnp.dtype(dtype))

    def reshape(self, *shape: int | Shape) -> jax.Array:
        return moved(cast(jax.Array, self), jnp.reshape, tuple(jax.tree.leaves(shape)))

    def swapaxes(self, first: int, second: int) -> jax.Array:
        return moved(cast(jax.Array, self), jnp.swapaxes, first, second)

    def move(self, shard: jax.Array) -> jax.Array:
        for function, arguments in self.moves:
            shard = function(shard, *arguments)
        return shard


def of(x: jax.Array) -> Gathered:
    """What stands for `x` itself."""
    return x if isinstance(x, Gathered) else Gathered(x, (), x.shape, x.dtype)


def moved(x: jax.Array, function: Callable[..., jax.Array], *arguments: Hashable) -> jax.Array:
    """A `Gathered` that stands for `function(x, *arguments)`, typed as the array that the ops take it for."""
    so_far = of(x)
    further = dataclasses.replace(so_far, moves=(*so_far.moves, _Move(function, arguments)))
    return cast(jax.Array, dataclasses.replace(further, shape=jax.eval_shape(further.move, so_far.shard).shape))


def all_gather(x: jax.Array, axes: AxisNames, dimension: int) -> jax.Array:
    """A move. Its transpose is a reduce-scatter."""
    return lax.all_gather(x, axes, axis=dimension, tiled=True)


def narrowed(x: jax.Array, policy: PrecisionPolicy | None) -> jax.Array:
    """If the op is going to round a `Gathered` to bfloat16, that is done before it is sent."""
    is_rounded = isinstance(policy, PrecisionPolicy) and policy.operand_dtype == jnp.bfloat16
    return x.astype(jnp.bfloat16) if is_rounded and isinstance(x, Gathered) and x.moves else x


def is_gathered(x: object) -> bool:
    return isinstance(x, Gathered)


def _map(function: Callable[[Gathered], Any], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: function(x) if is_gathered(x) else x, tree, is_leaf=is_gathered)


def gather(tree: PyTree) -> PyTree:
    """`tree` with arrays in place of what stands for them. A tangent of None stays None."""
    return _map(lambda x: None if x.shard is None else x.move(x.shard.astype(x.dtype)), tree)


def gradient_dtypes(dtypes: PyTree) -> PyTree:
    """From the dtypes of the shards' gradients to those of the arrays', which have yet to be summed."""
    return _map(lambda x: None if x.shard is None else jnp.dtype(jnp.float32), dtypes)


def scatter(operands: PyTree, gradients: PyTree) -> PyTree:
    """From the gradients of `gather(operands)` to those of `operands`, which must vary alike."""

    def of_shard(gradient: PyTree, x: PyTree) -> PyTree:
        if not is_gathered(x):
            return gradient
        if gradient is None:
            return dataclasses.replace(x, shard=None)
        gradient = vma.vary_over(gradient.astype(jnp.float32), vma.varying_axes(x))
        (summed,) = jax.linear_transpose(x.move, x.shard.astype(jnp.float32))(gradient)
        return dataclasses.replace(x, shard=summed)

    return jax.tree.map(of_shard, gradients, operands, is_leaf=lambda x: x is None)


def as_array(x: jax.Array) -> jax.Array:
    """For code that does not go through `autodiff.apply`. It is float32 if it was gathered, so that its gradient is."""
    return x.move(x.shard.astype(jnp.float32)) if isinstance(x, Gathered) else x
