"""Which positions of a split sequence each device holds.

Under a causal mask a late query does more work than an early one. So the sequence is cut into two chunks for each
device, and each device takes an early chunk and a late one:

    device       0       1       2       3
    natural     0 1     2 3     4 5     6 7
    balanced    0 7     1 6     2 5     3 4
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from pallas_kernels.core import arguments
from pallas_kernels.core.meshes import AxisNames
from pallas_kernels.core.types import Index
from pallas_kernels.ops.attention.masks import Intervals
from pallas_kernels.ops.attention.plan import Operands

SequenceOrder = Literal["natural", "balanced"]


def balanced_order(length: int, devices: int) -> np.ndarray:
    """The order of tokens that gives each device the same work under a causal mask. It is MaxText's order too.

    Args:
      length: of the sequence. It must be a multiple of twice the devices.
      devices: how many split it.

    Returns:
      The int32 position of each token, `[length]`. `tokens[:, order]` reorders a batch, and `np.argsort(order)` undoes
      that. Rotary embeddings need these positions.
    """
    devices = arguments.integer("devices", devices, 1)
    if arguments.integer("length", length, 0) % (2 * devices):
        raise ValueError(f"length: expected a multiple of {2 * devices}, two chunks for each device; got {length}")
    chunks = np.arange(length, dtype=np.int32).reshape(2 * devices, length // (2 * devices))
    return np.stack([chunks[:devices], chunks[::-1][:devices]], axis=1).ravel()


class Share(NamedTuple):
    """Some positions of a sequence, as runs in rising order.

    Attributes:
      starts: where each run begins.
      size: the length of each.
      margin: how far a run may reach beyond either end of the sequence.
    """

    starts: tuple[Index, ...]
    size: int
    margin: int = 0

    def positions(self) -> Int[Array, " n"]:
        return jnp.concatenate([start + jnp.arange(self.size, dtype=jnp.int32) for start in self.starts])

    def count_before(self, position: jax.Array) -> jax.Array:
        """A position in the whole sequence, as an index into the share. An interval thus stays an interval."""
        return sum((jnp.clip(position - start, 0, self.size) for start in self.starts), jnp.int32(0))

    def take(self, x: jax.Array, axis: int = -1) -> jax.Array:
        """The share's part of an array that covers the whole sequence, or that broadcasts along it."""
        axis %= x.ndim
        if x.shape[axis] == 1:
            return x
        if self.margin:
            x = jnp.pad(x, [(self.margin, self.margin) if i == axis else (0, 0) for i in range(x.ndim)])
        runs = [lax.dynamic_slice_in_dim(x, start + self.margin, self.size, axis) for start in self.starts]
        return jnp.concatenate(runs, axis)

    def as_keys(self, operands: Operands) -> Operands:
        """`operands`, whose keys are this share, with the masks and the bias cut down from all keys to those."""
        start, stop, sees_all, ids = operands.intervals
        ids = None if ids is None else ids._replace(key=self.take(ids.key))
        return operands._replace(
            bias=None if operands.bias is None else self.take(operands.bias),
            mask=None if operands.mask is None else self.take(operands.mask),
            intervals=Intervals(self.count_before(start), self.count_before(stop), sees_all, ids),
        )


class Layout(NamedTuple):
    """How a sequence is dealt out.

    Attributes:
      axes: the mesh axes that split it, if any.
      length: each device's.
      is_balanced: False for the natural order.
    """

    axes: AxisNames
    length: int
    is_balanced: bool

    @property
    def devices(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def share(self, behind: Index = 0) -> Share:
        """That of this device, or of the one so many places `behind` it in a ring."""
        device = (lax.axis_index(self.axes) - behind) % self.devices if self.axes else jnp.int32(0)
        if not self.is_balanced:
            return Share((device * self.length,), self.length)
        chunk = self.length // 2
        return Share((device * chunk, (2 * self.devices - 1 - device) * chunk), chunk)


def sent(tree: PyTree, axes: AxisNames, routes: list[tuple[int, int]]) -> PyTree:
    """`lax.ppermute` between devices as `lax.axis_index(axes)` numbers them, and not in the mesh's order."""
    mesh = jax.sharding.get_abstract_mesh()
    in_order = tuple(axis for axis in mesh.axis_names if axis in axes)
    grid = np.arange(lax.axis_size(axes)).reshape([mesh.shape[axis] for axis in in_order])
    number = grid.transpose([in_order.index(axis) for axis in axes]).ravel().tolist()
    return lax.ppermute(tree, in_order, [(number[source], number[target]) for source, target in routes])


# Exchanges between the two orders. Of a device's two chunks, in either order, one is even and one is odd.


def to_balanced(x: jax.Array, axes: AxisNames, axis: int) -> jax.Array:
    """A device's shard in the balanced order, from the shards in the natural one."""
    halves = jnp.split(x, 2, axis)
    even, odd = (sent(half, axes, _routes(axes, parity)) for parity, half in enumerate(halves))
    return jnp.concatenate(_swapped_on_odd_devices(even, odd, axes), axis)


def to_natural(x: jax.Array, axes: AxisNames, axis: int) -> jax.Array:
    """The inverse of `to_balanced`."""
    early, late = jnp.split(x, 2, axis)
    chunks = _swapped_on_odd_devices(early, late, axes)
    back = ([(target, source) for source, target in _routes(axes, parity)] for parity in range(2))
    return jnp.concatenate([sent(x, axes, routes) for x, routes in zip(chunks, back, strict=True)], axis)


def _routes(axes: AxisNames, parity: int) -> list[tuple[int, int]]:
    """For the even chunks or the odd ones: the device that has each in the natural order, and in the balanced one."""
    chunks = 2 * lax.axis_size(axes)
    return [(chunk // 2, min(chunk, chunks - 1 - chunk)) for chunk in range(parity, chunks, 2)]


def _swapped_on_odd_devices(a: jax.Array, b: jax.Array, axes: AxisNames) -> tuple[jax.Array, jax.Array]:
    """Device d's early chunk is number d, so it is the even one only if d is even."""
    is_even = lax.axis_index(axes) % 2 == 0
    return jnp.where(is_even, a, b), jnp.where(is_even, b, a)


def unshuffled(x: jax.Array, devices: int, axis: int) -> jax.Array:
    """A whole sequence in the natural order, from one in the balanced order. An axis that broadcasts stays."""
    if x.shape[axis] == 1:
        return x
    chunks = jnp.split(x, 2 * devices, axis)
    return jnp.concatenate(chunks[::2] + chunks[::-2], axis)
