"""Checks attention's arguments, and gives each one form."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.core import arguments, meshes
from pallas_kernels.core.precision import PrecisionPolicy
from pallas_kernels.core.types import HostOrDeviceArray, Shape
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.masks import SegmentIds, Window
from pallas_kernels.ops.attention.plan import Options

_INT32 = np.iinfo(np.int32)


def query_key_value(
    query: ArrayLike, key: ArrayLike, value: ArrayLike
) -> tuple[Float[Array, "B T N H"], Float[Array, "B S K H"], Float[Array, "B S K V"]]:
    """The three with four axes each. As in `jax.nn`, missing leading axes have size 1."""
    q = _with_four_axes("query", query)
    k = _with_four_axes("key", key)
    v = _with_four_axes("value", value)
    batch, _, heads, size = q.shape
    key_batch, keys, kv_heads, key_size = k.shape
    if key_batch != batch or keys == 0 or heads % kv_heads != 0 or key_size != size:
        raise ValueError(
            f"key: expected shape [{batch}, length > 0, a divisor of {heads} heads, {size}], got {k.shape}"
        )
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"value: expected the key's batch, length and heads, {k.shape[:3]}, got {v.shape}")
    return q, k, v


def _with_four_axes(name: str, given: ArrayLike) -> jax.Array:
    x = arguments.floats(name, given)
    if not 2 <= x.ndim <= 4 or 0 in x.shape[-2:]:
        raise ValueError(f"{name}: expected shape [batch, length, heads, size], got {x.shape}")
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def broadcasts_to_scores(name: str, x: jax.Array, scores_shape: Shape) -> Shaped[Array, "#B #N #T #S"]:
    """A bias or a mask, with four axes."""
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(size not in (1, whole) for size, whole in zip(shape, scores_shape, strict=True)):
        raise ValueError(
            f"{name}: expected a shape that broadcasts to [batch, heads, queries, keys] = {scores_shape}, got {x.shape}"
        )
    return x.reshape(shape)


def window(size: int | Sequence[int] | None, is_causal: bool) -> Window:
    """`local_window_size` and `is_causal` as one window."""
    left = right = None
    if size is not None:
        sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side >= 0 for side in sides):
            raise ValueError(f"local_window_size: expected a static integer >= 0 or a (left, right) pair, got {size!r}")
        left, right = map(int, sides)
    if arguments.flag("is_causal", is_causal):
        right = 0
    return Window(left, right)


def options(
    policy: PrecisionPolicy,
    config: AttentionConfig | None,
    head_size: int,
    scale: ArrayLike | None,
    soft_cap: float | None,
    window: Window,
    invariant: bool,
) -> Options:
    """The static arguments that `attention` and `paged_attention` share."""
    return Options(
        policy,
        arguments.config(config, AttentionConfig),
        scale=head_size**-0.5 if scale is None else arguments.number("scale", scale),
        soft_cap=None if soft_cap is None else arguments.number("logits_soft_cap", soft_cap, positive=True),
        window=window,
        is_invariant=arguments.flag("invariant", invariant),
    )


def scale_is_static_if_invariant(scale: ArrayLike | None, invariant: bool) -> None:
    """A traced scale is applied in another place, so the bits would depend on which of two calls had traced it."""
    if arguments.flag("invariant", invariant) and isinstance(scale, jax.core.Tracer):
        raise TypeError(
            "scale: expected a static number with invariant=True, got a traced one. Add it to static_argnames."
        )


def offset_is_given_if_needed(q_offset: ArrayLike | None, window: Window, queries: int, keys: int) -> None:
    """Libraries disagree on where fewer queries stand among the keys, so there is no default for that."""
    if q_offset is None and window.is_bounded and queries != keys:
        raise ValueError(
            f"q_offset: expected the first query's position among the keys, since there are {queries} queries and "
            f"{keys} keys; got None. Pass {keys - queries} if the queries are the last, or 0 if they are the first."
        )


def mesh_is_seen_if_balanced() -> None:
    """The balanced order depends on the number of devices. Without that, it would pass for the natural one."""
    if meshes.declared_options().get("sequence_order") != "balanced":
        return
    mesh = meshes.find(())
    if mesh is None:
        raise ValueError("sequence_order: 'balanced' expects a mesh, got none. Call under `with jax.set_mesh(mesh)`.")
    if taken := [x for x in meshes.declared_roles()["sequence_axis"] if x in mesh.manual_axes and mesh.shape[x] > 1]:
        raise ValueError(
            f"sequence_order: 'balanced' expects a sequence_axis that no shard_map has taken over, got {taken[0]!r}. "
            "Leave it out of that shard_map's axis_names."
        )


def offset(q_offset: ArrayLike | None, batch: int) -> HostOrDeviceArray:
    """An int32 scalar or [B]."""
    return int32("q_offset", 0 if q_offset is None else q_offset, shapes=[(), (batch,)])


def lengths(name: str, value: ArrayLike | None, batch: int, longest: int) -> HostOrDeviceArray | None:
    """int32 [B], if there are lengths."""
    return None if value is None else int32(name, value, shapes=[(batch,)], low=0, high=longest)


def is_segment_pair(ids: object) -> bool:
    """Whether `segment_ids` holds the queries' and the keys' apart."""
    if isinstance(ids, list) and len(ids) == 2 and not np.isscalar(ids[0]):
        raise ValueError(
            "segment_ids: expected a (query, key) tuple or one array, got a list of two, which could be either. "
            "Write tuple(ids) for the queries' and the keys', or np.array(ids) for two examples."
        )
    return isinstance(ids, tuple) and len(ids) == 2


def segment_ids(
    ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None, batch: int, queries: int, keys: int
) -> SegmentIds | None:
    """The queries' and the keys' ids, for every example."""
    if ids is None:
        return None

    def for_every_example(given: ArrayLike, length: int) -> Int[Array, "B length"]:
        checked = int32("segment_ids", given, shapes=[(batch, length), (length,)])
        return jnp.broadcast_to(checked, (batch, length))

    if is_segment_pair(ids):
        query_ids, key_ids = cast(tuple[ArrayLike, ArrayLike], ids)
    elif queries == keys:
        query_ids = key_ids = cast(ArrayLike, ids)
    else:
        raise ValueError(
            f"segment_ids: expected a (query, key) tuple for {queries} queries and {keys} keys, got one array"
        )
    return SegmentIds(for_every_example(query_ids, queries), for_every_example(key_ids, keys))


def int32(
    name: str, value: ArrayLike, shapes: Sequence[Shape], low: int = _INT32.min, high: int = _INT32.max
) -> HostOrDeviceArray:
    """Integers with one of the `shapes`. Those whose values are known must lie from `low` to `high`."""
    x = arguments.shaped(name, arguments.integers(name, value), *shapes)
    if isinstance(x, np.ndarray) and x.size and (x.min() < low or x.max() > high):
        raise ValueError(f"{name}: expected values from {low} to {high}, got {x.min()} to {x.max()}")
    return x.astype(np.int32)
