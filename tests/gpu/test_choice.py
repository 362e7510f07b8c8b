"""What runs a call on a machine with a GPU. These run on a CPU, with a stand-in for the card."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
import tpu_bridge
from pallas_kernels.core import backend, chips
from pallas_kernels.ops.attention import gpu_cudnn
from pallas_kernels.ops.attention.masks import Window
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.testing import verdicts
from tests.helpers import MOSAIC_GPU_OPS, check, equations, training_step

A100, T4, B200 = chips.Card("A100", (8, 0), 108), chips.Card("T4", (7, 5), 40), chips.Card("B200", (10, 0), 148)
ATTENTION = KERNELS["attention"]
SHAPE = (2, 40, 4, 2, 16)
PLAIN = gpu_cudnn.Request((jnp.bfloat16,) * 3, None, queries=512, keys=512, head_size=128, value_size=128)
recent = pytest.mark.skipif(jax.__version_info__ < backend.GPU_JAX, reason="this JAX has no 'gpu'")


@pytest.fixture
def h100(monkeypatch):
    """JAX's own cuDNN code can then be traced."""
    from jax._src.cudnn import fused_attention_stablehlo as library

    monkeypatch.setattr(chips, "card", lambda: chips.H100)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(library, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(library, "is_cuda_compute_capability_equal", lambda text: text == "9.0")


@pytest.mark.parametrize(
    ("change", "card", "obstacle"),
    [
        ({}, chips.H100, None),
        ({"dtypes": (jnp.float16,) * 3, "window": Window(100, 0)}, A100, None),
        ({"dtypes": (jnp.float32,) * 3, "policy": pk.BF16}, B200, None),
        (
            {"head_size": 256, "value_size": 256, "queries": 3, "keys": 77, "given": {"key_value_seq_lengths"}},
            chips.H100,
            None,
        ),
        ({"dtypes": (jnp.float32,) * 3}, chips.H100, "got float32"),
        ({"dtypes": (jnp.float16, jnp.bfloat16, jnp.bfloat16)}, chips.H100, "got float16, bfloat16"),
        ({"dtypes": (jnp.float16,) * 3, "policy": pk.FP32.with_output(jnp.float16)}, chips.H100, "got FP32"),
        ({"policy": pk.BF16.with_output(jnp.float32)}, chips.H100, "its own output"),
        ({}, None, "found none"),
        ({}, T4, "found T4"),
        ({"head_size": 256, "value_size": 256}, A100, "at most 128"),
        ({"head_size": 192, "value_size": 128}, chips.H100, "got 192 and 128"),
        ({"head_size": 20, "value_size": 20}, chips.H100, "multiple of 8"),
        ({"queries": 1}, chips.H100, "two queries"),
        ({"scale": -1.0}, chips.H100, "positive scale"),
        ({"window": Window(5, 5)}, chips.H100, "only causal"),
        ({"window": Window(None, 0), "queries": 8}, chips.H100, "as many queries"),
        ({"window": Window(5, 0), "given": {"key_value_seq_lengths"}}, chips.H100, "sees no key"),
    ],
)
def test_what_cudnn_can_serve(change, card, obstacle):
    found = gpu_cudnn.obstacle(PLAIN._replace(**change), card)
    assert found is None if obstacle is None else obstacle in found


@recent
@pytest.mark.parametrize(
    "more",
    [
        {"bias": np.zeros((40, 40), np.float32)},
        {"mask": np.ones((40, 40), bool)},
        {"q_offset": 3},
        {"segment_ids": np.zeros(40, np.int32)},
        {"logits_soft_cap": 30.0},
        {"sinks": np.zeros(4, np.float32)},
        {"return_residual": True},
    ],
    ids=lambda more: next(iter(more)),
)
def test_an_argument_that_cudnn_would_lose(h100, more):
    inputs = ATTENTION.abstract_inputs(SHAPE) | more
    assert verdicts.gpu_kernel(pk.attention, inputs) is None
    with pytest.raises(ValueError, match=f"implementation: 'gpu' cannot take {next(iter(more))}"):
        verdicts.gpu_kernel(pk.attention, inputs, implementation="gpu")


@recent
def test_auto_attention_goes_by_dtype_and_never_by_tf32(h100):
    for dtype, policy, kernel in (
        ("bfloat16", "BF16", "cuDNN"),
        ("float16", "FP16", "cuDNN"),
        ("float32", "FP32", None),
    ):
        inputs = ATTENTION.abstract_inputs(SHAPE, dtype)
        assert verdicts.gpu_kernel(pk.attention, inputs) == kernel
        assert verdicts.promised(ATTENTION, inputs, kernel).name == policy
    inputs = ATTENTION.inputs(SHAPE, "float32")
    check(ATTENTION, inputs, emulate="h100")
    assert not verdicts.compare(ATTENTION, inputs, jax.nn.dot_product_attention, emulate="h100").passed


@recent
def test_auto_leaves_out_cudnn_where_xla_might_split_it_or_run_it_on_a_cpu(h100, monkeypatch):
    assert pk.attention(**ATTENTION.inputs(SHAPE)).shape == (2, 40, 4, 16)
    inputs = ATTENTION.abstract_inputs(SHAPE)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert verdicts.gpu_kernel(functools.partial(pk.attention), inputs) is None
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))), pk.sharding.axes(batch_axis="data"):
            assert verdicts.gpu_kernel(pk.attention, inputs) == "cuDNN"  # On each card's own examples.


@recent
def test_the_tools_say_that_they_cannot_see_a_gpu_kernel():
    kernel, x = functools.partial(pk.matmul, implementation="gpu"), jnp.ones((8, 8))
    assert "Mosaic GPU kernel is not audited" in str(pk.audit(kernel, x, x, on="h100"))
    with pytest.raises(ValueError, match="gpu_interpreter"):
        pk.emulate(kernel, on="h100")(x, x)


@recent
def test_cudnn_traces_under_the_transforms(h100):
    def loss(q, k):
        each = jax.vmap(jax.checkpoint(lambda q, n: pk.attention(q, k, k, key_value_seq_lengths=n)), 1)
        return jax.lax.psum(each(q, jnp.ones((2, 3), int)).astype(jnp.float32).sum(), "devices")

    mesh = jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))
    step = jax.grad(jax.shard_map(loss, mesh=mesh, in_specs=(jax.P("devices"), jax.P()), out_specs=jax.P()), (0, 1))
    found = equations(step, jnp.ones((4, 3, 8, 2, 16), jnp.bfloat16), jnp.ones((2, 8, 2, 16), jnp.bfloat16))
    assert any(eqn.primitive.name.startswith("dot_product_attention_bwd") for eqn in found)
    assert {x.aval.dtype.name for eqn in found if "psum" in eqn.primitive.name for x in eqn.outvars} == {"float32"}


@pytest.mark.slow
@recent
@pytest.mark.parametrize(
    "more",
    [
        {"query_seq_lengths": np.int32([40, 30]), "key_value_seq_lengths": np.int32([0, 30])},
        {"local_window_size": (7, 0), "is_causal": False, "scale": 0.5},
    ],
    ids=["NaN in padding", "window"],
)
def test_what_we_ask_of_cudnn_has_our_meaning(monkeypatch, more):
    """JAX's "xla" attention takes the same arguments and stands in for it. That leaks padding, as cuDNN may."""
    plain = jax.nn.dot_product_attention

    def stand_in(*arrays, **options):
        return plain(*(x.astype(jnp.float32) for x in arrays), **options | {"implementation": "xla"}).astype("bfloat16")

    monkeypatch.setattr(chips, "card", lambda: chips.H100)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    inputs = ATTENTION.inputs((2, 40, 6, 2, 8)) | more
    if "query_seq_lengths" in more:
        inputs |= {name: inputs[name].at[1, 30:].set(np.nan) for name in ATTENTION.operands}
    check(ATTENTION, inputs, implementation="gpu")

    def slopes(implementation):
        step, arrays = training_step(ATTENTION, inputs, implementation=implementation)
        loss = jax.grad(lambda w: sum(x.astype(jnp.float32).sum() for x in step(arrays, w)[1].values()))
        return np.asarray(jax.jit(loss)(jnp.zeros((2, 40, 6, 8))))

    expected = slopes("xla")
    assert np.linalg.norm(slopes("gpu") - expected) < 2**-7 * np.linalg.norm(expected)  # bfloat16's last place.


@recent
def test_the_bridge_shows_what_auto_chose(h100):
    """cuDNN then fails to run on this CPU, which is reported too."""
    run = functools.partial(tpu_bridge.run, "attention", shape=SHAPE, implementation="auto")
    (half,), (full,) = run().results, run(policy="fp32").results
    assert (half["implementation"], half["gpu_kernel"], half["status"]) == ("gpu", "cuDNN", "fail")
    assert (full["implementation"], full["status"]) == ("xla", "pass") and "gpu_kernel" not in full


@recent
@pytest.mark.parametrize("name", MOSAIC_GPU_OPS)
def test_auto_takes_only_a_qualified_kernel(h100, monkeypatch, name):
    spec = KERNELS[name]
    others = tuple(set(MOSAIC_GPU_OPS) - {name})
    for qualified, kernel in (
        ({chips.H100.kind: others, "H200": (name,)}, None),
        ({chips.H100.kind: (name,)}, "Mosaic GPU"),
    ):
        monkeypatch.setattr(backend, "QUALIFIED", qualified)
        assert verdicts.gpu_kernel(functools.partial(spec.function), spec.abstract_inputs()) == kernel


@recent
def test_gpu_raises_where_it_cannot_run(monkeypatch):
    def call(name, **more):
        verdicts.gpu_kernel(KERNELS[name].function, KERNELS[name].abstract_inputs() | more, implementation="gpu")

    for name, more, message in (
        ("distillation_loss", {}, "no kernel for this op"),
        ("matmul", {"policy": pk.INT8}, "no kernel for INT8"),
        ("attention", {}, "NVIDIA GPU; found none"),
    ):
        with pytest.raises(ValueError, match=message):
            call(name, **more)
    with pytest.raises(Exception, match=r"(?i)cpu|interpret"):
        pk.kl_div(jnp.ones((1, 2)), jnp.ones((1, 2)), implementation="gpu")
    monkeypatch.setattr(chips, "platform", lambda: "gpu")
    monkeypatch.setattr(chips, "card", lambda: A100)
    with pytest.raises(ValueError, match=r"needs a Hopper GPU.*this is a A100"):
        call("kl_div")


def test_an_older_jax_says_so(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    monkeypatch.setattr(chips, "card", lambda: chips.H100)
    assert verdicts.gpu_kernel(functools.partial(pk.attention), ATTENTION.abstract_inputs(SHAPE)) is None
    with pytest.raises(ValueError, match=r"'gpu' needs JAX 0\.11\.2 or newer"):
        pk.jsd(jnp.ones(2), jnp.ones(2), implementation="gpu")
