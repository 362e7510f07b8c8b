import operator
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import pallas_kernels as pk
from pallas_kernels import testing
from tests.helpers import every_kernel, training_step

F32, BF16, F16 = (jax.ShapeDtypeStruct((128, 128), dtype) for dtype in ("float32", "bfloat16", "float16"))
POSITIONS = jax.ShapeDtypeStruct((128,), "int32")
ROUNDED = jnp.asarray(np.arange(4096), jnp.bfloat16)
IDS = np.zeros(4096, np.int32)


# These have no line of their own for a finding to point at.
wide, narrow = (operator.methodcaller("astype", dtype) for dtype in (jnp.float32, jnp.bfloat16))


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
    "a Python loop": ("narrow-sum", BF16, lambda x: sum(x[i] for i in range(64))),
    "a Python loop in float32": ("narrow-sum", BF16, lambda x: reduce(lambda t, y: narrow(wide(t) + wide(y)), x[:20])),
    "one element": ("narrow-sum", BF16, lambda x: lax.fori_loop(0, 512, lambda i, t: t.at[i % 2].add(x[0]), x)),
    "one element, unrolled": ("narrow-sum", BF16, lambda x: reduce(lambda t, y: t.at[3].add(y), x[:20], x)),
    "a wide carry": ("narrow-sum", BF16, lambda x: lax.fori_loop(0, 512, lambda _, t: wide(narrow(t) + x), wide(x))),
    "a value's many uses": ("narrow-sum", BF16, jax.grad(lambda x: sum(wide(x).sum() for _ in range(20)))),
    "a step of SGD": ("narrow-state", BF16, lambda w: w - jax.grad(lambda w: jnp.sin(wide(w)).sum())(w)),
    "a small step": ("narrow-state", BF16, lambda w: narrow(wide(w) - 1e-3 * jnp.sign(wide(w)))),
    "a moving average": ("narrow-state", BF16, lambda mean: 0.9 * mean + 0.1 * jnp.tanh(mean)),
    "bf16 frequencies": ("rounded-angle", BF16, lambda x: jnp.cos(jnp.arange(4096)[:, None] * wide(x[0]))),
    "an outer product": ("rounded-angle", F32, lambda x: jnp.sin(jnp.outer(jnp.arange(512), wide(narrow(x[0]))))),
    "a complex rotation": ("rounded-angle", BF16, lambda x: jnp.exp(1j * jnp.arange(4096)[:, None] * wide(x[0]))),
    "positions that came rounded": ("rounded-angle", F32, lambda x: jnp.cos(wide(ROUNDED[:, None]) * x[0])),
    "a bf16 angle": ("rounded-angle", F32, lambda x: jnp.sin(narrow(1000 * x))),
    "bf16 positions": ("rounded-position", F32, lambda x: jnp.cos(wide(narrow(jnp.arange(4096)))[:, None] * x[0])),
    "distances": ("rounded-position", POSITIONS, lambda p: narrow(p)[:, None] - narrow(p)),
    "a router": ("rounded-choice", BF16, lambda x: lax.top_k(jax.nn.sigmoid(wide(x @ x)), 2)),
    "greedy sampling": ("rounded-choice", BF16, lambda x: jnp.argmax(x @ x, -1)),
    "an epsilon": ("lost-constant", F16, lambda x: lax.rsqrt(x * x + 1e-8)),
    "a mask": ("lost-constant", F16, lambda x: jnp.where(x > 0, x, -1e9)),
    "a filled mask": ("lost-constant", F16, lambda x: jnp.full(3, -1e9, x.dtype)),
    "float32's lowest": ("lost-constant", F32, lambda x: narrow(jnp.where(x > 0, 0, jnp.finfo(x.dtype).min))),
    "a decay": ("lost-constant", BF16, lambda x: x * 0.999),
    "a float32 epsilon": ("lost-constant", F32, lambda x: x + 1e-50),
    "master weights": ("six-pass", BF16, lambda x: pk.matmul(x, jnp.sin(wide(x)))),
    "float32 after rotation": ("six-pass", BF16, lambda x: pk.attention(jnp.sin(wide(x)), x, x)),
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
    "an unrolled residual stream": (BF16, lambda x: reduce(lambda y, _: y + jnp.tanh(y @ x), range(40), x)),
    "a scanned stream with biases": (BF16, lambda x: lax.scan(lambda y, b: (y + jnp.tanh(y @ x) + b, None), x, x)),
    "a mask of integers": (POSITIONS, lambda mask: jnp.where(narrow(mask) > 0, 1 - narrow(mask), 0)),
    "eight experts": (BF16, lambda x: sum(x[i] for i in range(8))),
    "a row in each turn": (BF16, lambda x: lax.fori_loop(0, 128, lambda i, t: t.at[i].add(x[0]), x)),
    "a row each, unrolled": (BF16, lambda x: reduce(lambda t, i: t.at[i].add(x[0]), range(20), x)),
    "a residual block's gradient": (BF16, lambda x: jax.vjp(lambda y: y + jnp.tanh(y), x)[1](x)),
    "float32 angles": (BF16, lambda x: x * narrow(jnp.cos(jnp.arange(4096, 4224)[:, None] * 0.5 ** jnp.arange(128)))),
    "a small angle": (BF16, lambda x: jnp.sin(x @ x)),
    "few positions": (BF16, lambda x: narrow(jnp.arange(128))[:, None] - narrow(jnp.arange(128))),
    "a float32 router": (BF16, lambda x: lax.top_k(dot(x @ x, x), 2)),
    "a relu": (BF16, lambda x: jnp.where(x @ x > 0, x, 0)),
    "constants that fit": (BF16, lambda x: jnp.where(x > 0, 0.1 * x + 1e-8, -1e9)),
    "a chosen policy": (BF16, lambda x: pk.matmul(x, jnp.sin(wide(x)), policy=pk.FP32)),
    "a float32 bias": (BF16, lambda x: pk.matmul(x, x, bias=jnp.sin(wide(x[0])))),
    "logits that came as bf16": (BF16, lambda x: jax.nn.softmax(wide(x))),
}


@pytest.mark.parametrize("name", CLEAN)
def test_clean_code(name):
    x, function = CLEAN[name]
    assert pk.audit(function, x).findings == []


def test_a_finding_can_be_accepted_in_place():
    def loss(x):
        with pk.accept("rounded-dot"):
            y = jax.jit(jnp.dot)(x, x)
        return (y @ x).sum()

    report = pk.audit(jax.value_and_grad(loss), F32)
    first = loss.__code__.co_firstlineno
    assert [x.line - first for x in (*report.accepted, *report.findings)] == [2, 3]
    with pytest.raises(AssertionError, match=r"test_audit.py:\d+: \[rounded-dot\]"):
        testing.assert_clean(loss, F32)
    assert not pk.audit(pk.accept("narrow-sum")(loss), F32).ok
    assert len(testing.assert_clean(pk.accept("narrow-sum", "rounded-dot")(loss), F32).accepted) == 2
    with pytest.raises(ValueError, match=r"kind: expected one of .*got 'dot'"), pk.accept("dot"):
        pass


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
