"""Attention over a split sequence: each way of moving the keys against one device, and the balance of the work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.core import calls
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import check, every_tpu
from tests.sharding.tools import EXPLICIT, assert_close, collectives, mesh, normal, pod, shaped

pytestmark = pytest.mark.structure
T = 48
PACKED = np.int32([np.searchsorted([5, 6, 31], np.arange(T), "right"), np.arange(T) // 7 % 3])  # The second's scatter.
EVERYTHING = {
    "is_causal": True,
    "bias": normal(4, T, T),
    "mask": normal(2, 1, T, T) > -1,
    "sinks": normal(4),
    "segment_ids": PACKED,
    "query_seq_lengths": np.int32([T, 33]),
    "key_value_seq_lengths": np.int32([20, T]),
    "logits_soft_cap": 3.0,
    "return_residual": True,
}


def operands(queries=T, keys=T):
    return {"query": normal(2, queries, 4, 8), "key": normal(2, keys, 2, 8), "value": normal(2, keys, 2, 8)}


def step(op, inputs):
    call, arrays = calls.bind(op, inputs)
    cotangent = jax.tree.map(
        lambda x: np.sin(np.arange(x.size, dtype="f")).reshape(x.shape), jax.eval_shape(call, arrays)
    )
    return jax.jit(call.with_gradients)(arrays, cotangent)


def split(**options):
    return functools.partial(pk.sharding.attention, mesh=mesh(), sequence_axis=("a", "b"), head_axis="c", **options)


# The arguments, the way to move keys, and the collectives that must carry floats in the forward pass.
CASES = {
    "everything, gathered": (operands() | EVERYTHING, "gather", {"all_gather", "ppermute"}),
    "everything, in a ring": (operands() | EVERYTHING, "ring", {"ppermute"}),
    "no mask": (operands(), "auto", {"all_gather"}),
    "a causal window": (operands() | EVERYTHING | {"local_window_size": 12}, "auto", {"ppermute"}),
    "a window on both sides": (operands() | {"local_window_size": (3, 5)}, "auto", {"ppermute"}),
    "a window wider than a shard": (operands() | {"local_window_size": (13, 0)}, "auto", {"all_gather", "ppermute"}),
    "a chunk of a prefill": (operands(16) | {"is_causal": True, "q_offset": np.int32([32, 5])}, "ring", {"ppermute"}),
    "shards of odd length": (operands(12, 12) | {"is_causal": True}, "auto", {"all_gather"}),
    "keys that do not divide": (operands(T, 7) | {"is_causal": True, "q_offset": -9}, "ring", {"ppermute"}),
    "queries that only some devices divide": (operands(18) | {"is_causal": True, "q_offset": 30}, "auto", {"psum"}),
    "speculative decoding": (operands(4) | {"is_causal": True, "q_offset": np.int32([44, 9])}, "auto", {"psum"}),
    "decoding": (
        operands(1) | {"sinks": normal(4), "key_value_seq_lengths": np.int32([0, 30]), "return_residual": True},
        "auto",
        {"psum"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_matches_one_device(name):
    inputs, exchange, expected_collectives = CASES[name]
    op = split(key_exchange=exchange)
    assert_close(step(op, inputs), step(pk.attention, inputs))
    assert {name for name, _ in collectives(*calls.bind(op, inputs))} == expected_collectives


@pytest.mark.slow
@pytest.mark.parametrize(("exchange", "window"), [("gather", None), ("ring", None), ("auto", 3)])
def test_axes_in_another_order_than_the_meshs(exchange, window):
    inputs = operands() | {"is_causal": True, "local_window_size": window}
    op = functools.partial(pk.sharding.attention, mesh=mesh(a=2, b=3), sequence_axis=("b", "a"), key_exchange=exchange)
    assert_close(step(op, inputs), step(pk.attention, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("exchange", "window"), [("gather", None), ("ring", None), ("auto", 100)])
def test_the_kernels_in_bfloat16_over_several_tiles(exchange, window):
    spec = KERNELS["attention"]
    ids = np.int32([np.searchsorted([300, 310], np.arange(1024), "right")])
    inputs = spec.inputs((1, 1024, 2, 1, 128)) | {"segment_ids": ids, "local_window_size": window}
    check(spec, inputs, split(key_exchange=exchange), implementation="interpret", config=spec.small_config)


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["gather", "ring"])
def test_a_model_that_keeps_the_balanced_order(exchange):
    inputs, order = operands() | EVERYTHING, pk.sharding.balanced_order(T, 4)

    def balanced(query, key, value, bias, mask, segment_ids, **rest):
        tokens = [x[:, order] for x in (query, key, value)]
        scores = [x[..., order, :][..., order] for x in (bias, mask)]
        with pk.sharding.axes(sequence_axis=("a", "b"), sequence_order="balanced", key_exchange=exchange):
            results = pk.attention(*tokens, *scores, segment_ids=segment_ids[:, order], **rest)
        return jax.tree.map(lambda x: x[:, np.argsort(order)], results)

    expected = step(pk.attention, inputs)
    with jax.set_mesh(mesh()):
        assert_close(step(balanced, inputs), expected)
        moved = {x.size for _, x in collectives(*calls.bind(balanced, inputs))}
    assert moved == {inputs["key"].size // (4 if exchange == "ring" else 1)}  # Keys and values, and no query.


def test_the_balanced_order():
    assert pk.sharding.balanced_order(12, 3).tolist() == [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]
    with pytest.raises(ValueError, match="length: expected a multiple of 6"):
        pk.sharding.balanced_order(9, 3)
    with pytest.raises(ValueError, match="sequence_axis: expected the axes"):
        pk.sharding.attention(**operands(), mesh=mesh(), batch_axis="a", sequence_order="balanced")
    with pk.sharding.axes(sequence_axis=("a", "b"), sequence_order="balanced"):
        with pytest.raises(ValueError, match="sequence_order: 'balanced' expects a mesh"):
            pk.attention(**operands())
        with jax.set_mesh(mesh()), pytest.raises(ValueError, match=r"multiples of 8; got \(12, 12\)"):
            pk.attention(**operands(12, 12))
        with jax.set_mesh(mesh()), pytest.raises(ValueError, match="no shard_map has taken over, got 'a'"):
            jax.shard_map(pk.attention, in_specs=jax.P(), out_specs=jax.P())(*operands().values())


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "exchange"), [(16, "gather"), (16, "ring"), (3, "auto")])
def test_a_huge_bias_a_traced_scale_and_nan_in_the_padding(queries, exchange):
    inputs = operands(queries, 16) | {"sinks": np.full(4, -2e9, np.float32), "scale": np.array(0.3, np.float32)}
    inputs |= {
        "bias": np.float32(np.arange(queries)[:, None] < 1) * np.full(16, -1e9, np.float32),
        "is_causal": True,
        "q_offset": 2,
    }
    inputs |= {"query_seq_lengths": np.int32([queries - 1, 2]), "key_value_seq_lengths": np.int32([9, 9])}
    cotangent = normal(2, queries, 4, 8)
    for x in (inputs["query"], cotangent):
        x[0, -1:] = x[1, 2:] = np.nan
    inputs["key"][:, 9:] = inputs["value"][:, 9:] = np.nan
    bound = (calls.bind(op, inputs) for op in (split(key_exchange=exchange), pk.attention))
    assert_close(*(jax.jit(call.with_gradients)(arrays, cotangent) for call, arrays in bound))


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["gather", "ring"])
def test_the_derivative_in_loss_weights(exchange):
    inputs = operands(16, 16) | {"is_causal": True, "sinks": normal(4), "bias": normal(16, 16)}

    def slopes(op):
        call, arrays = calls.bind(op, inputs)

        def slope(w):
            return sum(jnp.sin(x).sum() for x in call.with_gradients(arrays, w)[1].values())

        return jax.jit(jax.grad(slope))(inputs["query"])

    assert_close(slopes(split(key_exchange=exchange)), slopes(pk.attention))


def long_context(*spec, length=32768):
    return shaped((1, length, 8, 128), *spec), shaped((1, length, 2, 128), *spec), shaped((1, length, 2, 128), *spec)


def training(**options):
    return jax.value_and_grad(lambda *args: pk.attention(*args, is_causal=True, **options).sum(), (0, 1, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "exchange", "window"), [(4, "auto", None), (8, "auto", None), (8, "ring", None), (8, "auto", 4096)]
)
def test_the_busiest_device_does_little_more_than_its_share(devices, exchange, window):
    for function in (
        functools.partial(pk.attention, is_causal=True, local_window_size=window),
        training(local_window_size=window),
    ):
        with pod("v6e", EXPLICIT, context=1):
            alone = pk.estimate(function, *long_context())
        with pod("v6e", EXPLICIT, context=devices), pk.sharding.axes(key_exchange=exchange):
            busiest = pk.estimate(function, *long_context(None, "context"))
        assert 1 <= busiest.matmul_flops / (alone.matmul_flops / devices) <= 1.15


@pytest.mark.slow
@every_tpu
def test_keys_that_would_fill_the_memory_go_round_a_ring(on):
    with pod(on, EXPLICIT, context=64):
        short, long = long_context(None, "context"), long_context(None, "context", length=2**23)
        assert "all_gather" in dict(collectives(training(), *short))
        assert "all_gather" not in dict(collectives(training(), *long))
    with pod(on, EXPLICIT, context=4), pk.sharding.axes(key_exchange="ring"), jax.enable_x64():
        assert pk.preflight(training(), *long_context(None, "context"), on=on).findings == []


@pytest.mark.slow
@pytest.mark.parametrize("queries", [512, 1])
def test_an_invariant_call_keeps_its_bits_over_a_split_sequence(queries):
    query, key, value = normal(3, 1, 512, 1, 8)
    options = {"is_causal": True, "invariant": True, "local_window_size": 100}
    expected = pk.attention(query, key, value, **options)[:, -queries:]
    with jax.set_mesh(mesh(a=4)), pk.sharding.axes(sequence_axis="a"):
        got = pk.attention(query[:, -queries:], key, value, q_offset=512 - queries, **options)
    np.testing.assert_array_equal(got, expected)
