"""The cache, and how a token's key and value are laid out in it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.core import arguments
from pallas_kernels.core.op import standard_promotion
from pallas_kernels.core.precision import BF16, FP8, FP32, INT8, PrecisionPolicy
from pallas_kernels.ops.grouped.quantized import quantize_along
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES

_POLICIES = {policy.operand_dtype: policy for policy in (FP32, BF16, INT8, FP8)}
KEY, VALUE = 0, 1  # Along the third axis of the scales.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, in pages, for `paged_attention`. Make one with `zeros`.

    It is a pytree. Each leaf's first axis counts pages and its second key heads, so you may copy pages or shard
    either. The rest of the layout may change between releases.

    Attributes:
      pages: `[num_pages, kv_heads, page_size, lanes]`. A row has a token's key in its first half, and its value in its
        second.
      scales: float32 `[num_pages, kv_heads, 2, page_size]` in an 8-bit cache, else None.
      head_size: of a key, and of a value. It is static.
    """

    pages: jax.Array
    scales: jax.Array | None
    head_size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def zeros(
        cls, num_pages: int, page_size: int, kv_heads: int, head_size: int, dtype: DTypeLike = jnp.bfloat16
    ) -> "KVCache":
        """An empty cache.

        Args:
          num_pages: for all sequences together.
          page_size: the tokens in a page. A TPU is fastest with 128 or 256.
          kv_heads: the key heads.
          head_size: of a key, and of a value.
          dtype: what they are rounded to: float32, bfloat16, int8 or float8_e4m3fn. float16 is held as float32.

        Returns:
          The cache, on the default device.
        """
        sizes = {"num_pages": num_pages, "kv_heads": kv_heads, "page_size": page_size, "head_size": head_size}
        num_pages, kv_heads, page_size, head_size = (arguments.integer(name, x, 1) for name, x in sizes.items())
        stored = jnp.dtype(jnp.float32 if jnp.dtype(dtype) == jnp.float16 else dtype)
        if stored not in _POLICIES:
            raise TypeError(f"dtype: expected float32, bfloat16, float16, int8 or float8_e4m3fn, got {stored}")
        pages = jnp.zeros((num_pages, kv_heads, page_size, 2 * half_row(head_size)), stored)
        scales = jnp.zeros((num_pages, kv_heads, 2, page_size), jnp.float32) if _POLICIES[stored].scaling else None
        return cls(pages, scales, head_size)

    @property
    def policy(self) -> PrecisionPolicy:
        """How it rounds what is written. `pk.INT8` and `pk.FP8` give each head's key, and its value, a scale."""
        return _POLICIES[self.pages.dtype]

    @property
    def page_size(self) -> int:
        """The tokens in a page."""
        return self.pages.shape[2]

    @standard_promotion
    def read(self, page_table: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """Copies sequences out of the cache, to inspect them.

        Args:
          page_table: `[B, P]` page numbers.

        Returns:
          The keys and the values in every slot of those pages, as float32 `[B, P·page_size, kv_heads, head_size]`.
          Those of a page that does not exist are NaN.
        """
        table = jnp.asarray(arguments.integers("page_table", page_table))
        cache, table = jax.tree.map(_whole, (self, table))
        pages = table.ravel()
        exists = ((pages >= 0) & (pages < len(self.pages))).repeat(self.page_size)

        def by_sequence(x: Float[Array, "K tokens H"]) -> Float[Array, "B tokens K H"]:
            x = jnp.where(exists[:, None], x.astype(jnp.float32), jnp.nan).swapaxes(0, 1)
            return x.reshape(*table.shape[:-1], table.shape[-1] * self.page_size, *x.shape[1:])

        key, value = runs_at(cache, pages, jnp.zeros_like(pages), self.page_size)
        return by_sequence(key), by_sequence(value)


def _whole(x: jax.Array) -> jax.Array:
    mesh = jax.typeof(x).sharding.mesh
    if not mesh.explicit_axes:
        return x
    return jax.reshard(x, jax.NamedSharding(mesh if isinstance(x, jax.core.Tracer) else x.sharding.mesh, jax.P()))  # type: ignore[attr-defined]


def half_row(head_size: int) -> int:
    """The lanes for a key. Two of up to 64 share a register, and larger ones have whole registers."""
    return LANES // 2 if head_size <= LANES // 2 else tiling.round_up(head_size, LANES)


def encoded(
    cache: KVCache, key: Float[Array, "B T K H"], value: Float[Array, "B T K H"]
) -> tuple[Shaped[Array, "B T K lanes"], Float[Array, "B T K 2"] | None]:
    """New tokens' rows, and their scales if the cache has any."""
    halves, scales = [key, value], None
    if cache.scales is not None:
        (key, key_scales), (value, value_scales) = (quantize_along(x, 3, cache.pages.dtype) for x in halves)
        halves, scales = [key, value], jnp.concatenate([key_scales, value_scales], axis=3)
    padded = [tiling.padded(x.astype(cache.pages.dtype), half_row(cache.head_size)) for x in halves]
    return jnp.concatenate(padded, axis=3), scales


def halves(rows: Shaped[Array, "... lanes"], head_size: int) -> tuple[jax.Array, jax.Array]:
    """The keys and the values in some rows, without their scales."""
    middle = rows.shape[-1] // 2
    return rows[..., :head_size], rows[..., middle : middle + head_size]


def runs_at(
    cache: KVCache, page: Int[Array, " runs"], slot: Int[Array, " runs"], run: int
) -> tuple[Float[Array, "K runs*run H"], Float[Array, "K runs*run H"]]:
    """The keys and the values in the runs that hold some slots, one after another. Each page is cut into whole runs."""

    def gathered(x: Shaped[Array, "pages K slots n"]) -> Shaped[Array, "K runs*run n"]:
        num_pages, kv_heads, page_size, width = x.shape
        runs = x.reshape(num_pages, kv_heads, page_size // run, run, width)[page, :, slot // run]
        return runs.swapaxes(0, 1).reshape(kv_heads, len(page) * run, width)

    key, value = halves(gathered(cache.pages), cache.head_size)
    if cache.scales is None:
        return key, value
    scales = gathered(cache.scales.swapaxes(2, 3))
    return key.astype(jnp.float32) * scales[..., KEY, None], value.astype(jnp.float32) * scales[..., VALUE, None]
