"""The tools see through each way of writing a kernel, and follow the copies that it makes itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_kernels as pk
from pallas_kernels.core import chips

HBM = pl.BlockSpec(memory_space=pl.ANY)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
X = jax.ShapeDtypeStruct((512, 128), "float32")
ROW_BYTES = 128 * 4


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def cores(count):
    make = getattr(pltpu, "TensorCoreMesh", None) or pltpu.create_tensorcore_mesh
    return make(axis_name="core", num_cores=count)


def scoped(body, x, rows=128):
    def kernel(x_ref, out_ref):
        @functools.partial(
            pl.run_scoped, block=pltpu.VMEM((rows, 128), x.dtype), result=pltpu.VMEM((rows, 128), x.dtype)
        )
        def _(block, result):
            @pl.loop(0, len(x) // rows)
            def _(i):
                pltpu.sync_copy(x_ref.at[pl.ds(i * rows, rows)], block)
                body(block, result)
                pltpu.sync_copy(result, out_ref.at[pl.ds(i * rows, rows)])

    return pl.pallas_call(kernel, like(x), in_specs=[HBM], out_specs=HBM)(x)


def pipeline(body, length, rows, buffers=2, **options):
    read = pl.BlockSpec((rows, 128), lambda i: (i, 0), pipeline_mode=pl.Buffered(buffers))
    written = pl.BlockSpec((rows, 128), lambda i: (i, 0))
    return pltpu.emit_pipeline(body, grid=(length // rows,), in_specs=[read], out_specs=[written], **options)


def emitted(body, x, rows=128, buffers=2):
    def kernel(x_ref, out_ref):
        pipeline(body, len(x), rows, buffers)(x_ref, out_ref)

    return pl.pallas_call(kernel, like(x), in_specs=[HBM], out_specs=HBM)(x)


def on_cores(body, x, rows=128, count=1):
    def kernel(x_ref, out_ref):
        pipeline(body, len(x), rows, core_axis_name="core", dimension_semantics=(pltpu.PARALLEL,))(x_ref, out_ref)

    return pl.kernel(kernel, out_type=like(x), mesh=cores(count))(x)


every_way = pytest.mark.parametrize("launch", [scoped, emitted, on_cores])


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def square(x_ref, out_ref):
    out_ref[...] = x_ref[...] @ x_ref[...]


def through_bfloat16(x):
    return x.astype("bfloat16").astype("float32")


def kinds(tool, fn, *args):
    return [x.kind for x in tool(fn, *args).findings]


@every_way
def test_estimate(launch):
    cost = pk.estimate(functools.partial(launch, square), X)
    assert (cost.hbm_bytes, cost.matmul_flops, cost.unseen) == (2 * 512 * ROW_BYTES, 2 * X.size * 128, ())


@every_way
def test_audit(launch):
    assert kinds(pk.audit, functools.partial(launch, square), X) == ["rounded-dot"]
    assert pk.audit(functools.partial(launch, double), X).ok


@every_way
def test_audit_follows_values_through_copies(launch):
    def softmax(x_ref, out_ref):
        terms = jnp.exp(x_ref[...])
        out_ref[...] = terms / terms.sum(1, keepdims=True)

    assert kinds(pk.audit, lambda x: launch(softmax, through_bfloat16(x)), X) == ["rounded-logits"]
    assert pk.audit(functools.partial(launch, softmax), X).ok

    def narrow(x_ref, out_ref):
        out_ref[...] = through_bfloat16(x_ref[...])

    assert kinds(pk.audit, lambda x: jax.nn.softmax(launch(narrow, x)), X) == ["rounded-logits"]


@every_way
def test_preflight(launch):
    assert pk.preflight(functools.partial(launch, double), X).ok
    large = jax.ShapeDtypeStruct((2**17, 128), "float32")
    assert kinds(pk.preflight, functools.partial(launch, double, rows=2**16), large) == ["vmem"]


@pytest.mark.parametrize(
    "launch", [scoped, functools.partial(emitted, buffers=3), on_cores, functools.partial(on_cores, count=2)]
)
def test_emulate(launch):
    x = np.random.default_rng(0).standard_normal((256, 128), np.float32)
    blocks = x.astype(jnp.bfloat16).astype(np.float64).reshape(2, 128, 128)
    found = pk.emulate(jax.jit(functools.partial(launch, square)), on="v5p")(x)
    np.testing.assert_allclose(found, (blocks @ blocks).reshape(x.shape), atol=1e-4)  # Without rounding, 0.1 off.


def test_more_buffers_hide_more_latency():
    x = jax.ShapeDtypeStruct((2**14, 128), "float32")

    def total(x_ref, out_ref):
        out_ref[...] += x_ref[...]

    def summed(buffers, x):
        def kernel(x_ref, out_ref):
            read = pl.BlockSpec((64, 128), lambda i: (i, 0), pipeline_mode=pl.Buffered(buffers))
            kept = pl.BlockSpec((64, 128), lambda i: (0, 0))
            pltpu.emit_pipeline(total, grid=(256,), in_specs=[read], out_specs=[kept])(x_ref, out_ref)

        return pl.pallas_call(kernel, jax.ShapeDtypeStruct((64, 128), x.dtype), in_specs=[HBM], out_specs=HBM)(x)

    two, four = (pk.estimate(functools.partial(summed, buffers), x) for buffers in (2, 4))
    assert two.hbm_bytes == four.hbm_bytes == (2**14 + 64) * ROW_BYTES
    assert four.seconds < 0.7 * two.seconds and four.vmem_bytes - two.vmem_bytes == 2 * 64 * ROW_BYTES


def test_a_copy_that_is_waited_for_at_once_overlaps_nothing():
    x = jax.ShapeDtypeStruct((2**16, 128), "float32")

    def heavy(x_ref, out_ref):
        out_ref[...] = lax.fori_loop(0, 3, lambda _, y: jnp.tanh(y), x_ref[...], unroll=True)

    serial, overlapped = (pk.estimate(functools.partial(way, heavy, rows=2048), x) for way in (scoped, emitted))
    assert serial.seconds > serial.busy["hbm"] + serial.busy["transcendental"]
    assert overlapped.seconds < 1.15 * max(overlapped.busy.values())


def test_cores_share_a_pipeline():
    x = jax.ShapeDtypeStruct((2**18, 128), "float32")
    one, two = (pk.estimate(functools.partial(on_cores, double, rows=4096, count=n), x, on="v5p") for n in (1, 2))
    assert one.hbm_bytes == two.hbm_bytes and one.seconds / two.seconds == pytest.approx(2, rel=0.05)


def gather_runs(sizes, x):
    """Writes a table of starts to SMEM, and then copies `sizes[i]` rows from each."""

    def kernel(sizes_ref, x_ref, out_ref, starts_ref):
        def tabulate(i, start):
            starts_ref[i] = start
            return start + sizes_ref[i]

        starts_ref[4] = lax.fori_loop(0, 4, tabulate, 0)

        @pl.loop(0, 4)
        def _(i):
            rows = starts_ref[i + 1] - starts_ref[i]
            pltpu.sync_copy(x_ref.at[pl.ds(starts_ref[i], rows)], out_ref.at[pl.ds(0, rows)])

    scratch = [pltpu.SMEM((5,), jnp.int32)]
    block = jax.ShapeDtypeStruct((128, 128), x.dtype)
    return pl.pallas_call(kernel, block, in_specs=[SMEM, HBM], scratch_shapes=scratch)(sizes, x)


def test_copies_of_varying_size_follow_a_table_that_the_kernel_writes():
    empty, known = (pk.estimate(gather_runs, np.int32(sizes), X) for sizes in ([0] * 4, [8, 0, 128, 40]))
    assert (known.hbm_bytes - empty.hbm_bytes, known.unseen) == (176 * ROW_BYTES, ())
    unknown = pk.estimate(gather_runs, jax.ShapeDtypeStruct((4,), "int32"), X)
    assert (unknown.best.hbm_bytes, unknown.hbm_bytes) == (empty.hbm_bytes, empty.hbm_bytes + 4 * 128 * ROW_BYTES)


def test_the_other_tools_take_copies_of_varying_size():
    sizes = np.int32([8, 0, 128, 40])
    x = np.arange(X.size, dtype=np.float32).reshape(X.shape)
    assert pk.preflight(gather_runs, sizes, X).ok
    assert kinds(pk.audit, lambda x: jax.nn.softmax(gather_runs(sizes, through_bfloat16(x))), X) == ["rounded-logits"]
    np.testing.assert_array_equal(pk.emulate(gather_runs)(sizes, x), np.concatenate([x[136:176], x[48:136]]))


def test_an_operand_of_a_kernel_may_be_placed_in_smem():
    def kernel(rows_ref, x_ref, out_ref):
        pltpu.sync_copy(x_ref.at[pl.ds(0, rows_ref[0])], out_ref.at[pl.ds(0, rows_ref[0])])

    @jax.jit
    def head(rows, x):
        rows = pltpu.with_memory_space_constraint(rows, pltpu.SMEM)
        return pl.kernel(kernel, out_type=like(x), mesh=cores(1))(rows, x)

    few, many = (pk.estimate(head, np.int32([rows]), X) for rows in (8, 24))
    assert many.hbm_bytes - few.hbm_bytes == 2 * 16 * ROW_BYTES
    x = np.arange(X.size, dtype=np.float32).reshape(X.shape)
    np.testing.assert_array_equal(pk.emulate(head)(np.int32([24]), x)[:24], x[:24])


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Neither interpreter can write through a reshaped ref.")
@pytest.mark.parametrize("count", [1, 2])
def test_emulate_copies_of_varying_size_between_reshaped_refs(count):
    def kernel(tiles_ref, x_ref, out_ref):
        part = pl.ds(lax.axis_index("core") * 32, tiles_ref[0])
        pltpu.sync_copy(x_ref.reshape(64, 8, 128).at[part], out_ref.reshape(64, 8, 128).at[part])

    @jax.jit
    def heads(tiles, x):
        tiles = pltpu.with_memory_space_constraint(tiles, pltpu.SMEM)
        return pl.kernel(kernel, out_type=like(x), mesh=cores(count))(tiles, x)

    x = np.arange(X.size, dtype=np.float32).reshape(X.shape)
    is_copied = np.all(pk.emulate(heads, on="v5p")(np.int32([3]), x) == x, axis=1)
    assert np.flatnonzero(is_copied).tolist() == [256 * core + row for core in range(count) for row in range(24)]


def test_loads_and_stores_take_time():
    def kernel(x_ref, out_ref):
        @pl.loop(0, 1000)
        def _(_):
            out_ref[...] = x_ref[...]

    cost = pk.estimate(pl.pallas_call(kernel, X), X, on="v5p")
    rates = chips.TPUS["v5p"].rates
    assert cost.busy["stores"] == pytest.approx(1000 * 64 * rates.store_cycles / rates.hertz)
    assert cost.busy["loads"] == pytest.approx(1000 * 64 * rates.load_cycles / rates.hertz)
    assert cost.seconds > cost.busy["stores"]


def test_xla_takes_only_the_first_reduction_of_a_product_as_it_is_made():
    x = jax.ShapeDtypeStruct((2**14, 128), "float32")
    cost = pk.estimate(lambda x, y: jax.nn.logsumexp(x @ y.T, axis=1), x, x)
    assert cost.hbm_bytes / (4 * 2**28) == pytest.approx(2, rel=0.02)  # Written once, and read for the sum.


def test_xla_keeps_small_results_on_the_chip_and_copies_a_repeated_one():
    small, large = (jax.ShapeDtypeStruct((rows, 1024), "bfloat16") for rows in (1024, 2**17))
    for x, trips in ((small, 0), (large, 2)):  # The first product is written once it is narrow again, or not at all.
        cost = pk.estimate(lambda x, w: jnp.dot(x, w, preferred_element_type="float32").astype(x.dtype) @ w, x, small)
        assert cost.hbm_bytes == 2 * ((2 + trips) * x.size + 2 * small.size)
    assert pk.estimate(lambda x: (2 * x,) * 2, X).hbm_bytes == 4 * 512 * ROW_BYTES
