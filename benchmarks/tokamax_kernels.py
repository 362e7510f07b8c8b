"""tokamax's TPU kernels (openxla/tokamax, Apache-2.0) as plain functions, at given tiles and a given VMEM limit.

tokamax is imported only when one is called. The candidate tiles are not checked against the limit: drop those whose
`Estimate.vmem_bytes` exceeds it.
"""

import functools
import importlib.util
import inspect
import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.analysis import walker
from pallas_kernels.core import chips
from pallas_kernels.core.chips import Chip
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES

Kernel = Callable[..., jax.Array]


def is_installed() -> bool:
    """Whether the `tokamax` extra is there."""
    return importlib.util.find_spec("tokamax") is not None


def _limited(function: Callable[..., Any], vmem_limit: int) -> Callable[..., Any]:
    """`function` with another VMEM limit on its kernels, for those of tokamax's that take none."""

    def with_limit(eqn: walker.Eqn) -> walker.Eqn:
        if not hasattr(options := eqn.params.get("compiler_params"), "vmem_limit_bytes"):
            return eqn
        return eqn.replace(params=eqn.params | {"compiler_params": options.replace(vmem_limit_bytes=vmem_limit)})

    def limited(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr = walker.rewrite(traced, with_limit)
        outputs = jax.core.eval_jaxpr(walker.body_of(jaxpr), walker.consts_of(jaxpr), *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return limited


def _limited_with_gradient(function: Kernel, vmem_limit: int) -> Kernel:
    """The same for the kernels of its backward pass, which are traced later."""
    kernel = jax.custom_vjp(_limited(function, vmem_limit))
    forward = _limited(functools.partial(jax.vjp, function), vmem_limit)
    kernel.defvjp(forward, _limited(lambda pull_back, cotangent: pull_back(cotangent), vmem_limit))
    return kernel


# Grouped matmul.


class GmmTiles(NamedTuple):
    """The tiles of `gmm_v2`. A partial tile computes a multiple of `bucket` rows."""

    m: int
    k: int
    n: int
    bucket: int


def gmm(tiles: GmmTiles | None, vmem_limit: int) -> Kernel:
    """`gmm_v2` as a function of `x [m, k]`, `kernel [groups, k, n]` and `group_sizes`, with its gradient.

    Args:
      tiles: None leaves all three products to tokamax's own choice for `vmem_limit`. Otherwise the gradient of `x` has
        k and n exchanged, and that of `kernel` keeps tokamax's choice, since its accumulator needs other tiles.
      vmem_limit: in bytes.
    """

    def product(x: jax.Array, kernel: jax.Array, sizes: jax.Array, is_transposed: bool) -> jax.Array:
        from tokamax._src.ops.gmm_v2 import gmm_v2

        options = {}
        if tiles is not None:
            k, n = (tiles.n, tiles.k) if is_transposed else (tiles.k, tiles.n)
            options["tile_info"] = gmm_v2.TileSizes(tiles.m, k, n, tiles.bucket)
        return gmm_v2.gmm_v2(
            x,
            kernel,
            sizes,
            vmem_limit_bytes=vmem_limit,
            preferred_element_type=x.dtype,
            maybe_quantize_lhs=False,
            zero_initialize=False,
            transpose_rhs=is_transposed,
            **options,
        )

    @jax.custom_vjp
    def grouped(x: jax.Array, kernel: jax.Array, group_sizes: jax.Array) -> jax.Array:
        return product(x, kernel, group_sizes, is_transposed=False)

    def backward(saved: tuple[jax.Array, ...], g: jax.Array) -> tuple[jax.Array, jax.Array, None]:
        from tokamax._src.ops.gmm_v2 import tgmm_v2

        x, kernel, sizes = saved
        dkernel = tgmm_v2.tgmm_v2(
            x, g, sizes, len(kernel), vmem_limit_bytes=vmem_limit, preferred_element_type=kernel.dtype
        )
        return product(g, kernel, sizes, is_transposed=True), dkernel, None

    grouped.defvjp(lambda *args: (grouped(*args), args), backward)
    return grouped


def gated_gmm(x: jax.Array, gate_and_up: jax.Array, group_sizes: jax.Array, vmem_limit: int) -> jax.Array:
    """silu(x · gate) · (x · up) in one `gmm_v2`, from `[groups, k, 2n]` weights. It has no gradient."""
    from tokamax._src.ops.gmm_v2 import gmm_v2

    options = {"preferred_element_type": x.dtype, "maybe_quantize_lhs": False, "zero_initialize": False}
    return gmm_v2.gmm_v2(x, gate_and_up, group_sizes, vmem_limit_bytes=vmem_limit, fuse_act="silu", **options)


def gmm_tiles(m: int, k: int, n: int) -> list[GmmTiles | None]:
    """tokamax's own choice, and the kind that wins in its tuning caches: whole rows of k, and wide tiles of n."""
    heights = [rows for rows in (128, 256, 512) if rows <= max(m, 128)]
    depth = tiling.round_up(k, LANES)
    widths = dict.fromkeys(tiling.even_tile(n, most) for most in (4096, min(n // 2, 2048), 1024))
    tiles = [GmmTiles(rows, depth, width, bucket=128) for rows in heights for width in widths]
    return [None, *tiles]


# Attention.


class SplashTiles(NamedTuple):
    """The tiles of splash attention, in both passes.

    Attributes:
      q: the queries of a block.
      kv: its keys.
      compute: the keys that are worked on at once.
      skips_diagonal: whether the parts of a block above the diagonal are skipped. Only for plain causal attention.
      sequence_last: whether the kernel lays the sequence along the lanes, which suits a head size of 64.
    """

    q: int
    kv: int
    compute: int
    skips_diagonal: bool = False
    sequence_last: bool = False


@functools.cache
def splash(length: int, tiles: SplashTiles, vmem_limit: int, window: int | None = None) -> Kernel:
    """Causal attention on one example, as `peers.splash`: [heads, length, size], with the query already scaled.

    Args:
      length: of the sequence.
      tiles: see `splash_tiles`.
      vmem_limit: in bytes.
      window: how many earlier keys a query sees, if not all.
    """
    from tokamax._src.ops.splash_attention import splash_attention_kernel as kernels
    from tokamax._src.ops.splash_attention import splash_attention_mask as masks

    layout = kernels.QKVLayout.SEQ_MINOR if tiles.sequence_last else kernels.QKVLayout.HEAD_DIM_MINOR
    config = kernels.SplashConfig(
        block_q=tiles.q,
        block_kv=tiles.kv,
        block_kv_compute=tiles.compute,
        block_q_dkv=tiles.q,
        block_kv_dkv=tiles.kv,
        block_kv_dkv_compute=tiles.kv if tiles.skips_diagonal else tiles.compute,  # It skips only in square blocks.
        q_layout=layout,
        k_layout=layout,
        v_layout=layout,
        qk_diag_skip=tiles.skips_diagonal,
    )
    shape = (length, length)
    mask = masks.CausalMask(shape) if window is None else masks.LocalMask(shape, (window, 0), 0)
    with jax.ensure_compile_time_eval():
        attention = kernels.make_splash_mha_single_device(mask, config=config)
    return _limited_with_gradient(lambda query, key, value: attention(query, key, value), vmem_limit)


def splash_tiles(length: int, head_size: int, window: int | None = None) -> list[SplashTiles]:
    """tokamax's default of 1,024 with 512 keys at once, and the blocks around it that win in its tuning caches."""
    blocks = [block for block in (1024, 2048, 512) if length % block == 0] or [LANES]
    skips = (False, True) if window is None else (False,)
    layouts = (False, True) if head_size % LANES else (False,)
    return [
        SplashTiles(block, block, min(block, 512), skips_diagonal, sequence_last)
        for block, skips_diagonal, sequence_last in itertools.product(blocks, skips, layouts)
    ]


def paged_attention(chip: Chip, known: Mapping[str, np.ndarray], **inputs: jax.Array) -> object:
    """Its batched ragged paged attention, on the arguments of `pk.paged_attention` and a cache in its own layout.

    Its schedule comes from a kernel of its own, whose results `estimate` cannot know. So that is interpreted here for
    the `known` page table and starts, free of charge.
    """
    from tokamax._src.ops.batched_rpa.kernel import scheduler, wrapper

    batch, length, _, size = inputs["query"].shape
    start, pages = known["start"], known["page_table"].ravel()
    query_offsets = np.arange(batch + 1, dtype=np.int32) * length
    kinds = np.int32([batch, batch, batch] if length == 1 else [0, 0, batch])  # Decoding, prefill and mixed.
    generate = scheduler.generate_rpa_metadata

    def interpreted(**options: Any) -> object:
        tables = query_offsets, start, start, np.full_like(start, length), kinds, pages
        with chips.targeting(chip.name):
            return jax.device_get(jax.jit(functools.partial(generate, **options, interpret=True))(*tables))

    def schedule(*_: jax.Array, **options: Any) -> object:
        with ThreadPoolExecutor() as pool:  # Another thread is outside the present trace.
            return jax.tree.map(jnp.asarray, pool.submit(interpreted, **options).result())

    with mock.patch.object(scheduler, "generate_rpa_metadata", schedule):
        return inspect.unwrap(wrapper.ragged_paged_attention)(
            *(inputs[name].reshape(batch * length, -1, size) for name in ("query", "key", "value")),
            inputs["cache"],
            *map(jnp.asarray, (start + length, pages, query_offsets, kinds)),
            sm_scale=size**-0.5,
            vmem_limit_bytes=chip.vmem_budget,
        )


# Cross-entropy.


class LossBlocks(NamedTuple):
    """The tiles of one pass of the linear cross-entropy."""

    rows: int
    hidden: int
    classes: int


class LossTiles(NamedTuple):
    forward: LossBlocks
    backward: LossBlocks


def cross_entropy(tiles: LossTiles, vmem_limit: int, reduction: str = "none") -> Kernel:
    """The linear cross-entropy as a function of `hidden [rows, size]`, `kernel [size, classes]` and `labels`."""

    def options(blocks: LossBlocks) -> dict[str, int | str]:
        sizes = {"b_block_size": blocks.rows, "h_block_size": blocks.hidden, "v_block_size": blocks.classes}
        return {**sizes, "reduction": reduction}

    def forward(
        hidden: Float[Array, "rows size"], kernel: Float[Array, "size classes"], labels: Int[Array, " rows"]
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        run = _loss_kernels().linear_softmax_cross_entropy_loss_fwd_pallas_mosaic_tpu
        losses, lse = _limited(functools.partial(run, **options(tiles.forward)), vmem_limit)(hidden, labels, kernel)
        return losses, (lse, hidden, labels, kernel)

    def backward(saved: tuple[jax.Array, ...], g: jax.Array) -> tuple[jax.Array, jax.Array, None]:
        _, hidden, _, kernel = saved
        run = _loss_kernels().linear_softmax_cross_entropy_loss_bwd_pallas_mosaic_tpu
        dhidden, dkernel = _limited(functools.partial(run, **options(tiles.backward)), vmem_limit)(g, *saved)
        return dhidden.astype(hidden.dtype), dkernel.astype(kernel.dtype), None

    loss = jax.custom_vjp(lambda hidden, kernel, labels: forward(hidden, kernel, labels)[0])
    loss.defvjp(forward, backward)
    return loss


def cross_entropy_tiles(
    rows: int, hidden: int, classes: int, on: str, vmem_limit: int, dtype: DTypeLike = jnp.bfloat16
) -> list[LossTiles]:
    """tokamax's own choice for the chip `on`, and the kinds that win in its tuning caches."""
    kernels = _loss_kernels()
    with chips.targeting(on):
        configs = [
            choose(rows, hidden, classes, dtype=jnp.dtype(dtype), vmem_limit_bytes=vmem_limit)
            for choose in (kernels.get_heuristic_fwd_config, kernels.get_heuristic_bwd_config)
        ]
    own = LossTiles(*(LossBlocks(x.b_block_size, x.h_block_size, x.v_block_size) for x in configs))

    heights = [height for height in (1024, 2048) if height <= max(rows, 1024)]
    depth = tiling.round_up(hidden, LANES)
    others = [LossBlocks(height, depth, width) for height in heights for width in (512, 1024, 2048)]
    # The backward pass needs more VMEM, and there the winners mostly cut `hidden` up.
    backward = [own.backward, *(LossBlocks(heights[-1], *x) for x in ((512, 2048), (512, 1024), (256, 1024)))]
    forward = [LossBlocks(1024, depth, 512), LossBlocks(heights[-1], depth, 1024)]
    pairs = [*map(LossTiles, others, others), *itertools.starmap(LossTiles, itertools.product(forward, backward))]
    return list(dict.fromkeys([own, *pairs]))


def _loss_kernels() -> Any:
    return importlib.import_module("tokamax._src.ops.linear_softmax_cross_entropy_loss.pallas_mosaic_tpu_kernel")
