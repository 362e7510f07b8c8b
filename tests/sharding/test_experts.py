"""Expert parallelism, against one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_kernels as pk
from pallas_kernels.core import calls
from pallas_kernels.ops.moe import exchange
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import check, equations, every_tpu
from tests.sharding.tools import EXPLICIT, assert_close, mesh, normal, pod, shaped

pytestmark = pytest.mark.structure
SPEC = KERNELS["moe"]
SHAPE = (48, 16, 8, 8, 2)
ROUTINGS = {
    "skewed": {},
    "all on one expert": {"choices": np.full((48, 2), 5, np.int32)},
    "devices with no tokens, and others with no rows": {
        "where": np.arange(48) >= 30,
        "choices": np.arange(96).reshape(48, 2) % 3,
    },
}
LAYOUTS = {
    "over an axis of the batch": {"row_axis": ("a", "b"), "expert_axis": "b", "tensor_axis": "c"},
    "over all, in another order": {"row_axis": ("a", "b", "c"), "expert_axis": ("c", "a", "b")},
    "partly over the batch's": {"row_axis": "a", "expert_axis": ("b", "a")},
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_and_gradients(layout):
    usual = SPEC.inputs(SHAPE, "float32") | {"down_bias": normal(8, 16), "where": np.ones(48, bool)}
    ops = functools.partial(pk.sharding.moe, mesh=mesh(), **LAYOUTS[layout]), pk.moe
    split, whole = (jax.jit(calls.bind(op, usual)[0].with_gradients) for op in ops)
    for routing in ROUTINGS.values():
        assert_close(split(usual | routing), whole(usual | routing))


@pytest.mark.slow
def test_the_fused_kernels_recomputed():
    inputs = SPEC.inputs((40, 128, 256, 4, 2)) | {"save_activations": False}
    op = functools.partial(pk.sharding.moe, mesh=mesh(), **LAYOUTS["over an axis of the batch"])
    check(SPEC, inputs, op, implementation="interpret")


def test_a_cpus_exchange_has_the_documented_meaning():
    """The example in the documentation of `lax.ragged_all_to_all`."""
    rows = np.float32([[1, 2, 2], [3, 4, 0]])[..., None]
    route = exchange.Route(*np.int32([[[0, 1], [0, 1]], [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]]))

    def send(rows, route):
        return exchange.send(exchange.Link(("a",), is_ragged=False), rows[0], jax.tree.map(jnp.ravel, route), 4)

    got = jax.jit(jax.shard_map(send, mesh=mesh(a=2), in_specs=P("a"), out_specs=P("a")))(rows, route)
    np.testing.assert_array_equal(got.reshape(2, 4), [[1, 3, np.nan, np.nan], [2, 2, 4, np.nan]])


@pytest.mark.slow
@every_tpu
def test_a_tpu_gets_the_real_exchange(on):
    with pod(on, EXPLICIT, data=2, expert=4):
        tokens = ("data", "expert")
        inputs = {
            "x": shaped((8192, 2048), tokens),
            "choices": shaped((8192, 8), tokens, dtype="int32"),
            "weights": shaped((8192, 8), tokens),
            **dict.fromkeys(("gate", "up"), shaped((64, 2048, 1024), "expert", "data")),
            "down": shaped((64, 1024, 2048), "expert", None, "data"),
        }
        call, arrays = calls.bind(pk.moe, inputs)
        assert pk.preflight(call.with_gradients, arrays, on=on).findings == []
        exchanges = [x for x in equations(call.with_gradients, arrays) if x.primitive.name == "ragged_all_to_all"]
    rows = 1024 * 8 + 64 * 15
    assert sorted(x.outvars[0].aval.shape[0] for x in exchanges) == [rows, rows, 4 * rows, 4 * rows]


@pytest.mark.slow
def test_block_scales_are_split_with_their_weights():
    inputs = SPEC.inputs((8, 128, 256, 2, 2), "float32")
    inputs |= {name: pk.quantize(inputs[name], pk.FP8, by_block=True) for name in ("gate", "up", "down")}
    assert_close(pk.sharding.moe(**inputs, mesh=mesh(), expert_axis="a", tensor_axis="b"), pk.moe(**inputs))
    with pytest.raises(ValueError, match="tensor_axis: expected axes whose size divides"):
        pk.sharding.moe(**inputs, mesh=mesh(), tensor_axis=("a", "b"))
