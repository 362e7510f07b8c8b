import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, matmul, paged_attention, ragged_paged_attention

import pallas_kernels as pk
from benchmarks import peers


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def kinds(body, x=array(256, 256), out=None, on="v5e", **keywords):  # noqa: B008
    """What is found in a kernel that stores `body(x_ref)`."""

    def kernel(x_ref, out_ref):
        out_ref[...] = body(x_ref)

    found = pk.preflight(pl.pallas_call(kernel, out or x, **keywords), x, on=on).findings
    assert all(finding.file == __file__ for finding in found)
    return sorted({finding.kind for finding in found})


def copy(ref):
    return ref[...]


def blocks(shape, index_map, grid):
    return {"grid": grid, "in_specs": [pl.BlockSpec(shape, index_map)], "out_specs": pl.BlockSpec(shape, index_map)}


def test_a_good_kernel():
    assert kinds(copy, **blocks((8, 128), lambda i, j: (i, j), (32, 2))) == []


def test_an_illegal_block():
    assert kinds(copy, **blocks((4, 100), lambda i, j: (i, j), (64, 3)), interpret=True) == ["lowering"]


def test_vmem_is_checked_against_the_limit_that_the_call_sets():
    large = {"x": array(4096, 1280), **blocks((1024, 1280), lambda i: (i, 0), (4,))}  # 4 buffers of 5 MiB.
    assert kinds(copy, **large) == ["vmem"] and kinds(copy, **large, on="v6e") == []
    generous = pltpu.CompilerParams(vmem_limit_bytes=100 * 2**20)
    assert kinds(copy, **large, compiler_params=generous) == []
    assert kinds(copy, **large, compiler_params=generous, on="7x") == ["vmem"]


def test_vmem_counts_padding_and_live_values():
    assert kinds(copy, array(2**15, 1)) == ["vmem"]
    assert kinds(lambda x: (x[...] @ x[...].T).sum(1, keepdims=True) + x[...], array(4096, 128)) == ["vmem"]


def test_smem():
    assert kinds(
        lambda x: jnp.full((8, 128), x[0]),
        array(2**19),
        array(8, 128),
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM)],
    ) == ["smem"]


def test_grids():
    assert kinds(copy, **blocks((128, 256), lambda i, j: (j, 0), (2, 2))) == ["output-revisit"]
    assert kinds(copy, **blocks((128, 256), lambda i: (i + 1, 0), (2,))) == ["block-index"]
    assert kinds(copy, array(4096), **blocks((128,), lambda i: (i,), (32,))) == ["1d-block"]


def test_a_grid_that_leaves_part_of_its_output_unwritten():
    assert kinds(copy, **blocks((64, 256), lambda i: (i, 0), (2,))) == ["unwritten-output"]
    assert kinds(copy, **blocks((128, 128), lambda i: (i, i), (2,))) == ["unwritten-output"]
    assert kinds(copy, **blocks((96, 256), lambda i: (i, 0), (256 // 96,))) == ["unwritten-output"]
    assert kinds(copy, **blocks((96, 256), lambda i: (i, 0), (pl.cdiv(256, 96),))) == []


def test_an_unwritten_part_that_does_no_harm():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    x = array(256, 256)
    first_half = functools.partial(pl.pallas_call, kernel, x, **blocks((64, 256), lambda i: (i, 0), (2,)))
    assert pk.preflight(first_half(input_output_aliases={0: 0}), x).ok
    assert pk.preflight(lambda x: first_half()(x)[:128], x).ok
    assert pk.preflight(lambda x: jnp.where(jnp.arange(256)[:, None] < 128, first_half()(x), 0), x).ok
    (finding,) = pk.preflight(lambda x: first_half()(x)[:129], x).findings
    assert "only 2 of the 3 blocks" in finding.message


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap])
def test_a_reduction_axis_marked_parallel(transform):
    def add(x_ref, out_ref):
        out_ref[...] = jnp.where(pl.program_id(1) == 0, 0, out_ref[...]) + x_ref[...]

    def findings(*semantics, columns=512):
        call = pl.pallas_call(
            add,
            array(256, 128),
            grid=(2, columns // 128),
            in_specs=[pl.BlockSpec((128, 128), lambda i, k: (i, k))],
            out_specs=pl.BlockSpec((128, 128), lambda i, k: (i, 0)),
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        )
        batch = (3,) if transform is jax.vmap else ()
        return pk.preflight(transform(call), array(*batch, 256, columns), on="v5p").findings

    (finding,) = findings("parallel", "parallel")
    assert finding.kind == "parallel-reduction" and "axis 1 " in finding.message
    assert findings("parallel", "arbitrary") == findings("parallel", "parallel", columns=128) == []


def mixed_dot(x):
    return jnp.dot(x[...], x[...].astype(jnp.int4), preferred_element_type=jnp.int32)


@pytest.mark.parametrize(
    ("kind", "body", "x", "out"),
    [
        ("float16", copy, array(16, 128, dtype="float16"), None),
        ("boolean-reshape", lambda x: jnp.where((x[0] > 0)[:, None], x[...], 0), array(128, 128), None),
        ("reshape", lambda x: x[...].reshape(24, 64), array(16, 96), array(24, 64)),
        (
            "reshape",
            lambda x: x[...][:, :, None],
            array(16, 128, dtype="bfloat16"),
            array(16, 128, 1, dtype="bfloat16"),
        ),
        ("chained-reduction", lambda x: x[...].max(2).sum(0)[None], array(8, 8, 128), array(1, 8)),
        ("gather", lambda x: jnp.take_along_axis(x[...], x[...], 1), array(8, 256, dtype="int32"), None),
        ("unaligned-slice", lambda x: x[:, pl.ds(pl.program_id(0) * 64, 128)], array(8, 256), array(8, 128)),
        ("unaligned-slice", lambda x: x[pl.ds(pl.program_id(0) * 8 + 3, 8), :], array(32, 256), array(8, 256)),
        (
            "dot",
            lambda x: jnp.dot(x[...], x[...], precision="highest", preferred_element_type="float32"),
            array(128, 128, dtype="bfloat16"),
            array(128, 128),
        ),
        ("dot", mixed_dot, array(128, 128, dtype="int8"), array(128, 128, dtype="int32")),
    ],
)
def test_what_lowers_and_then_fails(kind, body, x, out):
    assert kinds(body, x, out, grid=(2,)) == [kind]


def test_an_aligned_dynamic_slice():
    assert kinds(lambda x: x[:, pl.ds(pl.program_id(0) * 128, 128)], array(8, 256), array(8, 128), grid=(2,)) == []


def gradient(f, count):
    return jax.grad(lambda *args: f(*args).astype(jnp.float32).sum(), tuple(range(count)))


def bf16(*shape):
    return array(*shape, dtype="bfloat16")


SHIPPED = {
    "splash": lambda: (gradient(peers.splash(8, 2048, 512), 3), bf16(8, 2048, 128), *[bf16(2, 2048, 128)] * 2),
    "megablox": lambda: (
        gradient(peers.megablox((256, 512, 512)), 2),
        bf16(2048, 1024),
        bf16(4, 1024, 512),
        np.int32([9, 0, 1500, 539]),
    ),
    "flash": lambda: (gradient(flash_attention.flash_attention, 3), *[bf16(1, 2, 1024, 128)] * 3),
    "matmul": lambda: (lambda a, b: matmul.matmul(a, b, block_shape=(256, 256)), bf16(1024, 1024), bf16(1024, 1024)),
    "paged": lambda: (
        lambda *args: paged_attention.paged_attention(*args, pages_per_compute_block=4),
        *(bf16(4, 8, 128), *[bf16(2, 64, 16, 128)] * 2, array(4, dtype="int32"), array(4, 16, dtype="int32")),
    ),
    "ragged paged": lambda: (
        lambda *args: ragged_paged_attention.ragged_paged_attention(
            *args, num_kv_pages_per_block=4, num_queries_per_block=32
        ),
        *(
            bf16(64, 8, 128),
            bf16(64, 16, 4, 128),
            *(array(*shape, dtype="int32") for shape in ((4,), (4, 16), (5,), (1,))),
        ),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("on", ["v5e", "7x"])
def test_kernels_that_ship_with_jax_are_clean(name, on):
    assert pk.preflight(*SHIPPED[name](), on=on).findings == []


def test_a_branch_that_is_not_taken_beside_a_print():
    def f(flag, x):
        jax.debug.print("{}", flag)
        return jax.lax.cond(
            flag, pl.pallas_call(lambda x_ref, out_ref: out_ref.__setitem__(..., x_ref[...]), x), abs, x
        )

    assert [finding.kind for finding in pk.preflight(f, np.False_, array(8192, 8192)).findings] == ["vmem"]
