"""`estimate` follows the tables that it is given, and bounds those that it is not."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_kernels as pk
from pallas_kernels.analysis.cost import pricing
from pallas_kernels.nnx import MixtureOfExperts
from pallas_kernels.ops.grouped.spec import skewed_sizes

FIGURES = ("seconds", "hbm_bytes", "matmul_flops", "vector_ops", "transcendentals", "steps")


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_bounds(unknown, real):
    assert unknown.unseen == ()
    for name in FIGURES:
        assert getattr(unknown.best, name) <= getattr(real, name) <= getattr(unknown, name) < math.inf, name


@pytest.mark.slow
def test_a_mixture_of_experts():
    layer = nnx.eval_shape(lambda: MixtureOfExperts(2048, 768, num_experts=128, top_k=8, rngs=nnx.Rngs(0)))
    cost = pk.estimate(lambda layer, x: layer(x), layer, array(8192, 2048))
    useful_flops = 3 * 2 * 8192 * 8 * 2048 * 768
    assert 1 < cost.matmul_flops / useful_flops < 2.5  # A tile that two experts share is multiplied twice.
    assert cost.unseen == () and "search" in cost.assumed[0]


@pytest.mark.slow
def test_unknown_group_sizes():
    estimate = functools.partial(pk.estimate, pk.grouped_dense, array(8192, 512), array(16, 512, 512))
    unknown = estimate(array(16, dtype="int32"))
    rng = np.random.default_rng(1)
    reals = [estimate(skewed_sizes(8192, 16)), estimate(np.full(16, 512)), estimate(np.zeros(16, int))]
    reals += [estimate(rng.multinomial(8192, rng.dirichlet(np.full(16, alpha)))) for alpha in (0.1, 1, 10, 100)]
    for real in reals:
        assert_bounds(unknown, real)
        assert real.assumed == () and real.best is real
    assert unknown.seconds < 1.3 * max(real.seconds for real in reals)


@pytest.mark.slow
def test_unknown_segment_ids():
    estimate = functools.partial(pk.estimate, pk.attention, *[array(1, 4096, 2, 128)] * 3, is_causal=True)
    unknown = estimate(segment_ids=array(1, 4096, dtype="int32"))
    positions = np.arange(4096, dtype=np.int32)[None]
    for ids in (positions // 999, positions % 2, positions * 0):
        assert_bounds(unknown, estimate(segment_ids=ids))


# A grid as long as the unmasked tokens need.

X = array(4096, 256, dtype="float32")
TILE = 128
TILE_ELEMENTS = TILE * 256
ROWS = pl.BlockSpec((TILE, 256), lambda i, *_: (i, 0))


def exp(x_ref, out_ref):
    out_ref[...] = jnp.exp(x_ref[...])


def unmasked_first(x, where):
    tiles = pl.cdiv(where.sum(dtype=jnp.int32), TILE)
    return pl.pallas_call(exp, x, grid=(tiles,), in_specs=[ROWS], out_specs=ROWS)(x[jnp.argsort(~where)])


def in_slabs(x, labels, skips_empty_slabs):
    """Each slab of 1,024 tokens is a launch that adds to one aliased output."""
    count = (labels != -100).sum(dtype=jnp.int32)

    def add_exp(first_ref, x_ref, total_ref, out_ref):
        out_ref[...] = total_ref[...] + jnp.exp(x_ref[...])

    def slab(number, total):
        tiles = pl.cdiv(jnp.clip(count - number * 1024, 0, 1024), TILE)
        rows = pl.BlockSpec((TILE, 256), lambda i, first: (first[0] + i, 0))
        grid = pltpu.PrefetchScalarGridSpec(1, grid=(tiles,), in_specs=[rows, ROWS], out_specs=ROWS)
        call = pl.pallas_call(add_exp, total, grid_spec=grid, input_output_aliases={2: 0})
        return call(jnp.reshape(number * (1024 // TILE), 1), x, total)

    return lax.fori_loop(0, pl.cdiv(count, 1024) if skips_empty_slabs else 4, slab, jnp.zeros((1024, 256)))


def test_a_grid_that_follows_a_count():
    unknown = pk.estimate(unmasked_first, X, array(4096, dtype=bool))
    for count, tiles in ((0, 0), (1000, 8), (4096, 32)):
        real = pk.estimate(unmasked_first, X, np.arange(4096)[::-1] < count)
        assert (real.steps, real.transcendentals // TILE_ELEMENTS) == (tiles, tiles)
        assert_bounds(unknown, real)
    assert unknown.steps <= 1.1 * 32


@pytest.mark.parametrize("skips_empty_slabs", [False, True])
def test_a_loop_over_slabs_that_follows_a_count(skips_empty_slabs):
    unknown = pk.estimate(in_slabs, X, array(4096, dtype="int32"), skips_empty_slabs)
    for count, tiles in ((0, 0), (1500, 12), (4096, 32)):
        labels = np.where(np.arange(4096) < count, 7, -100)
        real = pk.estimate(in_slabs, X, labels, skips_empty_slabs)
        assert (real.steps, real.transcendentals // TILE_ELEMENTS) == (tiles, tiles)
        assert_bounds(unknown, real)
    assert unknown.steps <= 1.1 * 32
    assert pk.preflight(in_slabs, X, np.arange(4096) - 100, skips_empty_slabs).ok


def test_where_the_shapes_set_no_limit_there_is_no_figure():
    def repeated(x, times):
        return lax.fori_loop(0, times, lambda _, y: jnp.exp(y), x)

    assert pk.estimate(repeated, X, np.int32(5)).transcendentals == 5 * X.size
    unknown = pk.estimate(repeated, X, array(dtype="int32"))
    assert unknown.seconds == unknown.transcendentals == math.inf and unknown.matmul_flops == 0
    assert repr(unknown).startswith("No figure") and "while_loop" in unknown.unseen[0]


def test_a_grid_without_a_limit_has_no_figure():
    def again(x, times):
        first = pl.BlockSpec((TILE, 256), lambda i: (0, 0))
        return pl.pallas_call(exp, x, grid=(times,), in_specs=[first], out_specs=first)(x)

    assert pk.estimate(again, X, np.int32(5)).steps == 5
    assert pk.estimate(again, X, array(dtype="int32")).steps == math.inf


def test_the_search_gives_up_on_a_long_loop_that_real_values_may_still_have(monkeypatch):
    def copies(x, count):
        def kernel(count_ref, x_ref, out_ref):
            def copy(carry):
                pltpu.sync_copy(x_ref, out_ref)
                return carry + 1

            lax.while_loop(lambda i: i < jnp.minimum(count_ref[0], 100), copy, 0)

        in_specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)]
        return pl.pallas_call(kernel, x, in_specs=in_specs)(count, x)

    real = pk.estimate(copies, X, np.int32([100]))
    assert_bounds(pk.estimate(copies, X, array(1, dtype="int32")), real)
    monkeypatch.setattr(pricing, "_MOST_STAND_IN_EVENTS", 50)
    assert pk.estimate(copies, X, array(1, dtype="int32")).seconds == math.inf
    assert pk.estimate(copies, X, np.int32([100])).seconds == real.seconds


def test_a_table_that_comes_from_a_batched_while():
    count_up = jax.vmap(lambda n: lax.while_loop(lambda i: i < n, lambda i: i + 1, 0))

    def kernel_bytes(made_by):
        def product(x, kernel, sizes):
            return pk.grouped_dense(x, kernel, made_by(sizes))

        cost = pk.estimate(product, array(256, 128), array(3, 128, 128), np.int32([100, 0, 50]))
        return cost.parts["grouped_forward"].hbm_bytes

    assert kernel_bytes(count_up) == kernel_bytes(lambda sizes: sizes) < kernel_bytes(lambda sizes: sizes + 1)


def test_a_backward_pass_knows_how_the_tables_that_it_was_left_were_made():
    """They reach it through the results of a `scan` or a `shard_map`."""

    def tiles_of(where):
        return pl.cdiv(where.sum(dtype=jnp.int32, keepdims=True), TILE)

    def launch(x, tiles):
        return pl.pallas_call(exp, x, grid=(tiles[0],), in_specs=[ROWS], out_specs=ROWS)(x)

    def forward(x, where):
        tiles = tiles_of(where)
        return launch(x, tiles), tiles

    def layers(x, masks):
        y, saved = lax.scan(forward, x, masks)
        return lax.scan(lambda y, tiles: (launch(y, tiles), None), y, saved, reverse=True)[0]

    def devices(x, where):
        mesh = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        on_each = functools.partial(jax.shard_map, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        return on_each(launch, check_vma=False)(*on_each(forward, check_vma=False)(x, where))

    masks = np.arange(4096) < np.array([[100], [1000], [4096]])
    assert pk.estimate(layers, X, masks).steps == 2 * (1 + 8 + 32)
    assert 2 * 3 * 32 <= pk.estimate(layers, X, array(3, 4096, dtype=bool)).steps <= round(1.1 * 2 * 3 * 32)
    assert pk.estimate(devices, X, masks[1]).steps == 2 * 8
    assert 2 * 16 <= pk.estimate(devices, X, array(4096, dtype=bool)).steps <= 1.1 * 2 * 16
