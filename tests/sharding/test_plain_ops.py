"""The plain ops on a mesh: what they read from types, what they take from a declaration, and what they refuse."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.analysis.compiler import lowering
from pallas_kernels.core import calls, splitting
from pallas_kernels.nnx import GroupedDense, MixtureOfExperts, attention_fn
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import every_family, every_kernel, floats_of, with_gradients_of
from tests.sharding.tools import (
    AUTO,
    EXPLICIT,
    assert_close,
    collectives,
    either_axis_type,
    gathered_floats,
    mesh,
    normal,
    pod,
    put,
    shaped,
)

pytestmark = [pytest.mark.filterwarnings("error:pallas_kernels"), pytest.mark.structure]
ROLES = {"batch_axis": "a", "sequence_axis": "c", **dict.fromkeys(("head_axis", "class_axis", "tensor_axis"), "b")}


@pytest.fixture(autouse=True)
def no_warning_yet():
    splitting._warn_once.cache_clear()


def even_shape(spec):
    return tuple(size + -size % 4 for size in spec.small_shape)


def with_gradients(op, inputs, wrt=None):
    call, arrays = calls.bind(op, inputs)
    return jax.jit(functools.partial(call.with_gradients, wrt=wrt))(arrays)


def resharded(op, **specs):
    """`op` on arguments that are first given these explicit shardings."""
    return lambda **inputs: op(**inputs | {name: jax.reshard(inputs[name], spec) for name, spec in specs.items()})


# Every op.


@every_kernel
@pytest.mark.parametrize(("kind", "on"), [(AUTO, "v5e"), (EXPLICIT, "7x")], ids=["auto", "explicit"])
def test_a_declaration_splits_the_work_and_lowers(spec, kind, on):
    call, arrays = calls.bind(spec.function, spec.abstract_inputs(even_shape(spec)))
    with pod(on, kind), pk.sharding.axes(**ROLES):
        arrays = jax.tree.map(lambda x: shaped(x.shape, dtype=x.dtype), arrays)
        lowering.lower(with_gradients_of(spec, call), arrays, on=on, export=False)
        has_a_sum = any(name == "psum" for name, _ in collectives(with_gradients_of(spec, call), arrays))
        assert has_a_sum or spec.name.endswith("attention")


@pytest.mark.slow
@every_kernel
def test_a_declaration_matches_one_device(spec):
    inputs = spec.inputs(even_shape(spec), "float32")
    expected = with_gradients(spec.function, inputs, spec.wrt)
    with jax.set_mesh(mesh()), pk.sharding.axes(**ROLES):
        got = with_gradients(spec.function, inputs, spec.wrt)
    assert_close(got, expected)
    assert not floats_of(got[0]).sharding.is_fully_replicated


@every_family
def test_no_declaration_lowers_and_warns_once(spec):
    call, arrays = calls.bind(spec.function, spec.abstract_inputs())
    with pod("v5p"), pytest.warns(UserWarning, match=r"replicated.*pk\.sharding\.axes") as caught:
        lowering.lower(
            with_gradients_of(spec, call), jax.tree.map(lambda x: shaped(x.shape, dtype=x.dtype), arrays), on="v5p"
        )
    assert len([x for x in caught if x.category is UserWarning]) == 1


@every_family
@pytest.mark.parametrize("check_vma", [True, False])
@either_axis_type
def test_a_shard_map_over_some_axes_lowers(spec, check_vma, kind):
    call, arrays = calls.bind(spec.function, spec.abstract_inputs(even_shape(spec)))

    def stages(**stacked):
        def one_stage(arrays):
            return jax.tree.map(lambda x: x[None], call(jax.tree.map(lambda x: x[0], arrays)))

        return jax.shard_map(one_stage, in_specs=P("c"), out_specs=P("c"), axis_names={"c"}, check_vma=check_vma)(
            stacked
        )

    with pod("v6e", kind), pk.sharding.axes(**ROLES):
        stacked = jax.tree.map(lambda x: shaped((2, *x.shape), "c", dtype=x.dtype), arrays)
        lowering.lower(with_gradients_of(spec, calls.BoundFunction(stages, ())), stacked, on="v6e", export=False)


@every_family
def test_pipeline_stages_under_vmap_lower(spec):
    call, arrays = calls.bind(spec.function, spec.abstract_inputs(even_shape(spec)))
    stages = calls.BoundFunction(lambda **stacked: jax.vmap(call, spmd_axis_name="c")(stacked), ())
    with pod("v6e"), pk.sharding.axes(**ROLES):
        stacked = jax.tree.map(lambda x: shaped((2, *x.shape), "c", dtype=x.dtype), arrays)
        lowering.lower(with_gradients_of(spec, stages), stacked, on="v6e", export=False)


# Explicit axes.

HEAD = {"hidden": normal(4, 6, 16), "kernel": normal(16, 64), "labels": np.arange(24).reshape(4, 6) * 2}
LOGITS = {"student_logits": normal(2, 4, 2, 32), "teacher_logits": normal(2, 4, 2, 32)}
PRODUCT = {"a": normal(4, 6, 16), "b": normal(16, 8), "bias": normal(8)}
GROUPS = {"x": normal(16, 8), "kernel": normal(4, 8, 6), "group_sizes": np.int32([3, 0, 9, 2]), "bias": normal(4, 6)}


def heads(count, key_count, *leading):
    shapes = {"query": count, "key": key_count, "value": key_count}
    return {name: normal(*leading, 8, n, 4) for name, n in shapes.items()} | {"is_causal": True}


# The op, its arguments, their shardings, and that of its output.
LAYOUTS = {
    "nothing sharded": (pk.attention, heads(4, 2, 2), {}, P(None, None, None, None)),
    "batch and heads": (
        pk.attention,
        heads(4, 2, 2),
        dict.fromkeys(("query", "key", "value"), P("a", None, "b")),
        P("a", None, "b", None),
    ),
    "fewer key heads than devices": (
        pk.attention,
        heads(8, 2, 2),
        {"query": P(None, None, ("a", "b", "c")), "key": P(None, None, "a")},
        P(None, None, ("a", "b", "c"), None),
    ),
    "heads that cut through groups": (
        pk.attention,
        heads(12, 3, 1),
        {"query": P(None, None, "a")},
        P(None, None, "a", None),
    ),
    "a few queries, split by their bias": (
        pk.attention,
        heads(2, 2, 1) | {"query": normal(1, 2, 2, 4), "bias": normal(2, 8), "is_causal": False},
        {"bias": P("a"), "key": P(None, "a")},
        P(None, "a", None, None),
    ),
    "no batch axis": (pk.attention, heads(4, 2), {"query": P("a", "b")}, P("a", "b", None)),
    "three leading axes": (pk.jsd, LOGITS, {"student_logits": P("a", "b", "c")}, P("a", "b", "c")),
    "only the teacher's classes": (
        pk.jsd,
        LOGITS | {"reduction": "sum"},
        {"teacher_logits": P("a", None, None, ("b", "c"))},
        P(),
    ),
    "Tunix's embedding": (
        pk.linear_cross_entropy,
        HEAD | {"kernel": HEAD["kernel"].T, "tied": True},
        {"hidden": P("a"), "labels": P("a"), "kernel": P("b", "a")},
        P("a", None),
    ),
    "classes over the batch's axis too": (
        pk.linear_cross_entropy,
        HEAD | {"reduction": "row_mean"},
        {"hidden": P("a", "c"), "kernel": P(None, ("a", "b"))},
        P(),
    ),
    "a kernel split along the hidden size alone": (
        pk.linear_cross_entropy,
        HEAD,
        {"kernel": P("a"), "labels": P("b")},
        P("b", None),
    ),
    "labels split otherwise than their rows": (
        pk.linear_cross_entropy,
        HEAD,
        {"hidden": P(None, "a"), "labels": P("a")},
        P(None, "a"),
    ),
    "lengths split over the heads' axis too": (
        pk.attention,
        heads(4, 2, 4) | {"query_seq_lengths": np.int32([3, 8, 0, 5])},
        {"query": P("a", None, "b"), "query_seq_lengths": P(("a", "b"))},
        P("a", None, "b", None),
    ),
    "columns, with FSDP": (pk.matmul, PRODUCT, {"a": P("a", "c"), "b": P("a", "b"), "bias": P("a")}, P("a", "c", "b")),
    "the contraction, with FSDP": (pk.matmul, PRODUCT, {"a": P("a", None, "b"), "b": P("b", "a")}, P("a", None, None)),
    "a batch of products": (
        pk.matmul,
        PRODUCT | {"b": normal(4, 16, 8), "bias": normal(4, 8)},
        {"a": P("a", "b"), "b": P("a", None, "c")},
        P("a", "b", "c"),
    ),
    "a vector": (pk.matmul, PRODUCT | {"a": normal(16)}, {"b": P("a", "b")}, P("b")),
    "rows sorted over all devices": (
        pk.grouped_dense,
        GROUPS,
        {"x": P(("a", "c")), "kernel": P("b", "a"), "group_sizes": P("b")},
        P(("a", "c"), None),
    ),
    "some of the experts": (
        pk.grouped_dense,
        GROUPS | {"kernel": normal(2, 8, 6), "bias": None, "group_offset": np.int32(2)},
        {"x": P("a"), "kernel": P("b", None, "c")},
        P("a", "c"),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_explicit_axes(name):
    op, inputs, specs, output_spec = LAYOUTS[name]
    expected = with_gradients(op, inputs)
    with jax.set_mesh(mesh(EXPLICIT)):
        placed = inputs | {name: jax.device_put(inputs[name], spec) for name, spec in specs.items()}
        out, gradients = with_gradients(op, placed)
    assert_close((out, gradients), expected)
    assert jax.typeof(out).sharding.spec == output_spec
    assert all(jax.typeof(gradients[name]) == jax.typeof(placed[name]) for name in gradients.keys() & specs)


def test_eagerly_and_with_no_mesh_in_the_context():
    a = jax.device_put(PRODUCT["a"], jax.NamedSharding(mesh(EXPLICIT), P("a")))
    assert_close(pk.matmul(a, PRODUCT["b"]), pk.matmul(PRODUCT["a"], PRODUCT["b"]))
    with jax.no_tracing():
        assert pk.matmul(a, PRODUCT["b"]).sharding.spec == P("a", None, None)


@either_axis_type
@pytest.mark.parametrize("sizes", [(1, 1), (2, 1)])
def test_axes_of_size_one_cost_nothing(kind, sizes):
    with jax.set_mesh(mesh(kind, a=sizes[0], b=sizes[1])), pk.sharding.axes(batch_axis="a", class_axis="b"):
        x, y = (put(x, "a", None, None, "b") for x in LOGITS.values())
        assert collectives(pk.jsd, x, y) == []
        got = pk.jsd(x, y)
    assert_close(got, pk.jsd(**LOGITS))
    assert kind == AUTO or got.sharding.spec == P("a", None, None)


@pytest.mark.slow
def test_the_checker_on_explicit_axes():
    with jax.set_mesh(mesh(EXPLICIT)):
        testing.assert_matches(pk.matmul, jnp.matmul, (put(PRODUCT["a"], "a"), put(PRODUCT["b"], None, "b")))


def test_a_fused_loss_under_vmap_over_an_explicit_axis():
    expected = pk.linear_cross_entropy(**HEAD)
    with jax.set_mesh(mesh(EXPLICIT)):
        args = put(HEAD["hidden"], "a"), put(HEAD["kernel"], None, "b"), put(HEAD["labels"], "a")
        assert_close(jax.jit(jax.vmap(pk.linear_cross_entropy, (0, None, 0)))(*args), expected)


def test_an_activation_is_not_gathered_in_silence():
    with jax.set_mesh(mesh(EXPLICIT)):
        with pytest.raises(ValueError, match=r"hidden: .*jax\.reshard\(hidden, jax\.P\('a', None, None\)\)"):
            pk.linear_cross_entropy(**HEAD | {"hidden": put(HEAD["hidden"], "a", None, "b")})
        with pytest.raises(ValueError, match=r"teacher_logits: .*jax\.reshard"):
            pk.jsd(put(LOGITS["student_logits"], "a"), put(LOGITS["teacher_logits"], "b"))


def test_mistakes_get_the_errors_of_one_device():
    with jax.set_mesh(mesh()), pk.sharding.axes(**ROLES):
        with pytest.raises(ValueError, match="labels: expected 0 to 63 or -100, got 64"):
            pk.linear_cross_entropy(**HEAD | {"labels": HEAD["labels"] + 18})
        with pytest.raises(ValueError, match=r"b: expected shape \[16, N\].*got \(8, 16\)"):
            pk.matmul(PRODUCT["a"], PRODUCT["b"].T)
        with pytest.raises(ValueError, match="temperature: expected a positive"):
            pk.jsd(**LOGITS, temperature=-1.0)
        with pytest.raises(TypeError, match="config: expected None or a DivergenceConfig"):
            pk.jsd(**LOGITS, config={})
        too_many = jax.jit(lambda sizes: pk.grouped_dense(**GROUPS | {"group_sizes": sizes}))(np.int32([9, 0, 8, 0]))
        assert np.isnan(too_many).all()


def test_a_named_axis_on_sizes_that_differ():
    with pytest.raises(ValueError, match=r"contraction_axis: expected one size of K .*'a': 16, 'b': 8"):
        pk.sharding.matmul(PRODUCT["a"], PRODUCT["b"].T, mesh=mesh(), contraction_axis="a")


# FSDP.


def fsdp_case(name):
    spec = KERNELS[name]
    if name == "matmul":
        return spec, spec.inputs((96, 64, 48)), {"a": P(("a", "b", "c")), "b": P(("a", "b", "c"))}
    return spec, spec.inputs((64, 16, 256)), {"hidden": P(("a", "c")), "kernel": P(("a", "c"), "b")}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matmul", "linear_cross_entropy"])
def test_fsdp_reduce_scatters_float32_terms(name):
    spec, inputs, specs = fsdp_case(name)
    with jax.set_mesh(mesh(EXPLICIT)):
        call, arrays = calls.bind(resharded(spec.function, **specs), inputs)
        crossing = [(name, x.dtype.name) for name, x in collectives(call.with_gradients, arrays) if x.size > 64 * 4]
        assert ("reduce_scatter", "float32") in crossing and ("all_gather", "bfloat16") in crossing
        assert {dtype for name, dtype in crossing if name != "all_gather"} == {"float32"}
        _, got = jax.jit(call.with_gradients)(arrays)
    _, expected = with_gradients(spec.function, inputs)
    # One rounding of the same float32 sum. Terms that had been rounded would change most of the elements.
    assert np.mean(np.asarray(got[spec.operands[1]]) != np.asarray(expected[spec.operands[1]])) < 0.02


def test_rounded_terms_would_be_caught():
    _, inputs, _ = fsdp_case("matmul")
    a, d_out = inputs["a"].astype(jnp.float32), jnp.ones((96, 48))
    terms = [(rows.T @ d_out[:12]).astype(jnp.bfloat16).astype(jnp.float32) for rows in jnp.split(a, 8)]
    assert np.mean(sum(terms).astype(jnp.bfloat16) != (a.T @ d_out).astype(jnp.bfloat16)) > 0.1


def test_fsdp_saves_only_the_shard_and_sends_master_weights_rounded():
    with pod("v5e", EXPLICIT, a=8):
        a, b = shaped((64, 512), "a"), shaped((512, 256), "a", dtype="float32")
        product = functools.partial(pk.matmul, policy=pk.BF16)
        saved = jax.eval_shape(lambda a, b: jax.vjp(product, a, b)[1], a, b)
        assert max(x.size for x in jax.tree.leaves(saved)) == b.size
        assert [(name, x.dtype.name) for name, x in collectives(product, a, b)] == [("all_gather", "bfloat16")]


def test_fsdp_with_the_derivative_in_loss_weights():
    def slope(w, hidden, kernel):
        gradient = jax.grad(lambda kernel: (w * pk.linear_cross_entropy(hidden, kernel, HEAD["labels"])).sum())(kernel)
        return jnp.sin(gradient).sum()

    args = normal(4, 6), HEAD["hidden"], HEAD["kernel"]
    expected = jax.jit(jax.grad(slope))(*args)
    with jax.set_mesh(mesh(EXPLICIT)):
        assert_close(jax.jit(jax.grad(slope))(*map(put, args, "aaa")), expected)


@pytest.mark.slow
def test_reduced_weights_and_unreduced_activations():
    def loss(kernel, hidden):
        return pk.linear_cross_entropy(hidden, kernel, HEAD["labels"], reduction="sum")

    expected = jax.grad(loss)(HEAD["kernel"], HEAD["hidden"])
    with jax.set_mesh(mesh(EXPLICIT)):
        kernel = jax.reshard(HEAD["kernel"], P(reduced={"a"}))  # As for a gradient that is summed after microbatches.
        gradient = jax.jit(jax.grad(loss))(kernel, put(HEAD["hidden"], "a"))
        assert_close(jax.reshard(gradient, P()), expected)
        terms = jnp.dot(put(PRODUCT["b"].T, None, "a"), put(PRODUCT["b"], "a"), out_sharding=P(unreduced={"a"}))
        assert_close(jax.jit(pk.matmul)(terms, PRODUCT["b"].T), PRODUCT["b"].T @ PRODUCT["b"] @ PRODUCT["b"].T)


def test_quantised_weights():
    weights = pk.quantize(PRODUCT["b"], pk.INT8)
    expected = pk.matmul(PRODUCT["a"], weights)
    with jax.set_mesh(mesh(EXPLICIT)):
        assert_close(pk.matmul(put(PRODUCT["a"], "a"), pk.quantize(put(PRODUCT["b"], "a", "b"), pk.INT8)), expected)


# Automatic axes.


def test_the_declaration_is_part_of_the_cache_key():
    loss = jax.jit(pk.jsd)
    with jax.set_mesh(mesh()):
        for axis in "ab":
            with pk.sharding.axes(batch_axis=axis):
                assert loss(*LOGITS.values()).sharding.spec == P(axis)


@pytest.mark.filterwarnings("ignore:`with mesh")
def test_the_older_mesh_context():
    devices = mesh()
    expected = pk.linear_cross_entropy(**HEAD)
    step = jax.jit(lambda: pk.linear_cross_entropy(**HEAD, implementation="interpret"))
    with devices, pk.sharding.axes(batch_axis="a", class_axis="b"):
        assert step().sharding.spec == P("a")
        assert_close(step(), expected)
        assert_close(pk.sharding.linear_cross_entropy(**HEAD, row_axis="c"), expected)


def test_a_size_that_does_not_divide_is_replicated_with_a_warning():
    inputs = HEAD | {"kernel": normal(16, 63)}
    expected = pk.linear_cross_entropy(**inputs)
    with jax.set_mesh(mesh()), pk.sharding.axes(**ROLES), pytest.warns(UserWarning, match=r"classes of size \[63\]"):
        assert_close(pk.linear_cross_entropy(**inputs), expected)


@pytest.mark.parametrize("op", [pk.kl_div, pk.kl_div_with_logits, pk.jsd])
def test_no_rows_with_split_classes(op):
    with jax.set_mesh(mesh()), pk.sharding.axes(**ROLES):
        loss, gradient = jax.value_and_grad(op)(normal(0, 8), normal(0, 8), reduction="row_mean")
    assert loss == 0 and gradient.shape == (0, 8)


def test_kernels_of_different_widths_are_not_split_by_class():
    args = HEAD["hidden"], HEAD["kernel"], normal(4, 6, 8), normal(8, 80)
    expected = pk.distillation_loss(*args, num_classes=60)
    with jax.set_mesh(mesh(EXPLICIT)):
        placed = [put(x, "a") if x.ndim == 3 else put(x, None, "b") for x in args]
        assert_close(pk.distillation_loss(*placed, num_classes=60), expected)


def test_both_axis_types_in_one_mesh():
    expected = with_gradients(pk.linear_cross_entropy, HEAD)
    with jax.set_mesh(mesh((EXPLICIT, AUTO, AUTO))), pk.sharding.axes(sequence_axis="c", class_axis="b"):
        placed = HEAD | {"hidden": put(HEAD["hidden"], "a"), "kernel": put(HEAD["kernel"], "a", "b")}
        assert_close(with_gradients(pk.linear_cross_entropy, placed), expected)


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_classes_split_by_the_users_shard_map_and_by_a_declaration(check_vma):
    def loss(hidden, kernel):
        def local(hidden, kernel):
            return pk.linear_cross_entropy(hidden, kernel, HEAD["labels"], bias=kernel[0], class_axis="c")

        specs = {"in_specs": (P(), P(None, "c")), "out_specs": P()}
        return jax.shard_map(local, axis_names={"c"}, check_vma=check_vma, **specs)(hidden, kernel)

    inputs = {name: HEAD[name] for name in ("hidden", "kernel")}
    expected = with_gradients(
        lambda **x: pk.linear_cross_entropy(**x, labels=HEAD["labels"], bias=x["kernel"][0]), inputs
    )
    with jax.set_mesh(mesh()), pk.sharding.axes(batch_axis="a", class_axis="b"):
        assert_close(with_gradients(loss, inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "implementation"), [(AUTO, "xla"), (AUTO, "interpret"), (EXPLICIT, "xla")])
def test_pipeline_stages_under_vmap(kind, implementation):
    def stages(x, w, name=None):
        def stage(x, w):
            query = pk.matmul(x, w, implementation=implementation).reshape(*x.shape[:2], 2, 4)
            return pk.attention(query, query, query, is_causal=True, implementation=implementation)

        return jax.vmap(stage, spmd_axis_name=name)(x, w)

    inputs = {"x": normal(2, 4, 6, 16), "w": normal(2, 16, 8)}
    expected = with_gradients(stages, inputs)
    with jax.set_mesh(mesh(kind)), pk.sharding.axes(batch_axis="a", head_axis="b", tensor_axis="b"):
        placed = {"x": put(inputs["x"], "c", "a"), "w": put(inputs["w"], "c", None, "b")}
        step = functools.partial(stages, name="c" if kind == AUTO else None)
        got = with_gradients(step, placed)
        if kind == AUTO or jax.__version_info__ >= (0, 12):  # JAX 0.10 gathers a mapped explicit axis for `shard_map`.
            assert not gathered_floats(jax.jit(step).lower(**placed).compile())
    assert_close(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["vmap", "check_vma", "no check_vma"])
def test_inside_pipeline_stages_gradients_are_summed_in_float32(how):
    def stage(x, w):
        return pk.matmul(x, w)

    def stages(x, w):
        if how == "vmap":
            return jax.vmap(stage, spmd_axis_name="c")(x, w)
        specs = {"in_specs": P("c"), "out_specs": P("c"), "axis_names": {"c"}}
        return jax.shard_map(jax.vmap(stage), check_vma=how == "check_vma", **specs)(x, w)

    inputs = {"x": normal(2, 48, 16, dtype="bfloat16"), "w": normal(2, 16, 64, dtype="bfloat16")}
    _, expected = with_gradients(lambda x, w: jax.vmap(stage)(x, w), inputs)
    with jax.set_mesh(mesh()), pk.sharding.axes(batch_axis="a", tensor_axis="b"):
        _, got = with_gradients(stages, inputs)
        call, arrays = calls.bind(stages, inputs)
        sums = re.findall(
            r'"stablehlo.all_reduce".*?\) -> \(?tensor<[\dx]*(\w+)>',
            jax.jit(call.with_gradients).lower(arrays).as_text(),
            re.DOTALL,
        )
    assert set(sums) == {"f32"}
    assert np.mean(np.asarray(got["w"]) != np.asarray(expected["w"])) < 0.02
    assert_close(got["x"].astype(jnp.float32), expected["x"].astype(jnp.float32), tolerance=2**-7)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch_axis": "z"}, r"batch_axis: expected some of the mesh's axes \('a', 'b', 'c'\), got 'z'"),
        ({"class_axis": 1}, "class_axis: expected a mesh axis's name"),
        ({"key_exchange": "post"}, "key_exchange: expected one of"),
        ({"sequence_order": "balanced"}, "sequence_axis: expected"),
    ],
)
def test_a_bad_declaration(keywords, message):
    with pytest.raises(ValueError, match=message), jax.set_mesh(mesh()), pk.sharding.axes(**keywords):
        pk.jsd(**LOGITS)


def test_a_declaration_without_a_mesh_has_no_effect():
    with pk.sharding.axes(**ROLES), warnings.catch_warnings(action="error"):
        assert len(pk.jsd(**LOGITS).devices()) == 1


# Layers.


def experts(**options):
    return MixtureOfExperts(16, 8, 4, policy=None, router_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0), **options)


def experts_step(layer, x):
    def loss(layer, x):
        out, balance = layer(x)
        return jnp.sin(out).sum() + balance

    return jax.value_and_grad(loss, (0, 1))(layer, x)


FSDP_INIT = nnx.with_partitioning(nnx.initializers.lecun_normal(batch_axis=0), (None, "a", "b"))
# The axis type, the layer's options and the declaration.
EXPERT_LAYOUTS = {
    "declared": (AUTO, {}, {"batch_axis": "a", "expert_axis": "b", "tensor_axis": "c"}),
    "FSDP by annotation": (AUTO, {"kernel_init": FSDP_INIT}, {"batch_axis": "a"}),
    "FSDP by type": (EXPLICIT, {"kernel_init": FSDP_INIT}, {}),
    "experts over an axis of the batch": (EXPLICIT, {"row_axis": ("a", "b"), "expert_axis": "b"}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERT_LAYOUTS)
def test_a_mixture_of_experts(name):
    kind, options, declared = EXPERT_LAYOUTS[name]
    expected = jax.jit(experts_step)(experts(), HEAD["hidden"])
    with jax.set_mesh(mesh(kind)), pk.sharding.axes(**declared):
        args = experts(**options), put(HEAD["hidden"], "a")
        assert_close(jax.jit(experts_step)(*args), expected)
        names = [name for name, _ in collectives(experts_step, *args)]
    assert names.count("reduce_scatter") == (3 if "FSDP" in name else 0)


def test_a_flax_parameter_stands_for_its_array():
    expected = pk.linear_cross_entropy(**HEAD)
    with jax.set_mesh(mesh(EXPLICIT)):
        kernel = nnx.Param(put(HEAD["kernel"], "a", "b"))
        assert_close(pk.linear_cross_entropy(put(HEAD["hidden"], "a"), kernel, HEAD["labels"]), expected)
        assert pk.matmul(HEAD["hidden"], kernel).sharding.spec == P(None, None, "b")


def test_the_other_layers_follow_a_declaration():
    dense = GroupedDense(8, 6, 4, rngs=nnx.Rngs(0))
    multi_head = nnx.MultiHeadAttention(2, 16, decode=False, attention_fn=attention_fn, rngs=nnx.Rngs(0))

    def layers():
        return dense(GROUPS["x"], GROUPS["group_sizes"]), multi_head(HEAD["hidden"], is_causal=True)

    expected = jax.jit(layers)()
    with jax.set_mesh(mesh()), pk.sharding.axes(**ROLES):
        got = jax.jit(layers)()
    assert got[0].sharding.spec == P(("a", "c"), "b")
    assert_close(got[1], expected[1])
    np.testing.assert_array_equal(got[0], expected[0])
