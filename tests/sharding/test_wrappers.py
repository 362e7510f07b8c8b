"""The wrappers on eight virtual devices, against each op's reference on one."""

import functools
import inspect
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

import pallas_kernels as pk
from pallas_kernels import sharding
from pallas_kernels.core import calls
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.testing import verdicts
from tests.helpers import check, every_kernel, floats_of, with_gradients_of
from tests.sharding.tools import mesh, normal

NAMES, RNG = ("a", "b", "c"), np.random.default_rng(0)
LOSS = {"row_axis": "a", "class_axis": ("b", "c")}


LABELS = np.int32([-100, *RNG.integers(0, 500, 39)])
# For each op: a shape, the mesh axes, and further arguments.
CASES = {
    "kl_div": ((20, 600), LOSS, {"where": np.arange(20) > 2, "reduction": "row_mean"}),
    "kl_div_with_logits": ((20, 600), LOSS, {"reverse": True}),
    "jsd": ((20, 600), LOSS, {}),
    "grouped_dense": ((96, 64, 48, 4), {"expert_axis": "a", "contraction_axis": "b", "column_axis": "c"}, {}),
    "matmul": ((96, 64, 48), {"row_axis": ("a", "b"), "contraction_axis": "c"}, {}),
    "moe": ((24, 16, 8, 4, 2), {"row_axis": ("a", "b"), "expert_axis": "b", "tensor_axis": "c"}, {}),
    "attention": (
        (2, 96, 4, 1, 16),
        {"batch_axis": "a", "head_axis": "b", "sequence_axis": "c", "key_exchange": "ring"},
        {
            "bias": normal(4, 96, 96),
            "mask": RNG.random((2, 1, 1, 96)) < 0.9,
            "sinks": normal(4),
            "segment_ids": np.int32([np.arange(96) // 40] * 2),
            "key_value_seq_lengths": np.int32([96, 30]),
            "query_seq_lengths": np.int32([70, 96]),
            "return_residual": True,
        },
    ),
    "linear_cross_entropy": (
        (40, 16, 600),
        LOSS,
        {"labels": LABELS, "num_classes": 500, "label_smoothing": 0.1, "soft_cap": 9.0},
    ),
    "distillation_loss": ((40, 16, 24, 600), LOSS, {"labels": LABELS, "hard_weight": 0.2, "reduction": "row_mean"}),
    "topk_distillation_loss": ((40, 16, 600, 8), LOSS, {"tail": "renormalize", "beta": 0.5}),
    "token_log_probs": ((40, 16, 600), LOSS, {"tokens": LABELS, "return_entropy": True, "scratch_bytes": 2**20}),
    "linear_top_k": ((40, 16, 600, 8), LOSS, {"num_classes": 455}),
}


def sharded_case(spec):
    """The op on a mesh, its shape and its further arguments. An op that is not listed gets its usual axes."""
    if spec.name in CASES:
        shape, axes, more = CASES[spec.name]
        return functools.partial(getattr(sharding, spec.name), **axes), shape, more
    usual = dict(zip(("data", "model", "sequence"), NAMES, strict=True))
    axes = {name: usual.get(keyword.usual) for name, keyword in spec.signature.mesh_keywords.items()}
    return functools.partial(spec.sharded, **axes), tuple(size + size % 2 for size in spec.small_shape), {}


@pytest.mark.parametrize("name", [name for name in sharding.__all__ if name in KERNELS])
def test_a_wrapper_has_the_ops_signature_and_its_mesh_keywords(name):
    wrapper, op = (dict(inspect.signature(getattr(module, name)).parameters) for module in (sharding, pk))
    added = {"mesh", *KERNELS[name].signature.mesh_keywords}
    assert added <= wrapper.keys()
    added |= {"sequence_order", "key_exchange"}
    shared = [
        [x for key, x in parameters.items() if key not in {*added, "group_offset"}] for parameters in (wrapper, op)
    ]
    assert [(x.name, x.kind, x.default) for x in shared[0]] == [(x.name, x.kind, x.default) for x in shared[1]]


@pytest.mark.slow
@pytest.mark.structure
@every_kernel
def test_matches_one_device_and_gathers_nothing(spec):
    op, shape, more = sharded_case(spec)
    wrapper = functools.partial(op, mesh=mesh())
    inputs = spec.inputs(shape) | more
    check(spec, inputs, wrapper, implementation="interpret")

    call, arrays = calls.bind(wrapper, inputs)
    program = jax.jit(with_gradients_of(spec, call)).lower(arrays)
    sums = re.findall(r'"stablehlo.all_reduce".*?\) -> \(?(tensor<[^>]*>)', program.as_text(), re.DOTALL)
    assert (sums or spec.name not in CASES) and not [x for x in sums if "bf16" in x]
    if spec.name in ("jsd", "distillation_loss", "grouped_dense", "attention"):  # One of each wrapper, as "xla".
        check(spec, inputs, wrapper)
        assert "all-gather" not in program.compile().as_text()


@pytest.mark.slow
@every_kernel
def test_lowers_for_a_tpu_mesh(spec):
    op, shape, more = sharded_case(spec)
    pod = AbstractMesh((2, 2, 2), NAMES, (AxisType.Auto,) * 3, abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    call, arrays = calls.bind(op, spec.abstract_inputs(shape) | more, mesh=pod)
    assert pk.preflight(with_gradients_of(spec, call), arrays, on="v5e").findings == []
    assert pk.audit(with_gradients_of(spec, call), arrays, on="v5e").findings == []


def test_classes_cost_only_statistics_per_row():
    spec = KERNELS["distillation_loss"]
    call, arrays = calls.bind(
        sharding.distillation_loss, spec.abstract_inputs((64, 32, 32, 4096)), mesh=mesh(), class_axis=NAMES, beta=0.5
    )
    text = jax.jit(call).lower(arrays).as_text()
    assert set(re.findall(r'"stablehlo.all_reduce".*?\) -> \(?(tensor<[^>]*>)', text, re.DOTALL)) == {
        "tensor<64x1xf32>"
    }


def test_jaxs_own_sum_of_a_replicated_gradient_would_be_caught():
    def plain(a, b, bias):
        product = jax.shard_map(jnp.dot, mesh=mesh(), in_specs=(jax.P(NAMES), jax.P()), out_specs=jax.P(NAMES))
        return product(a, b) + bias

    found = verdicts.compare(KERNELS["matmul"], KERNELS["matmul"].inputs((96, 64, 48)), plain)
    assert not next(check for check in found.checks if check.name == "grad b").passed


def test_rows_sorted_on_each_device():
    x, kernel, sizes = normal(8, 4), normal(2, 4, 3), np.int32([[1, 3], [2, 1]])
    got = sharding.grouped_dense(x, kernel, sizes, mesh=mesh(), row_axis="a")
    np.testing.assert_array_equal(
        got, np.concatenate([pk.grouped_dense(x[4 * i : 4 * i + 4], kernel, sizes[i]) for i in (0, 1)])
    )


@pytest.mark.slow
def test_the_tools_under_a_mesh_of_cpus():
    x, y, op = normal(8, 16), normal(8, 16), functools.partial(sharding.jsd, reduction="sum", **LOSS)
    with jax.set_mesh(mesh()):
        assert jax.jit(pk.emulate(op, on="v5e"))(x, y) == pytest.approx(float(op(x, y)), rel=1e-4)
        assert pk.preflight(op, x, y).ok


def test_explicit_axes():
    x, y, explicit = normal(8, 16), normal(8, 16), mesh(AxisType.Explicit)
    expected, split = pk.jsd(x, y, reduction="sum"), jax.device_put(x, NamedSharding(explicit, jax.P("a")))
    with jax.set_mesh(explicit):
        with pytest.raises(ValueError, match=r"student_logits: expected it sharded as"):
            sharding.jsd(split, y, row_axis="b")
        assert sharding.jsd(split, y, reduction="sum", **LOSS) == pytest.approx(float(expected), rel=1e-5)


@every_kernel
def test_replicated_arrays_on_explicit_axes(spec):
    explicit = mesh(AxisType.Explicit)
    call, arrays = calls.bind(spec.function, spec.abstract_inputs())
    with jax.set_mesh(explicit):
        whole = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(explicit, jax.P())), arrays
        )
        assert not any(floats_of(jax.jit(with_gradients_of(spec, call)).trace(whole).out_info[0]).sharding.spec)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mesh": None}, "mesh: "),
        ({"row_axis": "a", "class_axis": "a"}, "class_axis: .*Give 'a' to only one"),
        ({"row_axis": "z"}, "row_axis: .*got 'z'"),
        ({"row_axis": ("a", "b")}, "divides.*'rows': 6"),
    ],
)
def test_bad_argument(keywords, message):
    with pytest.raises(ValueError, match=message):
        sharding.jsd(normal(6, 4), normal(6, 4), **{"mesh": mesh()} | keywords)


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "tests.one_of_two_processes", address]
    workers = [subprocess.Popen([*command, str(i)], env=environment, cwd=Path(__file__).parents[2]) for i in (0, 1)]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def test_a_second_call_does_not_trace_even_with_a_new_temperature():
    loss = functools.partial(sharding.jsd, *normal(2, 2, 4), mesh=mesh(), beta=np.float64(0.3), where=[True, False])
    first = loss(temperature=2.0, **LOSS)
    with jax.no_tracing():
        second = loss(temperature=3.0, **LOSS)
    assert second[0] < first[0]


@pytest.mark.parametrize("reduction", ["none", "mean", "batchmean"])
def test_pytorchs_reductions(reduction):
    inputs = KERNELS["kl_div"].inputs((4, 16)) | {"where": np.arange(4) > 0, "reduction": reduction}
    check(KERNELS["kl_div"], inputs, functools.partial(sharding.kl_div, mesh=mesh(), **LOSS))


@pytest.mark.slow
@pytest.mark.structure
@pytest.mark.parametrize(
    ("name", "policy", "implementation"),
    [("matmul", pk.INT8, "xla"), ("grouped_dense", pk.FP8, "interpret"), ("matmul", pk.MXFP8, "xla")],
    ids=str,
)
def test_8_bit_scales_are_those_of_the_whole_product(name, policy, implementation):
    """No shard is a whole number of MXFP8's blocks."""
    spec = KERNELS[name]
    axes = {"row_axis" if name == "matmul" else "expert_axis": "a", "contraction_axis": "b", "column_axis": "c"}
    inputs = spec.inputs((80, 80, 48, 2)[: len(spec.axes)], "float32") | {"policy": policy}
    check(spec, inputs, functools.partial(getattr(sharding, name), mesh=mesh(), **axes), implementation=implementation)


def test_what_the_wrappers_could_misread():
    q, ids = normal(2, 4, 2, 8), np.zeros(4, np.int32)
    with pytest.raises(ValueError, match="a list of two"):
        sharding.attention(q, q, q, segment_ids=[ids, ids], mesh=mesh(), batch_axis="a")
    with pytest.raises(ValueError, match="labels: expected integers that fit int32, got 4294967299"):
        sharding.linear_cross_entropy(normal(2, 4), normal(4, 8), np.array([1, 2**32 + 3]), mesh=mesh(), **LOSS)


@every_kernel
def test_strict_promotion(spec):
    op, shape, more = sharded_case(spec)
    call, arrays = calls.bind(op, spec.abstract_inputs(shape) | more, mesh=mesh())
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.jit(with_gradients_of(spec, call)).lower(arrays)
