"""What a whole step holds in HBM, which of its lines take the time, and which branch it takes on a TPU."""

import inspect
import threading

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh, AxisType

import pallas_kernels as pk
from pallas_kernels.analysis import readable

GIB = 2**30
X = jax.ShapeDtypeStruct((4096, 4096), "float32")
BYTES = 4 * X.size


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def copy(x_ref, out_ref):
    out_ref[...] = x_ref[...]


def copied(x, **keywords):
    rows = pl.BlockSpec((128, 4096), lambda i: (i, 0))
    return pl.pallas_call(copy, x, grid=(32,), in_specs=[rows], out_specs=rows, **keywords)(x)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda x: jnp.exp(x).sum(), 1),
        (lambda x: jnp.tanh(x) * 2 + 1, 2),
        (jax.jit(jnp.exp, donate_argnums=0), 1),
        (lambda x: x @ x @ x @ x @ x, 3),
        (lambda x: lax.fori_loop(0, 100, lambda _, y: y + 1, x * 2), 2),
        (lambda x: copied(copied(x)), 3),
        (lambda x: copied(copied(x), input_output_aliases={0: 0}), 2),
    ],
)
def test_peak_hbm(function, arrays):
    assert pk.estimate(function, X).peak_hbm_bytes == pytest.approx(arrays * BYTES, rel=1e-3)


def test_checkpointing_lowers_the_peak():
    def loss(x, wrap):
        layer = wrap(lambda y, _: (jnp.sin(jnp.sin(y @ x) @ x), None))
        return lax.scan(layer, x, length=32)[0].sum()

    plain, checkpointed = (pk.estimate(jax.grad(loss), X, wrap) for wrap in (lambda f: f, jax.checkpoint))
    assert plain.peak_hbm_bytes > 4 * 32 * BYTES  # Each layer keeps two operands and two cosines.
    assert 32 * BYTES < checkpointed.peak_hbm_bytes < 48 * BYTES


def plain_loss(hidden, kernel, labels):
    logits = jnp.dot(hidden, kernel, preferred_element_type=jnp.float32)
    return (jax.nn.logsumexp(logits, axis=1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]).mean()


def head(tokens, split=lambda *_: None):
    """With 49,152 tokens the float32 logits take 48 GiB."""
    return (
        jax.ShapeDtypeStruct((tokens, 1024), "bfloat16", sharding=split("x")),
        jax.ShapeDtypeStruct((1024, 262144), "bfloat16", sharding=split()),
        jax.ShapeDtypeStruct((tokens,), "int32", sharding=split("x")),
    )


def test_logits_that_do_not_fit():
    step = jax.grad(plain_loss, (0, 1))
    assert 48 * GIB < pk.estimate(step, *head(49152)).peak_hbm_bytes < 3 * 48 * GIB
    (finding,) = pk.preflight(step, *head(49152), on="v5e").findings
    assert (finding.kind, finding.file) == ("hbm", __file__)
    assert finding.line in (line_of(plain_loss, "jnp.dot"), line_of(plain_loss, "logsumexp"))  # Both make 48 GiB.
    assert "48 GiB" in finding.message and "v5e has 16 GiB" in finding.message
    assert pk.preflight(step, *head(4096), on="v5e").ok


@pytest.mark.slow
def test_a_fused_loss_makes_them_fit():
    step = jax.grad(lambda *args: pk.linear_cross_entropy(*args).mean(), (0, 1))
    assert pk.preflight(step, *head(49152), on="v5e").ok


def test_sharding_makes_them_fit():
    mesh = AbstractMesh((16,), ("x",), (AxisType.Auto,))
    arrays = head(49152, lambda *axes: jax.NamedSharding(mesh, jax.P(*axes)))
    with jax.sharding.use_abstract_mesh(mesh):
        assert pk.preflight(jax.grad(plain_loss, (0, 1)), *arrays, on="v5e").ok


def two_products(x):
    small = jnp.dot(x, x)
    large = jnp.dot(small, x, precision="highest")
    return large.sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.value_and_grad])
def test_lines(transform):
    cost = pk.estimate(transform(two_products), X)
    expected = [(__file__, line_of(two_products, text)) for text in ("large =", "small =")]
    assert [(line.file, line.line) for line in cost.lines[:2]] == expected
    assert cost.lines[0].seconds > 3 * cost.lines[1].seconds
    assert sum(line.seconds for line in cost.lines) == pytest.approx(cost.seconds)
    assert sum(line.share for line in cost.lines) == pytest.approx(1)


def test_printing():
    cost = pk.estimate(two_products, X)
    assert f"{cost.seconds * 1e3:.3g} ms modelled" in repr(cost) and "Peak HBM: 192 MiB" in repr(cost)
    assert f'{__file__}:{cost.lines[0].line}  large = jnp.dot(small, x, precision="highest")' in repr(cost)


def test_readable_units():
    assert [readable.seconds(x) for x in (0, 999.6e-6, 0.01234, 5000)] == ["0 ns", "1 ms", "12.3 ms", "5,000 s"]
    assert (readable.memory(48 * GIB), readable.traffic(1.5e9), readable.count(12)) == ("48 GiB", "1.5 GB", "12")


@pytest.mark.parametrize(
    "is_on_a_tpu",
    [
        lambda: jax.default_backend() == "tpu",
        lambda: jax.devices()[0].platform == "tpu",
        lambda: "TPU v5" in jax.local_devices()[0].device_kind,
        lambda: pltpu.is_tpu_device() and pltpu.get_tpu_info().generation == 5,
    ],
)
def test_code_that_asks_where_it_runs(is_on_a_tpu):
    @jax.jit
    def f(x):
        return pl.pallas_call(copy, x)(jnp.exp(x)) if is_on_a_tpu() else x

    def has_kernel():
        return "pallas_call" in str(f.trace(X).jaxpr)

    assert not has_kernel()  # This also puts the CPU's branch in `jit`'s cache.
    assert pk.estimate(f, X, on="v5e").transcendentals == X.size
    assert [finding.kind for finding in pk.preflight(f, X, on="v5e").findings] == ["vmem"]
    assert not has_kernel() and not is_on_a_tpu()


def test_audit_and_emulate_read_the_tpu_branch_too():
    def f(x):
        return jnp.dot(x, x, precision=None if jax.default_backend() == "tpu" else "highest")

    x = jnp.eye(8) * 1.001
    assert [finding.kind for finding in pk.audit(f, x).findings] == ["rounded-dot"]
    assert pk.emulate(f)(x)[0, 0] == 1 < f(x)[0, 0]


def test_other_threads_and_later_code_see_the_real_backend():
    seen = []

    def f(x):
        thread = threading.Thread(target=lambda: seen.append(jax.default_backend()))
        thread.start()
        thread.join()
        raise KeyError(jax.default_backend())

    with pytest.raises(KeyError, match="tpu"):
        pk.estimate(f, X)
    assert [*seen, jax.default_backend()] == ["cpu", "cpu"]


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="`pl.kernel` took other arguments")
def test_a_kernel_that_makes_its_own_pipeline():
    def unmasked_rows(x, where, block=128):
        rows = pl.BlockSpec((block, 4096), lambda i: (i, 0))
        tiles = pl.cdiv(where.sum(dtype=jnp.int32), block)

        def kernel(x_ref, out_ref):
            pltpu.emit_pipeline(copy, grid=(tiles,), in_specs=[rows], out_specs=[rows])(x_ref, out_ref)

        return pl.kernel(kernel, out_type=x, mesh=pltpu.TensorCoreMesh(axis_name="core"), name="rows")(x)

    where = jnp.arange(4096) < 1000
    real = pk.estimate(unmasked_rows, X, where)
    unknown = pk.estimate(unmasked_rows, X, jax.ShapeDtypeStruct((4096,), bool))
    assert (real.parts["rows"].hbm_bytes, real.unseen) == (pytest.approx(2 * BYTES // 4, rel=1e-3), ())
    assert 2 * BYTES <= unknown.hbm_bytes < 1.11 * 2 * BYTES
    assert real.peak_hbm_bytes == pytest.approx(2 * BYTES, rel=1e-3)
    assert pk.preflight(unmasked_rows, X, where).ok
    assert [finding.kind for finding in pk.preflight(unmasked_rows, X, where, block=1024).findings] == ["vmem"]
