import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_kernels as pk
from benchmarks import peers
from pallas_kernels.core import chips
from pallas_kernels.ops.grouped.spec import skewed_sizes


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, "bfloat16")


X = jax.ShapeDtypeStruct((8192, 1024), "float32")
SIZE, BYTES = X.size, 4 * X.size
ROWS = pl.BlockSpec((512, 1024), lambda i: (i, 0))


@pytest.mark.parametrize(("block", "hbm", "mxu", "steps"), [(512, 8.35, 1.06, 2048), (1024, 5.10, 1.12, 512)])
def test_splash(block, hbm, mxu, steps):
    cost = pk.estimate(peers.splash(8, 8192, block), bf16(8, 8192, 128), *[bf16(2, 8192, 128)] * 2)
    (kernel,) = (part for name, part in cost.parts.items() if name != "xla")
    # JAX 0.10's splash also writes out its three scratch blocks, once.
    assert kernel.hbm_bytes / (20 * 8192 * 128 * 2) == pytest.approx(hbm, abs=0.04)
    assert (round(cost.matmul_flops / (2 * 8 * 8192**2 * 128), 2), cost.steps) == (mxu, steps)


@pytest.mark.parametrize(("rows", "mxu", "steps"), [(256, 1.48, 190), (128, 1.24, 318)])
def test_megablox(rows, mxu, steps):
    x, w = bf16(32768, 2048), bf16(64, 2048, 1024)
    cost = pk.estimate(peers.megablox((rows, 2048, 1024)), x, w, skewed_sizes(32768, 64))
    assert round(cost.hbm_bytes / (2 * (x.size + w.size + 32768 * 1024)), 2) == 1
    assert (round(cost.matmul_flops / (2 * x.size * 1024), 2), cost.steps, cost.unseen) == (mxu, steps, ())


def rowwise(kernel, **keywords):
    return pl.pallas_call(kernel, X, grid=(16,), in_specs=[ROWS], out_specs=ROWS, **keywords)


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def test_copies_overlap_compute_and_the_kernels_own_claim_is_ignored():
    cost = pk.estimate(rowwise(double, cost_estimate=pl.CostEstimate(1, 1, 1)), X, on="v5e")
    assert (cost.hbm_bytes, cost.vector_ops, cost.steps, cost.bound) == (2 * BYTES, SIZE, 16, "hbm")
    assert 1 < cost.seconds / (2 * BYTES / chips.TPUS["v5e"].sustained_bytes_per_second) < 1.05 and cost.best is cost
    assert cost.vmem_bytes == 5 * BYTES // 16


def test_a_second_core_needs_a_parallel_axis():
    one, two = (
        pk.estimate(rowwise(double, compiler_params=pltpu.CompilerParams(dimension_semantics=(kind,))), X, on="v5p")
        for kind in ("arbitrary", "parallel")
    )
    assert one.seconds / two.seconds == pytest.approx(2, rel=0.05)


def test_branches_and_loops():
    def kernel(x_ref, out_ref):
        step = pl.program_id(0)
        out_ref[...] = lax.fori_loop(0, step // 4, lambda _, x: jnp.tanh(x), x_ref[...])  # 24 blocks in all.
        pl.when(step == 3)(lambda: out_ref.__setitem__(..., jnp.tanh(x_ref[...])))
        pl.when(x_ref[0, 0] > 0)(lambda: out_ref.__setitem__(..., jnp.tanh(x_ref[...])))

    cost = pk.estimate(rowwise(kernel), X)
    assert (cost.best.transcendentals, cost.worst.transcendentals) == (25 * SIZE // 16, 41 * SIZE // 16)


def test_copies_that_a_kernel_makes_itself():
    def kernel(x_ref, out_ref):
        pltpu.emit_pipeline(double, grid=(16,), in_specs=[ROWS], out_specs=[ROWS])(x_ref, out_ref)

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    cost = pk.estimate(pl.pallas_call(kernel, X, in_specs=[anywhere], out_specs=anywhere), X)
    assert (cost.hbm_bytes, cost.vector_ops, cost.unseen) == (2 * BYTES, SIZE, ())


@pytest.mark.parametrize(("precision", "passes"), [(None, 1), ("high", 3), ("highest", 6), ("BF16_BF16_F32_X3", 3)])
def test_passes(precision, passes):
    cost = pk.estimate(lambda x: jnp.dot(x.T, x, precision=precision), X)
    assert (cost.matmul_flops, cost.bound) == (2 * SIZE * 1024 * passes, "mxu" if passes > 1 else "hbm")


def test_code_outside_kernels():
    assert pk.estimate(lambda x: (jnp.exp(x) * 2 + x, x @ x.T)[0], X).hbm_bytes == 2 * BYTES
    looped = pk.estimate(lambda x: lax.fori_loop(0, 10, lambda _, y: jax.checkpoint(jnp.exp)(y), x), X)
    assert looped.transcendentals == 10 * SIZE
    branched = pk.estimate(lambda x: lax.cond(x[0, 0] > 0, jnp.exp, jnp.negative, x), X)
    assert (branched.best.transcendentals, branched.transcendentals) == (0, SIZE)
    assert pk.estimate(lambda flag, x: lax.cond(flag, jnp.exp, jnp.negative, x), np.False_, X).transcendentals == 0


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (lambda x: jax.pure_callback(np.negative, x, x), "pure_callback"),
        (lambda x: lax.while_loop(lambda y: y[0, 0] > 0, jnp.exp, x), "while_loop"),
        (lambda x: jnp.linalg.cholesky(x[:1024]), "cholesky"),
    ],
)
def test_what_it_cannot_count_is_reported(function, what):
    assert what in pk.estimate(function, X).unseen[0]


def test_work_before_a_loop_is_counted_once():
    def f(x):
        y = jnp.tanh(x)
        return lax.scan(lambda total, row: (total + row, None), x[0], x)[0].sum() + y.sum()

    assert pk.estimate(f, X).transcendentals == SIZE


def test_real_arguments_do_not_make_it_run_the_model():
    x = np.ones((8, 8), np.float32)
    cost = pk.estimate(lambda x: lax.cond(jnp.isfinite(x @ x).all(), jnp.exp, jnp.negative, x), x)
    assert (cost.best.transcendentals, cost.transcendentals) == (0, 64)
