"""What only a card can show: real sizes, real TF32, cuDNN and CUDA graphs. The interpreter rehearses what it can."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.ops.grouped.spec import TF32
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.testing import verdicts
from tests.gpu import graphs
from tests.helpers import MOSAIC_GPU_OPS, check

pytestmark = pytest.mark.gpu
REAL_SIZES = [
    *((name, (1024, 50257), "float32") for name in MOSAIC_GPU_OPS[:3]),
    *((name, (256, 262144), "bfloat16") for name in MOSAIC_GPU_OPS[:3]),
    ("grouped_dense", (32768, 2048, 1024, 64), "bfloat16"),
    ("grouped_dense", (32768, 1024, 512, 256), "float32"),
    ("grouped_dense", (64, 2048, 1024, 32), "bfloat16"),
    ("moe", (1024, 2048, 1024, 16, 4), "bfloat16"),
    ("matmul", (4096, 14336, 4096), "bfloat16"),
    ("matmul", (8192, 4096, 256), "float32"),
]


@pytest.fixture
def card(on_device):
    if not on_device:
        pytest.skip("needs a GPU")


@pytest.mark.parametrize(("name", "shape", "dtype"), REAL_SIZES, ids=str)
def test_real_sizes_and_the_same_bits_every_time(card, name, shape, dtype):
    """A missing wait shows as a result that moves."""
    found = check(KERNELS[name], KERNELS[name].inputs(shape, dtype), implementation="gpu")
    first = jax.tree.leaves(found.rerun())
    for _ in range(20):
        assert all(map(jnp.array_equal, first, jax.tree.leaves(found.rerun())))


@pytest.mark.parametrize("name", KERNELS)
def test_xla_keeps_float32(card, name):
    check(KERNELS[name], KERNELS[name].inputs(dtype="float32"), implementation="xla")


def test_real_tf32_is_caught(card):
    spec = KERNELS["matmul"]
    assert verdicts.caught(spec, dataclasses.replace(TF32, emulate=None), spec.inputs((1024, 1024, 1024), "float32"))[0]


@pytest.mark.parametrize(
    ("shape", "dtype", "more"),
    [
        ((2, 2048, 8, 2, 128), "bfloat16", {}),
        ((2, 201, 4, 4, 64), "float16", {"is_causal": False}),
        ((2, 1024, 2, 2, 256), "bfloat16", {"local_window_size": (100, 0)}),
        (
            (2, 300, 2, 1, 64),
            "bfloat16",
            {"query_seq_lengths": np.int32([300, 150]), "key_value_seq_lengths": np.int32([0, 131])},
        ),
    ],
    ids=["causal", "float16 and an odd length", "window", "NaN in padding"],
)
def test_cudnn(card, shape, dtype, more):
    spec = KERNELS["attention"]
    inputs = spec.inputs(shape, dtype) | more
    if "query_seq_lengths" in more:
        inputs |= {name: inputs[name].at[1, 150:].set(np.nan) for name in spec.operands}
    assert jax.device_count() > 1 or verdicts.gpu_kernel(spec.function, inputs) == "cuDNN"
    check(spec, inputs, implementation="gpu")


@pytest.mark.parametrize("policy", [pk.BF16.with_output(jnp.float32), pk.FP32], ids=repr)
def test_a_replayed_graph_gives_each_row_its_own_bits(on_device, tmp_path, policy):
    rows, depth, width = (4096, 2048, 1024) if on_device else (140, 70, 8)
    inputs = KERNELS["grouped_dense"].inputs((rows, depth, width, 3), "float32")
    x, kernel, rng = inputs["x"], inputs["kernel"], np.random.default_rng(0)
    options = {"policy": policy, "implementation": "gpu"}
    expected = np.stack([pk.matmul(x, weights, **options) for weights in kernel])
    np.testing.assert_array_equal(pk.matmul(x[-1], kernel[0], **options), expected[0, -1])

    lowered = jax.jit(functools.partial(pk.grouped_dense, **options)).lower(x, kernel, np.zeros(3, np.int32))
    replay = lowered.compile(graphs.options(tmp_path) if on_device else None)
    assert not on_device or graphs.captured(tmp_path)
    for _ in range(30 if on_device else 2):
        order, sizes = rng.permutation(rows), rng.multinomial(rows, rng.dirichlet(np.ones(3))).astype(np.int32)
        np.testing.assert_array_equal(replay(x[order], kernel, sizes), expected[np.repeat(range(3), sizes), order])
