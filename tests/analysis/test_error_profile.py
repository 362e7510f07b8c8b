"""Each function has one planted fault, on the line that is marked `blamed`. The others only pass its error on."""

import inspect
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas as pl

import pallas_kernels as pk

X, W = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
BF16, F32 = jnp.bfloat16, jnp.float32


def exact_dot(a, b):
    return jnp.dot(a, b, precision="highest")


def rounded_dot(x):
    y = x @ W  # blamed
    return 1000 * jnp.tanh(exact_dot(y, W) / 64)


def narrow_cast(x):
    y = x.astype(BF16)  # blamed
    return jnp.sin(y.astype(F32))


def a_larger_error_that_is_masked(x):
    coarse = x.astype(jnp.float8_e4m3fn).astype(F32)
    fine = x.astype(BF16).astype(F32)  # blamed
    return jnp.concatenate([coarse, fine])[64:] + 1e-4 * coarse


def a_shift_that_softmax_removes(x):
    shift = (1000 * x[:, :1]).astype(BF16).astype(F32) / 100
    logits = x.astype(jnp.float16).astype(F32)  # blamed
    return jax.nn.softmax(logits + shift)


def in_a_library(x):
    return jax.nn.softmax(np.asarray(W, BF16))  # blamed


def python_sum(x):
    total = jnp.zeros((), BF16)
    for _ in range(512):
        total += 1  # blamed
    return total


def scanned_sum(x):
    def add(total, term):
        return total + term, total  # blamed

    return lax.scan(add, jnp.zeros((), BF16), jnp.ones(400, BF16), reverse=True)


def variance(x):
    x = 1000 + x / 10
    square = jnp.mean(x * x, axis=0)
    return square - jnp.mean(x, axis=0) ** 2  # blamed


def angles(x):
    frequencies = jnp.abs(x[0]).astype(BF16)  # blamed
    return jnp.cos(jnp.arange(4096)[:, None] * frequencies.astype(F32))


def overflow(x):
    e = jnp.exp(40 * x)  # blamed
    return e / e.sum(1, keepdims=True)


def underflow(x):
    small = (x * 1e-9).astype(jnp.float16)  # blamed
    return small.astype(F32) * 1e9


def lost_epsilon(x):
    return lax.rsqrt(jnp.zeros_like(x, jnp.float16) + 1e-8).astype(F32)  # blamed


def router(x):
    logits = (x + 100).astype(BF16)  # blamed
    choice = jnp.argmax(logits, axis=1)
    return jnp.asarray(W)[choice]


def branch(x):
    one = (1 + jnp.abs(x[0, 0]) * 1e-4).astype(BF16)  # blamed
    return lax.cond(one > 1, jnp.sin, jnp.cos, x)


def loop_length(x):
    limit = (3 + jnp.abs(x[0, 0]) * 1e-3).astype(BF16)  # blamed
    return lax.while_loop(lambda i: i < limit.astype(F32), lambda i: i + 1, 0.0)


def loop_lengths(x):
    limits = (3 + jnp.abs(x[0]) * 1e-3).astype(BF16)  # blamed
    return jax.vmap(lambda limit: lax.while_loop(lambda i: i < limit, lambda i: i + 1, 0.0))(limits.astype(F32))


def backward(x):
    def loss(bias):
        rows = bias[np.zeros(4096, int)]  # blamed
        return rows.astype(F32).sum()

    return jax.grad(jax.checkpoint(loss))(jnp.ones(2, BF16))


def kernel(x):
    def body(x_ref, out_ref):
        y = 2 * x_ref[...]
        out_ref[...] = y @ y.T @ y  # blamed

    block = pl.BlockSpec((32, 64), lambda i: (i, 0))
    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, F32), grid=(2,), in_specs=[block], out_specs=block)(x)


def our_op(x):
    y = pk.matmul(x, W)
    return pk.matmul(y, W, policy=pk.BF16.with_output(F32))  # blamed


def mapped(x):
    @jax.shard_map(mesh=jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2), **SPECS)
    def local(x):
        y = (x + lax.axis_index("a")).astype(BF16)  # blamed
        return lax.psum(lax.ppermute(y, "b", [(0, 1)]).astype(F32), "b")

    return local(x)


def with_a_ref(x):
    total = jax.new_ref(x)
    total[...] += x @ W  # blamed
    return total[...]


SPECS = {"in_specs": jax.P("b", "a"), "out_specs": jax.P(None, "a")}
CAUSES = {
    "rounded-dot": (rounded_dot, kernel, our_op, with_a_ref),
    "narrow-cast": (narrow_cast, a_larger_error_that_is_masked, a_shift_that_softmax_removes, angles, mapped),
    "narrow-sum": (python_sum, scanned_sum, backward),
    "cancellation": (variance,),
    "overflow": (overflow,),
    "underflow": (underflow, lost_epsilon),
    "flipped-choice": (router, branch, loop_length, loop_lengths),
}


def blamed(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if "# blamed" in line)


@pytest.mark.parametrize(
    ("function", "cause"),
    [(f, cause) for cause, own in CAUSES.items() for f in own],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_blames_the_line_that_loses_the_bits(function, cause):
    profile = pk.error_profile(function, X)
    worst = profile.lines[0]
    assert (worst.file, worst.line, worst.cause) == (__file__, blamed(function), cause), profile
    assert worst.share > 0.9 and worst.is_backward == (function is backward) and not jax.config.jax_enable_x64


def test_the_error_is_that_of_emulate_against_numpy():
    exact = 1000 * np.tanh(np.float64(X) @ W @ W / 64)
    error = np.linalg.norm(pk.emulate(rounded_dot, "v5e")(X) - exact) / np.linalg.norm(exact)
    assert pk.error_profile(rounded_dot, X, on="v5e").error == pytest.approx(error, rel=1e-6)
    assert pk.error_profile(python_sum, X).error == 0.5
    exact = np.float64(X)[:32] + np.arange(64) // 32
    error = np.linalg.norm(mapped(X) - exact) / np.linalg.norm(exact)
    assert pk.error_profile(mapped, X).error == pytest.approx(error, rel=1e-6)


def test_two_faults_share_by_their_squares():
    def both(a, b):
        a = a.astype(BF16).astype(F32)
        b = b.astype(BF16).astype(F32)
        return 2 * a + b

    assert [x.share for x in pk.error_profile(both, X, W).lines[:2]] == pytest.approx([0.8, 0.2], abs=0.03)


def test_correct_code_has_only_float32s_own_error():
    def careful(x, key):
        noise = jax.random.normal(key, x.shape) * jax.random.bernoulli(key, 0.5, x.shape)
        scores = jnp.where(np.tri(64, dtype=bool), exact_dot(x + noise, W), -jnp.inf)
        return jax.nn.softmax(scores / 8), jnp.arange(3), pk.attention(x[:, None], x[:, None], x[:, None])

    profile = pk.error_profile(careful, X, jax.random.key(0))
    assert 0 < profile.error < 1e-5 and profile.non_finite is None and profile.outputs[1].error == 0


def test_a_library_function_is_blamed_on_the_line_that_calls_it():
    assert pk.error_profile(in_a_library, X).lines[0].line == blamed(in_a_library)


@pytest.mark.slow
def test_samplers_and_solvers():
    def f(x, key):
        return jax.random.gamma(key, 2.0, (4,)), jax.scipy.sparse.linalg.cg(jnp.eye(64) + exact_dot(x, x.T) / 64, x[0])[
            0
        ]

    assert pk.error_profile(f, X, jax.random.key(0)).error < 1e-4


def test_an_output_that_should_be_zero_is_left_out_but_a_blow_up_is_not():
    def zero(x):
        return x / 3, (x - x.mean()).mean()

    def blow_up(a):
        return a / 3, 1 / (a.astype(BF16).astype(F32) - 1 + 1e-12)

    assert pk.error_profile(zero, X).error < 1e-6 and pk.error_profile(blow_up, np.float32([1.001])).error > 1e8


def test_the_first_nan_or_infinity():
    def harmless_then_real(x):
        masked = jnp.where(x > 0, jnp.log(x), 0)
        return masked, overflow(x)

    profile = pk.error_profile(harmless_then_real, X)
    assert profile.non_finite == pk.NonFinite("an infinity", __file__, blamed(overflow), reaches_output=True)
    assert profile.error == math.inf and json.loads(profile.to_json())["error"] is None
    harmless = pk.error_profile(lambda x: harmless_then_real(x)[0], X).non_finite
    assert harmless == pk.NonFinite("a NaN", __file__, harmless_then_real.__code__.co_firstlineno + 1, False)


def test_batch_norm_in_a_flax_module():
    norm, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), np.linspace(999.9, 1000.1, 64)[:, None]
    profile = pk.error_profile(lambda norm, x: norm(x), norm, x)
    assert (
        profile.error > 0.5 and profile.lines[0].cause == "cancellation" and "normalization" in profile.lines[0].inside
    )
    assert "args[0].var.value" in [x.name for x in profile.outputs] and not norm.mean[...].any()


def test_an_update_that_bfloat16_weights_lose():
    def step(w):
        optimizer = optax.adamw(1e-3, weight_decay=0.1)
        updates, _ = optimizer.update(jnp.zeros_like(w), optimizer.init(w), w)
        return optax.apply_updates(w, updates)  # blamed

    profile = pk.error_profile(step, jnp.ones(4, BF16))
    assert profile.error == pytest.approx(1e-4, rel=0.01) and profile.lines[0].line == blamed(step)


@pytest.mark.slow
def test_on_explicit_axes_with_x64_on():
    def loss(x):
        return jnp.square(pk.matmul(x, W, policy=pk.BF16).astype(F32)).sum()  # blamed

    with jax.enable_x64(), jax.set_mesh(jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,))):
        profile = pk.error_profile(jax.grad(loss), jax.device_put(X, jax.P("a")))
        assert jax.config.jax_enable_x64
    assert 1e-3 < profile.error < 1e-2 and profile.lines[0].line == blamed(loss)


def test_the_report():
    profile = pk.error_profile(lambda x: {"<b>": router(x), "y": rounded_dot(x)}, X)
    assert f"{__file__}:{blamed(router)}" in str(profile) and profile.lines[0].choice.endswith(f":{blamed(router) + 1}")
    assert "&lt;b&gt;" in profile._repr_html_() and "<b>" not in profile._repr_html_()
    report = json.loads(profile.to_json())
    assert report["format"] == 1 and report["outputs"][1]["lines"][0]["line"] == blamed(rounded_dot)


@pytest.mark.filterwarnings("ignore:emulate cannot see")
def test_what_it_cannot_do():
    assert pk.error_profile(lambda x: jax.pure_callback(np.negative, x, x), X).unseen == ["pure_callback"]
    with pytest.raises(TypeError, match="args: expected arrays with values, got a ShapeDtypeStruct"):
        pk.error_profile(jnp.sin, jax.ShapeDtypeStruct((), F32))
