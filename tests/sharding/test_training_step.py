"""A whole training step, written with the plain ops, on each kind of mesh."""

import functools
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from benchmarks import llama, models, scaling
from pallas_kernels.core import chips
from tests.sharding.tools import AUTO, EXPLICIT, assert_close, either_axis_type, gathered_floats, mesh, normal, pod

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:pallas_kernels")]
MESHES = {"FSDP × tensor": (1, 4, 1, 2), "data × context": (2, 1, 4, 1), "FSDP × context × tensor": (1, 2, 2, 2)}
every_mesh = pytest.mark.parametrize(
    "sizes", [dict(zip(llama.MESH_AXES, x, strict=True)) for x in MESHES.values()], ids=MESHES
)

SMALL = models.Model("small", hidden=32, vocabulary=96, heads=4, kv_heads=2, head_size=8)
LENGTH = 120  # No weight has a multiple of 15 in its shape.
WEIGHTS = jax.tree.map(lambda x: normal(*x.shape) / 4, scaling.weight_shapes(SMALL, layers=2, width=64))
BATCH = scaling.packed_batch(4, LENGTH, SMALL.vocabulary)
STEP = functools.partial(llama.train_step, head_size=SMALL.head_size, policy=pk.FP32)


def changes(result):
    loss, weights = result
    return loss, jax.tree.map(lambda new, old: np.asarray(new) - old, weights, WEIGHTS)


@functools.cache
def on_one_device():
    return changes(jax.jit(STEP)(WEIGHTS, BATCH))


@every_mesh
@either_axis_type
def test_matches_one_device_and_gathers_no_activation(sizes, kind):
    expected = on_one_device()
    with jax.set_mesh(mesh(kind, **sizes)):
        args = jax.device_put(WEIGHTS, llama.WEIGHTS), jax.device_put(BATCH, llama.TOKENS)
        compiled = jax.jit(STEP).lower(*args).compile()
        assert_close(changes(compiled(*args)), expected, tolerance=2e-4)
    with_tokens = {shape for shape in gathered_floats(compiled) if any(size % 15 == 0 for size in shape)}
    keys = 4 // (sizes["data"] * sizes["fsdp"]) * LENGTH * SMALL.kv_heads // sizes["tensor"] * SMALL.head_size
    assert {np.prod(shape) for shape in with_tokens} == ({keys} if sizes["context"] > 1 else set())


def test_without_the_declaration_activations_would_be_gathered():
    undeclared = functools.partial(llama.loss, head_size=SMALL.head_size, policy=pk.FP32)
    with jax.set_mesh(mesh(AUTO, data=1, fsdp=4, context=1, tensor=2)):
        args = jax.device_put(WEIGHTS, llama.WEIGHTS), jax.device_put(BATCH, llama.TOKENS)
        with warnings.catch_warnings(action="ignore"):
            compiled = jax.jit(undeclared).lower(*args).compile()
    assert any(LENGTH in shape for shape in gathered_floats(compiled))


@pytest.mark.parametrize("name", MESHES)
@either_axis_type
def test_is_clean_under_preflight(name, kind):
    """That lowers it too. The chips take turns, so that each meets a mesh of either type or both."""
    on = list(chips.TPUS)[(2 * list(MESHES).index(name) + (kind == EXPLICIT)) % len(chips.TPUS)]
    model = models.Model("Llama 3.2 3B", hidden=3072, vocabulary=128256, heads=24, kv_heads=8, head_size=128)

    def sharded(x, spec):
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=jax.NamedSharding(jax.sharding.get_abstract_mesh(), spec)
        )

    with pod(on, kind, **dict(zip(llama.MESH_AXES, MESHES[name], strict=True))):
        weights = jax.tree.map(sharded, scaling.weight_shapes(model, layers=2, width=8192), llama.WEIGHTS)
        batch = {key: sharded(x, llama.TOKENS) for key, x in scaling.packed_batch(4, 4096, model.vocabulary).items()}
        assert pk.preflight(llama.train_step, weights, batch, on=on).findings == []


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="the gradient of JAX's lookup gathers the whole batch")
def test_the_scaling_benchmark():
    few, many = (scaling.training_step("v5p", count, "FSDP × context") for count in (8, 256))
    assert many["peak GiB"] < few["peak GiB"] and 0 < few["of which between chips"] < few["ms"] < np.inf


def test_the_manual_shows_this_step():
    _, code = Path(llama.__file__).read_text(encoding="utf-8").split('"""\n\n', 1)
    assert code in (Path(__file__).parents[2] / "docs/sharding.md").read_text(encoding="utf-8")
