"""`estimate` and `preflight` under a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

import pallas_kernels as pk
from pallas_kernels import sharding
from pallas_kernels.core import chips

either_axis_type = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
RING = AbstractMesh((8,), ("x",), (AxisType.Auto,))
X = jax.ShapeDtypeStruct((8192, 1024), "float32")
SHARD_BYTES = 4 * X.size // 8


def array(shape, spec, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(jax.sharding.get_abstract_mesh(), spec))


def on_each_device(function):
    return jax.shard_map(function, mesh=RING, in_specs=P("x"), out_specs=P("x"), check_vma=False)


@pytest.mark.parametrize(
    ("collective", "shards_sent"),
    [
        (lambda x: x, 0),
        (lambda x: lax.psum(x, "x"), 2 * 7 / 8),
        (lambda x: lax.psum_scatter(x, "x", tiled=True), 7 / 8),
        (lambda x: lax.all_gather(x, "x", tiled=True), 7),
        (lambda x: lax.all_to_all(x, "x", 0, 1, tiled=True), 7 / 8),
        (lambda x: lax.ppermute(x, "x", [(i, (i + 1) % 8) for i in range(8)]), 1),
    ],
)
def test_collectives(collective, shards_sent):
    cost = pk.estimate(on_each_device(lambda x: collective(jnp.exp(x))), X)
    assert (cost.ici_bytes, cost.transcendentals, cost.unseen) == (shards_sent * SHARD_BYTES, X.size // 8, ())
    # A device has a link to each of two neighbours.
    assert cost.seconds > cost.busy.get("ici", 0) >= cost.ici_bytes / (2.001 * chips.TPUS["v6e"].link_bytes_per_second)
    assert (cost.bound == "ici") == ("Between devices" in repr(cost)) == (shards_sent > 0)


def test_the_figures_are_those_of_the_busiest_device():
    def uneven(x):
        return lax.fori_loop(0, 10 - abs(lax.axis_index("x") - 5), lambda _, y: jnp.exp(y), x)

    assert pk.estimate(on_each_device(uneven), X).transcendentals == 10 * X.size // 8


def test_a_loop_that_is_equally_long_on_devices_that_differ():
    def uneven(_, x):
        return lax.cond(lax.axis_index("x") == 5, lambda x: x @ x @ x @ x, jnp.negative, x)

    repeated = on_each_device(lambda x: lax.fori_loop(jnp.int32(0), jnp.int32(3), uneven, x))
    assert pk.estimate(repeated, X).matmul_flops == 3 * 3 * 2 * 1024**3


def test_explicit_axes_imply_collectives():
    with jax.set_mesh(jax.make_mesh((8,), ("x",), (AxisType.Explicit,))):
        product = functools.partial(jnp.dot, out_sharding=P())
        summed = pk.estimate(product, array((512, 4096), P(None, "x")), array((4096, 256), P("x")))
        local = pk.estimate(jnp.dot, array((512, 4096), P("x")), array((4096, 256), P()))
    assert summed.matmul_flops == local.matmul_flops == 2 * 512 * 4096 * 256 // 8
    assert (summed.ici_bytes, local.ici_bytes) == (2 * 7 / 8 * (2 * 512 * 256), 0)
    assert summed.unseen == local.unseen == ()


def test_what_xla_may_add_along_automatic_axes_is_reported():
    with jax.set_mesh(jax.make_mesh((8,), ("x",), (AxisType.Auto,))):
        cost = pk.estimate(jnp.dot, array((512, 4096), P("x")), array((4096, 256), P()))
    assert cost.matmul_flops == 2 * 512 * 4096 * 256 // 8 and "automatic mesh axes" in cost.unseen[0]


@either_axis_type
def test_a_sharded_call_under_set_mesh(kind):
    loss = functools.partial(sharding.jsd, row_axis="x")
    alone = pk.estimate(pk.jsd, *[jax.ShapeDtypeStruct((64, 4096), "bfloat16")] * 2)
    with jax.set_mesh(jax.make_mesh((8,), ("x",), (kind,))):
        logits = array((512, 4096), P("x"))
        cost = pk.estimate(loss, logits, logits)
        assert pk.preflight(loss, logits, logits).ok
    assert (cost.transcendentals, cost.steps) == (alone.transcendentals, alone.steps)
    assert cost.peak_hbm_bytes == pytest.approx(alone.peak_hbm_bytes, rel=0.01)


@pytest.mark.slow
@either_axis_type
def test_the_device_with_the_busiest_experts(kind):
    layer = functools.partial(sharding.grouped_dense, expert_axis="x")
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))):
        operands = array((8192, 256), P()), array((4, 256, 256), P("x"))
        even, skewed = (pk.estimate(layer, *operands, jnp.array(x)) for x in ([2048] * 4, [0, 1024, 6144, 1024]))
        assert pk.preflight(layer, *operands, jnp.array([0, 1024, 6144, 1024])).ok
    assert (even.matmul_flops, skewed.matmul_flops) == (2 * 2048 * 256**2, 2 * 6144 * 256**2)


@pytest.mark.slow
def test_ring_attention_on_more_devices_than_there_are():
    ring = functools.partial(
        sharding.attention, is_causal=True, sequence_axis="ring", key_exchange="ring", sequence_order="balanced"
    )
    with jax.sharding.use_abstract_mesh(AbstractMesh((16, 16), ("data", "ring"), (AxisType.Explicit,) * 2)):
        q = array((16, 32768, 4, 128), P("data", "ring"))
        cost = pk.estimate(ring, q, q, q)
        assert pk.preflight(ring, q, q, q).ok
    shard_bytes = 2 * np.prod(q.shape) // 256
    assert 15 * 2 * shard_bytes <= cost.ici_bytes < 2 * 15 * 2 * shard_bytes  # Keys and values visit 15 others.
    assert 1 <= cost.matmul_flops / (2 * 4 * 32768**2 * 128 / 16) < 2
