"""The kernels for sizes that are whole numbers of tiles, which make their own copies."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.core import chips
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.pallas import spans
from tests.helpers import check, equations, training_step

pytestmark = pytest.mark.structure
SPEC = KERNELS["grouped_dense"]
SHAPE = (150, 256, 384, 4)
# Two tiles of k, and two of n that overlap. Spans have up to three heights of slice.
TILES = pk.GroupedConfig(112, 128, 256, 16, 128, 128, 32, 128, 128)
ONE_TILE = pk.GroupedConfig(32, 256, 384, 16, 256, 384, 48, 256, 384)  # A group's weights stay for all its spans.


def inputs_with(sizes, dtype="float32", **more):
    return SPEC.inputs(SHAPE, dtype) | {"group_sizes": np.int32(sizes)} | more


def test_the_example_of_spans():
    table = spans.of_rows(jnp.int32([0, 5, 5, 70]), m=80, height=32, unit=16, cut=None)
    for name, numbers in re.findall(r"^ *(group|row_\w+|run)((?: +\d+)+)$", spans.__doc__, re.MULTILINE):
        assert getattr(table, name)[: table.bounds[-1]].tolist() == [int(x) for x in numbers.split()]


@pytest.mark.parametrize("config", [TILES, ONE_TILE, None], ids=["tiles", "one tile", "default"])
def test_all_three_products_stream(config):
    step = training_step(SPEC, SPEC.abstract_inputs(SHAPE), config=config, implementation="tpu")
    assert [max(x.params["grid_mapping"].grid) for x in equations(*step) if x.primitive.name == "pallas_call"] == [
        1
    ] * 3


@pytest.mark.parametrize("config", [TILES, ONE_TILE], ids=["tiles", "one tile"])
@pytest.mark.parametrize("sizes", [[40, 0, 110, 0], [1, 2, 3, 4], [0, 16, 32, 97], [0] * 4])
def test_sizes(sizes, config):
    out, gradients = check(SPEC, inputs_with(sizes), implementation="interpret", config=config).rerun()
    assert not out[sum(sizes) :].any() and not gradients["kernel"][np.equal(sizes, 0)].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "sizes", "offset", "config"),
    [
        (SHAPE, [20, 13, 0, 105, 3, 1, 2], 1, TILES),  # Rows of no group at both ends, and a cut inside a group.
        (SHAPE, [70, 1, 1, 0, 1, 0, 0], 1, ONE_TILE),  # One core has no span.
        ((24, 128, 256, 3), [5, 0, 14], 0, pk.GroupedConfig(32, 128, 128, 16, 128, 128, 32, 128, 128)),  # By columns.
    ],
)
def test_two_cores_in_the_strict_interpreter(shape, sizes, offset, config):
    inputs = SPEC.inputs(shape) | {"group_sizes": np.int32(sizes), "group_offset": np.int32(offset)}
    with chips.targeting("v5p"), testing.strict_interpreter():
        check(SPEC, inputs, config=config)


@pytest.mark.slow
def test_nan_elsewhere_reaches_nothing_and_impossible_sizes_spoil_all():
    step, clean = training_step(SPEC, inputs_with([30, 0, 41, 0]), implementation="interpret", config=TILES)
    step, cotangent = jax.jit(step), jnp.ones((150, 384))
    dirty = clean | {"x": clean["x"].at[71:].set(np.nan), "kernel": clean["kernel"].at[1::2].set(np.nan)}
    assert jax.tree.all(
        jax.tree.map(jnp.array_equal, step(dirty, cotangent.at[71:].set(np.nan)), step(clean, cotangent))
    )
    spoiled = step(clean | {"group_sizes": np.int32([100, 51, 0, 0])}, cotangent)
    assert all(jnp.isnan(x).all() for x in jax.tree.leaves(spoiled))


@pytest.mark.slow
@pytest.mark.parametrize("policy", [pk.BF16X3, pk.INT8, pk.FP8, pk.MXFP8], ids=repr)
def test_policies(policy):
    check(SPEC, inputs_with([40, 0, 100, 3], policy=policy), implementation="interpret", config=TILES)


@pytest.mark.slow
def test_a_row_has_the_same_bits_alone():
    inputs = inputs_with([40, 0, 100, 3], "bfloat16", policy=pk.BF16.with_output(jnp.float32))
    op, excerpt = functools.partial(pk.grouped_dense, implementation="interpret"), SPEC.excerpt(inputs)
    np.testing.assert_array_equal(op(**excerpt.inputs), op(**inputs)[excerpt.place])


@pytest.mark.parametrize("implementation", ["interpret", "xla"])
@pytest.mark.parametrize("shape", [SHAPE, (40, 200, 136, 4)], ids=["streamed", "ragged"])
@pytest.mark.parametrize(("made_by", "by_block"), [(pk.INT8, False), (pk.FP8, True)], ids=["channels", "blocks"])
def test_weight_only_quantisation_is_that_of_the_dequantised_weights(implementation, shape, made_by, by_block):
    inputs = SPEC.inputs(shape)
    kernel = inputs.pop("kernel") * np.geomspace(1, 30, shape[2], dtype=np.float32)
    weights = pk.quantize(kernel, made_by, by_block=by_block)
    assert jnp.linalg.norm(weights.dequantize() - kernel) < 0.03 * jnp.linalg.norm(kernel)
    op = functools.partial(
        pk.grouped_dense, kernel=weights, policy=pk.BF16, implementation=implementation, config=TILES
    )
    testing.assert_matches(op, functools.partial(SPEC.reference, kernel=weights.dequantize()), inputs, policy=pk.BF16)
