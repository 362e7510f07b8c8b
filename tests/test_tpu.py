"""What can be known of the TPU kernels without a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.analysis.compiler import lowering
from pallas_kernels.analysis.cost import memory
from pallas_kernels.core import backend, calls, chips
from pallas_kernels.ops.registry import KERNELS
from tests import real_sizes
from tests.helpers import (
    check,
    equations,
    every_family,
    every_kernel,
    every_tpu,
    small_inputs,
    training_step,
    with_gradients_of,
)


@pytest.mark.structure
@every_kernel
def test_strict_interpreter(spec):
    with testing.strict_interpreter():
        check(spec, small_inputs(spec), implementation="tpu", config=spec.small_config)


def test_strict_interpreter_catches_a_race():
    def kernel(out_ref):
        pltpu.sync_copy(out_ref.at[pl.ds(8, 8)], out_ref.at[pl.ds(0, 8)])

    parallel = pltpu.CompilerParams(dimension_semantics=("parallel",))
    out = jax.ShapeDtypeStruct((16, 128), jnp.float32)
    with pytest.raises(Exception, match=r"(?i)race"), testing.strict_interpreter():
        spec = pl.BlockSpec(memory_space=pl.ANY)
        pl.pallas_call(kernel, out, grid=(2,), out_specs=spec, compiler_params=parallel)().block_until_ready()


@pytest.mark.slow
@every_kernel
@every_tpu
def test_preflight_at_real_sizes(spec, on):
    """The shapes take turns, such that the last meets the two chips with the least VMEM, one in each dtype."""
    index, dtype = {"v5e": (0, "float32"), "v5p": (-1, "bfloat16"), "v6e": (1, "bfloat16"), "7x": (-1, "float32")}[on]
    inputs = spec.abstract_inputs(spec.real_shapes[index % len(spec.real_shapes)], dtype)
    assert pk.preflight(*training_step(spec, inputs), on=on).findings == []


@pytest.mark.slow
@every_kernel
def test_passes_under_emulation(spec):
    """The chips take turns. `python -m tpu_bridge --emulate` in CI runs every kernel on the roughest."""
    on = list(chips.TPUS)[list(KERNELS).index(spec.name) % len(chips.TPUS)]
    for seed in range(8):
        check(spec, spec.inputs(dtype="float32", seed=seed), emulate=on, seed=seed)


@every_kernel
def test_lowers_with_x64_and_float16(spec):
    with jax.enable_x64():
        lowering.lower(*training_step(spec, spec.abstract_inputs(dtype="float16"), config=spec.small_config), on="v5e")


@every_kernel
def test_tpu_does_not_fall_back_on_a_cpu(spec):
    with pytest.raises(ValueError, match="interpret"):
        spec.function(**small_inputs(spec), implementation="tpu")


@every_tpu
def test_auto_follows_the_device(on):
    assert backend.resolve("auto").implementation == "xla"
    with chips.targeting(on):
        assert backend.resolve("auto") == backend.Backend("tpu", chips.TPUS[on], chips.TPUS[on].ulps, "tpu")


def on_a_tpu(kind, cores=1):
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(kind, cores, "tpu")))


def has_kernel(function, *args):
    return any(eqn.primitive.name == "pallas_call" for eqn in equations(function, *args))


@every_kernel
@pytest.mark.parametrize("kind", ["TPU v3", "TPU v4", "TPU v99"])
def test_old_and_unknown_chips_get_xla(spec, kind):
    step, arrays = training_step(spec, spec.abstract_inputs())
    with on_a_tpu(kind):
        assert not has_kernel(step, arrays)


def test_an_unknown_chip_refuses_the_kernels():
    with on_a_tpu("TPU v99"), pytest.raises(ValueError, match=r"'tpu' needs a chip that JAX knows, got 'TPU v99'"):
        pk.jsd(jnp.ones(2), jnp.ones(2), implementation="tpu")


@pytest.mark.slow
@every_family
def test_arrays_that_are_kept_on_the_host_run_there(spec):
    call, arrays = calls.bind(spec.function, small_inputs(spec))
    expected = with_gradients_of(spec, call)(arrays)
    on_the_host = jax.device_put(arrays, jax.devices("cpu")[0])
    with on_a_tpu("TPU v5 lite"):
        assert has_kernel(call, arrays)
        got = with_gradients_of(spec, call)(on_the_host)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, got, expected))


def test_a_traced_array_on_a_tpu_mesh_gets_the_kernel():
    mesh = AbstractMesh((1,), ("x",), (AxisType.Explicit,), abstract_device=AbstractDevice("TPU v5p", 2, "tpu"))
    x = jax.ShapeDtypeStruct((8, 128), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    assert "pallas_call" in str(jax.jit(pk.jsd).trace(x, x).jaxpr)


def assert_fits_vmem(spec, inputs, wrt, on, description):
    with chips.targeting(on):
        kernels = [eqn for eqn in equations(*training_step(spec, inputs, wrt)) if eqn.primitive.name == "pallas_call"]
    assert kernels
    for kernel in kernels:
        assert sum(memory.needed(kernel, "vmem").values()) <= chips.TPUS[on].vmem_budget, (on, description)


@pytest.mark.slow
@every_kernel
def test_default_tiles_fit_vmem_at_the_sizes_of_real_models(spec):
    for seed in range(12):
        on, inputs, wrt, description = real_sizes.draw(spec, seed)
        assert_fits_vmem(spec, inputs, wrt, on, description)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "policy", "on"),
    [
        ("grouped_dense", (32768, 7168, 2048, 8), "bfloat16", pk.INT8, "7x"),  # No 8-bit path: the weights are widened.
        ("grouped_dense", (32768, 7168, 2048, 8), "bfloat16", pk.FP8, "v5p"),
        ("grouped_dense", (4096, 1408, 14336, 8), "float32", pk.BF16X3, "v5p"),  # Three products are alive at once.
        ("linear_cross_entropy", (4096, 16384, 262144), "float32", None, "7x"),
        ("distillation_loss", (4096, 16384, 16384, 262144), "float32", pk.BF16X3, "v5p"),  # The most that any needs.
    ],
)
def test_default_tiles_fit_vmem_at_the_extremes(name, shape, dtype, policy, on):
    spec = KERNELS[name]
    assert_fits_vmem(spec, spec.abstract_inputs(shape, dtype) | {"policy": policy}, None, on, shape)


@pytest.mark.slow
@every_kernel
@pytest.mark.parametrize("policy", [pk.BF16, pk.BF16X3], ids=repr)
def test_lowers_when_every_size_is_one(spec, policy):
    inputs = spec.abstract_inputs((1,) * len(spec.axes), policy.operand_dtype)
    lowering.lower(*training_step(spec, inputs | {"policy": policy}), on="v6e", export=False)


@pytest.mark.slow
@pytest.mark.structure
def test_two_cores_when_most_groups_share_the_first_tile():
    spec = KERNELS["grouped_dense"]
    inputs = spec.inputs((100, 8, 8, 6)) | {"group_sizes": np.int32([2, 2, 2, 2, 2, 90])}
    with chips.targeting("v5p"), testing.strict_interpreter():
        check(spec, inputs, config=spec.small_config)


@pytest.mark.slow
@every_kernel
def test_lowers_with_x64_at_a_real_size(spec):
    """Only large tiles have unrolled loops."""
    with jax.enable_x64():
        lowering.lower(*training_step(spec, spec.abstract_inputs(spec.real_shapes[0])), on="v6e", export=False)
