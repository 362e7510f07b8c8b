"""Calls of attention and their tiles. Each is there for the boundaries in its name."""

import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_kernels.ops.registry import KERNELS

SPEC = KERNELS["attention"]
RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(jnp.dtype(dtype))


def qkv(batch, queries, keys, heads, kv_heads, size, value_size=None, dtype="float32"):
    shapes = (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size or size)
    return {name: normal(batch, *shape, dtype=dtype) for name, shape in zip(SPEC.operands, shapes, strict=True)}


def tiles(heads, span=1024):
    return pk.AttentionConfig(heads, 256, 256, 128, 128, span)


PACKED = np.int32([[1] * 150 + [2] * 130 + [3] * 100 + [0] * 20, [7, 8] * 50 + [9] * 200 + [7] * 100])
GAPS = np.broadcast_to((np.arange(520) < 128) | (np.arange(520) >= 384), (2, 2, 260, 520)).copy()
GAPS[1, 1, 200:, 300:] = True
GAPS[0, :, :128, 128:] = False
CASES = {
    "packed and scattered segments, causal, two spans, size 64": (
        qkv(2, 400, 400, 2, 2, 64) | {"segment_ids": PACKED, "is_causal": True},
        tiles(2, span=256),
    ),
    "everything at once, sizes 192 and 80": (
        qkv(2, 200, 330, 4, 2, 192, 80)
        | {
            "bias": normal(2, 4, 200, 330),
            "mask": RNG.random((2, 1, 200, 330)) < 0.8,
            "scale": 0.2,
            "q_offset": np.int32([130, -20]),
            "local_window_size": (150, 7),
            "segment_ids": (PACKED[:, 100:300], PACKED[:, :330]),
            "query_seq_lengths": np.int32([200, 170]),
            "key_value_seq_lengths": np.int32([301, 330]),
            "logits_soft_cap": 5.0,
            "sinks": normal(4),
            "return_residual": True,
        },
        tiles(4),
    ),
    "decoding against a long cache, sizes 128 and 256": (
        qkv(3, 1, 4092, 4, 2, 128, 256, "bfloat16")
        | {"is_causal": True, "q_offset": np.int32([0, 4091, 1500]), "sinks": normal(4), "bias": normal(3, 1, 1, 4092)},
        None,
    ),
    "512 queries, 2048 keys, a traced scale, a bias per head and key, no batch axis": (
        {name: x[0] for name, x in qkv(1, 512, 2048, 2, 1, 8).items()}
        | {"scale": np.float32(-0.3), "bias": normal(2, 1, 2048)},
        None,
    ),
    "two spans that the examples see with different numbers of queries, and sinks with no bias or cap": (
        qkv(2, 520, 300, 1, 1, 8) | {"query_seq_lengths": np.int32([520, 100]), "sinks": normal(1)},
        tiles(1, span=256),
    ),
    "pairs of heads of 64, with fewer in a block than share a pair of key heads": (
        qkv(1, 200, 300, 8, 2, 64, dtype="bfloat16") | {"is_causal": True, "q_offset": 100},
        tiles(2, span=256),
    ),
    "a mask with a whole tile hidden between others, and one head that sees more": (
        qkv(2, 260, 520, 2, 1, 8) | {"mask": GAPS},
        tiles(1),
    ),
    "invariant, with everything that is then padded": (
        qkv(2, 130, 260, 2, 1, 8)
        | {"invariant": True, "bias": normal(130, 260), "mask": GAPS[..., :130, :260], "sinks": normal(2)}
        | {"segment_ids": (PACKED[:, :130], PACKED[:, :260]), "return_residual": True},
        None,
    ),
    "one key, with segments": (
        qkv(2, 3, 1, 2, 2, 8) | {"segment_ids": (np.int32([[0, 1, 0], [2, 2, 1]]), np.int32([[0], [1]]))},
        None,
    ),
    "length 1": (qkv(1, 1, 1, 1, 1, 128) | {"is_causal": True}, None),
}
EVERY_OPTION = SPEC, CASES["everything at once, sizes 192 and 80"][0]
