import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import pallas_kernels as pk
from tests.helpers import every_kernel, training_step

F32, BF16 = (jax.ShapeDtypeStruct((128, 128), dtype) for dtype in ("float32", "bfloat16"))
IDS = np.zeros(4096, np.int32)


def wide(x):
    return x.astype(jnp.float32)


def dot(a, b):
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def accumulate_in_a_kernel(x):
    def kernel(x_ref, out_ref):
        out_ref[...] += x_ref[...]

    return pl.pallas_call(kernel, x, grid=(4,))(x)


def psum(x):
    mesh = jax.sharding.AbstractMesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(lambda x: lax.psum(x, "x"), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())(x)


FAULTS = {
    "f32 dot": ("rounded-dot", F32, lambda x: x @ x),
    "one f32 operand": ("rounded-dot", BF16, lambda x: jnp.sin(wide(x)) @ wide(x)),
    "convolution": ("rounded-dot", F32, lambda x: lax.conv(x[None], x[None], (1,), "SAME")),
    "dot in a loop": ("rounded-dot", F32, lambda x: lax.while_loop(lambda y: y[0, 0] > 0, lambda y: y @ x, x)),
    "indexed bias": ("narrow-sum", BF16, jax.grad(lambda bias: wide(bias[IDS]).sum())),
    "broadcast bias": ("narrow-sum", BF16, jax.grad(lambda bias: wide(bias + jnp.ones((9, 1, 1), bias.dtype)).sum())),
    "cumsum": ("narrow-sum", BF16, lambda x: lax.cumsum(x)),
    "carry": ("narrow-sum", BF16, lambda x: lax.scan(lambda total, row: (total + row, None), x[0], x)),
    "carry cast back": (
        "narrow-sum",
        BF16,
        lambda x: lax.fori_loop(0, 9, lambda i, t: (wide(t) + i).astype(t.dtype), x),
    ),
    "bf16 logits": ("rounded-logits", BF16, lambda x: jax.nn.softmax(wide(x @ x) / 8)),
    "cast logits": ("rounded-logits", F32, lambda x: jax.nn.logsumexp(wide(x.astype(jnp.bfloat16)))),
    "into our kernel": ("rounded-logits", BF16, lambda x: pk.jsd(x @ x, x)),
    "running mean": ("narrow-sum", BF16, lambda x: lax.scan(lambda mean, row: ((mean + row) / 2, None), x[0], x)),
    "shared scores": ("rounded-logits", BF16, lambda x: jax.nn.softmax(wide(x @ x)[None] + jnp.ones((4, 128, 128)))),
    "callback": ("unseen", F32, lambda x: jax.pure_callback(np.negative, x, x)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_finds_the_fault_and_its_line(name):
    kind, x, function = FAULTS[name]
    (finding,) = pk.audit(function, x).findings
    assert (finding.kind, finding.file) == (kind, __file__)
    assert finding.line == getattr(function, "__wrapped__", function).__code__.co_firstlineno
    assert finding.fix in str(finding)


@pytest.mark.parametrize("function", [accumulate_in_a_kernel, psum])
def test_sums_in_a_kernel_and_across_devices(function):
    assert [finding.kind for finding in pk.audit(function, BF16).findings] == ["narrow-sum"]
    assert pk.audit(function, F32).ok


CLEAN = {
    "pinned": (F32, lambda x: jnp.dot(x, x, precision="highest")),
    "a chosen algorithm": (F32, lambda x: jnp.dot(x, x, precision="BF16_BF16_F32")),
    "bf16 dot": (BF16, lambda x: x @ x),
    "widened operands": (BF16, lambda x: wide(x).T @ jax.nn.one_hot(IDS[:128], 4)),
    "jnp.sum widens": (BF16, jnp.sum),
    "a recurrence": (BF16, lambda x: lax.fori_loop(0, 9, lambda _, y: y + jnp.tanh(y), x)),
    "f32 logits": (BF16, lambda x: jax.nn.softmax(dot(x @ x, x) + x[0] * x[1])),
    "a bf16 mask": (F32, lambda x: jax.nn.softmax(x + jnp.where(x > 0, 0, -1e9).astype(jnp.bfloat16))),
    "logits that came as bf16": (BF16, lambda x: jax.nn.softmax(wide(x))),
}


@pytest.mark.parametrize("name", CLEAN)
def test_clean_code(name):
    x, function = CLEAN[name]
    assert pk.audit(function, x).findings == []


def test_the_chip_matters():
    def high(x):
        return jnp.dot(x, x, precision="high")

    assert pk.audit(high, F32, on="v5e").ok and "TF32" in str(pk.audit(high, F32, on="h100"))


@every_kernel
@pytest.mark.parametrize("implementation", ["tpu", "xla"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_our_kernels_are_clean(spec, implementation, dtype):
    inputs = spec.abstract_inputs(dtype=dtype)
    assert pk.audit(*training_step(spec, inputs, implementation=implementation)).findings == []
