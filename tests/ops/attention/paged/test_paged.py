"""Paged attention against `attention`'s reference, and against mistakes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.core import chips
from pallas_kernels.ops.attention import reference
from pallas_kernels.ops.attention.paged import tpu
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import check, without_gpu
from tests.ops.attention.cases import normal, qkv

SPEC = KERNELS["paged_attention"]
SMALL = pk.AttentionConfig(4, 128, 256, 128, 128, 256)


def filled(cache, value):
    return jax.tree.map(lambda x: x if x.dtype == jnp.int8 else jnp.full_like(x, value), cache)


def tokens(arrays, start, stop):
    return {name: x[:, start:stop] for name, x in arrays.items()}


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize("length", [3, 70], ids=["decoding", "prefill"])
def test_every_option_with_sequences_that_differ(length, implementation):
    inputs = SPEC.inputs((4, length, 400, 6, 3 if length == 3 else 2, 80), "float32") | {
        "start": np.int32([0, 130, 255, 320]),
        "query_seq_lengths": np.int32([length, 0, 2, length - 1]),
        "local_window_size": 140,
        "logits_soft_cap": 4.0,
        "sinks": normal(6),
        "scale": np.float32(0.2),
    }
    check(SPEC, inputs, implementation=implementation, config=SMALL)


@pytest.mark.slow
@pytest.mark.structure
@pytest.mark.parametrize("shape", [(4, 1, 300, 4, 2, 128), (1, 140, 300, 4, 2, 16)], ids=["decoding", "prefill"])
def test_two_cores_in_the_strict_interpreter(shape):
    with chips.targeting("v5p"), testing.strict_interpreter():
        check(SPEC, SPEC.inputs(shape), implementation="tpu", config=SMALL)


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize(
    ("dtype", "page_size", "error"),
    [("bfloat16", 16, 0), ("bfloat16", 5, 0), ("bfloat16", 384, 0), ("int8", 32, 0.007), ("float8_e4m3fn", 8, 0.03)],
)
def test_prefill_then_decode_with_nan_in_all_that_is_not_seen(dtype, page_size, error, implementation):
    arrays = qkv(2, 151, 151, 4, 2, 64, dtype="bfloat16")
    entries = 400 // page_size + 1
    table = np.arange(2 * entries, dtype=np.int32)[::-1].reshape(2, entries).copy()
    cache = filled(pk.KVCache.zeros(2 * entries, page_size, 2, 64, dtype), np.nan)
    options = {"local_window_size": 40, "implementation": implementation, "policy": pk.BF16.with_output(jnp.float32)}
    first, cache = pk.paged_attention(**tokens(arrays, 0, 150), cache=cache, page_table=table, start=[0, 0], **options)
    keys, values = (x[:, :150] for x in cache.read(table))

    freed = table[:, : 110 // page_size].ravel()
    cache = jax.tree.map(lambda x, nan: x.at[freed].set(nan[freed]), cache, filled(cache, np.nan))
    in_use = table.copy()
    in_use[:, : 110 // page_size] = in_use[:, 150 // page_size + 1 :] = -1
    last, cache = pk.paged_attention(
        **tokens(arrays, 150, 151), cache=cache, page_table=in_use, start=[150, 150], **options
    )

    keys, values = (
        np.concatenate([a, b[:, 150:151]], 1) for a, b in zip((keys, values), cache.read(table), strict=True)
    )
    exact = np.float32(arrays["value"])
    assert error / 2 <= np.linalg.norm(values - exact) / np.linalg.norm(exact) <= error
    expected = reference.attention(
        jnp.float32(arrays["query"]), *map(jnp.asarray, (keys, values)), is_causal=True, local_window_size=40
    )
    got = np.concatenate([first, last], 1)
    assert np.linalg.norm(got - expected) <= 2**-8 * np.linalg.norm(expected)  # A product's operands are bfloat16.


@pytest.mark.slow
@without_gpu
@pytest.mark.parametrize(
    ("dtype", "more"),
    [("bfloat16", {}), ("float32", {"logits_soft_cap": 3.0, "local_window_size": 270, "sinks": normal(4)})],
)
def test_the_same_bits_as_training_however_the_sequence_is_cut(dtype, more, implementation):
    arrays = qkv(2, 540, 540, 4, 2, 64, dtype=dtype)
    policy = (pk.BF16 if dtype == "bfloat16" else pk.FP32).with_output(jnp.float32)
    options = {"invariant": True, "implementation": implementation, "policy": policy, **more}
    train = functools.partial(pk.attention, is_causal=True, **options)
    whole, _ = jax.vjp(lambda arrays: train(**arrays), arrays)
    np.testing.assert_array_equal(train(**tokens(arrays, 0, 300)), whole[:, :300])
    one_query = arrays | {"query": arrays["query"][:, 400:401]}
    np.testing.assert_array_equal(train(**one_query, q_offset=400), whole[:, 400:401])

    for page_size, entries, examples, cuts in ((16, 34, 2, (0, 255, 510, 511, 512, 513)), (128, 9, 1, (0, 540))):
        cache = filled(pk.KVCache.zeros(2 * entries, page_size, 2, 64, dtype), np.nan)
        table = np.arange(examples * entries).reshape(examples, entries)
        for start, stop in itertools.pairwise(cuts):
            new = {name: x[:examples, start:stop] for name, x in arrays.items()}
            out, cache = pk.paged_attention(**new, cache=cache, page_table=table, start=[start] * examples, **options)
            np.testing.assert_array_equal(out, whole[:examples, start:stop])


def test_a_shared_prefix_and_one_compilation_as_lengths_grow():
    arrays = jax.tree.map(lambda x: np.concatenate([x[:1, :16].repeat(2, 0), x[:, 16:]], 1), qkv(2, 24, 24, 2, 1, 8))
    table, cache = np.int32([[3, 0], [3, 1]]), pk.KVCache.zeros(4, 16, 1, 8, jnp.float32)
    _, cache = pk.paged_attention(
        **tokens(arrays, 0, 16), cache=cache, page_table=table, start=[0, 0], query_seq_lengths=[16, 0]
    )
    step, expected = jax.jit(pk.paged_attention, donate_argnames="cache"), pk.attention(**arrays, is_causal=True)
    for i in range(16, 24):
        old = cache
        out, cache = step(**tokens(arrays, i, i + 1), cache=cache, page_table=table, start=np.int32([i, i]))
        np.testing.assert_allclose(out, expected[:, i : i + 1], atol=1e-6)
    assert step._cache_size() <= 2 and old.pages.is_deleted()


MISTAKES = {
    "start: expected tokens within 2 pages of 16, got 2 from 31 on in sequence 1": ([[0, 1], [2, 3]], [5, 31]),
    "start: .*from -1 on": ([[0, 1], [2, 3]], [5, -1]),
    r"page_table: expected 0 to 3 for each page in use, got 4 at \[1, 1\]": ([[0, 1], [2, 4]], [5, 15]),
    r"page_table: .*got -4 at \[1, 0\]": ([[0, 1], [-4, 3]], [5, 20]),
}


@without_gpu
def test_a_mistake_raises_or_spoils_only_its_own_output(implementation):
    inputs = qkv(2, 2, 2, 2, 1, 8) | {"cache": filled(pk.KVCache.zeros(4, 16, 1, 8, jnp.float32), 1)}
    op = functools.partial(pk.paged_attention, **inputs, implementation=implementation)
    traced = jax.jit(lambda table, start, lengths: op(page_table=table, start=start, query_seq_lengths=lengths))
    alone, cache = traced(*map(np.int32, ([[0, 1], [2, 3]], [5, 0], [2, 0])))
    for message, (table, start) in MISTAKES.items():
        with pytest.raises(ValueError, match=message):
            op(page_table=table, start=start)
        out, after = traced(*map(np.int32, (table, start, [2, 2])))
        assert np.isnan(out[1]).all() and np.array_equal(out[0], alone[0]) and np.array_equal(after.pages, cache.pages)


@without_gpu
def test_two_writers_of_one_page_raise_or_get_nan_and_write_nothing(implementation):
    inputs = qkv(3, 2, 2, 2, 1, 8) | {"cache": filled(pk.KVCache.zeros(4, 16, 1, 8, jnp.float32), 1)}
    op = functools.partial(pk.paged_attention, **inputs, implementation=implementation)
    traced = jax.jit(lambda table, start, lengths: op(page_table=table, start=start, query_seq_lengths=lengths))
    table = np.int32([[0, 1], [2, 3], [0, 1]])
    alone, cache = traced(table, *map(np.int32, ([0, 5, 0], [0, 2, 0])))
    for start in ([5, 5, 5], [15, 5, 20]):  # In the same slots; and after one of them has crossed into the next page.
        with pytest.raises(ValueError, match=r"page_table: expected one writer for each page, .* sequences 0 and 2"):
            op(page_table=table, start=start)
        out, after = traced(table, *map(np.int32, (start, [2, 2, 2])))
        assert np.isnan(out[::2]).all() and np.array_equal(out[1], alone[1])
        np.testing.assert_array_equal(after.pages, cache.pages)

    # One fills a page as the other reads it; one is idle; padding alone would cross into the next page.
    for start, lengths in (([14, 5, 16], [2, 2, 2]), ([5, 5, 5], [2, 2, 0]), ([15, 5, 20], [1, 2, 2])):
        assert np.isfinite(traced(table, *map(np.int32, (start, lengths)))[0]).all()
        jax.eval_shape(functools.partial(op, page_table=table, start=start, query_seq_lengths=lengths))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache": np.zeros((4, 2, 16, 128))}, "cache: expected a pk.KVCache, got ndarray"),
        ({"query": normal(3, 5, 3, 64)}, "query: .*a multiple of the cache's 2 heads"),
        ({"key": normal(3, 4, 2, 64)}, r"key: expected shape \(3, 5, 2, 64\)"),
        ({"page_table": np.zeros((2, 4), int)}, r"page_table: expected shape \[3, "),
        ({"start": 0}, r"start: expected shape \(3,\)"),
        ({"query_seq_lengths": [1, 6, 1]}, "query_seq_lengths: .*0 to 5"),
        ({"policy": pk.INT8}, "policy: paged_attention expects one of"),
    ],
)
def test_bad_argument(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.paged_attention(**SPEC.inputs() | change)


def test_invariance_takes_no_traced_scale():
    with pytest.raises(TypeError, match="scale: expected a static number with invariant=True"):
        jax.jit(lambda scale: pk.paged_attention(**SPEC.inputs(), scale=scale, invariant=True))(0.1)


def test_reading_a_page_that_does_not_exist():
    keys, _ = pk.KVCache.zeros(2, 1, 1, 1).read([[1, 2, -1]])
    np.testing.assert_array_equal(keys.ravel(), [0, np.nan, np.nan])


def test_it_says_that_it_has_no_gradient():
    inputs = SPEC.inputs(dtype="float32")
    with pytest.raises(NotImplementedError, match="paged_attention has no gradient"):
        jax.eval_shape(
            jax.grad(lambda query: pk.paged_attention(**inputs | {"query": query})[0].sum()), inputs["query"]
        )


def test_an_8_bit_cache_declares_its_policy():
    cache = pk.KVCache.zeros(30, 32, 2, 64, jnp.int8)
    op = functools.partial(pk.paged_attention, **SPEC.inputs(dtype="float32") | {"cache": cache})
    assert cache.policy == pk.INT8 and jax.eval_shape(lambda: op(policy=pk.INT8))[0].dtype == jnp.bfloat16
    with pytest.raises(TypeError, match=r"dtype: expected float32, .* got int32"):
        pk.KVCache.zeros(1, 1, 1, 1, jnp.int32)


@pytest.mark.slow
def test_sequences_take_turns_if_their_tables_do_not_fit(monkeypatch):
    monkeypatch.setattr(tpu, "MOST_TABLE_ENTRIES", 10)
    check(SPEC, SPEC.inputs((3, 1, 70, 2, 1, 8)), implementation="interpret", config=SMALL)
