"""Every op under JAX's transforms. Each wrapper computes the same function, so it meets the same reference."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from pallas_kernels.analysis.compiler import lowering
from pallas_kernels.core import calls, chips
from pallas_kernels.core.signature import Kind
from tests.helpers import (
    check,
    equations,
    every_differentiable,
    every_family,
    every_implementation,
    every_kernel,
    skip_unless_offered,
    small_inputs,
    training_step,
    with_gradients_of,
)


def float_arrays(spec):
    inputs = spec.abstract_inputs()
    kinds = (Kind.OPERAND, Kind.FLOATS)
    return [name for name, argument in spec.signature.arguments.items() if argument.kind in kinds and name in inputs]


def shard_map_of_scan_of_vmap_of_remat(spec, mesh, implementation, check_vma=True, remat=jax.checkpoint):
    """The second float array, if there is one, is shared by all. The others are the last of eight examples."""

    def transformed(**inputs):
        call, arrays = calls.bind(spec.function, inputs, implementation=implementation)
        shared = {name: arrays.pop(name) for name in float_arrays(spec)[1:2]}
        stacked = jax.tree.map(lambda x: jnp.stack([jnp.flip(x)] * 7 + [x]).reshape(4, 2, *x.shape), arrays)

        def local(stacked, shared):
            return lax.map(jax.vmap(remat(lambda own: call(own | shared))), stacked)

        specs = {"in_specs": (jax.P("devices"), jax.P()), "out_specs": jax.P("devices")}
        outputs = jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs)(stacked, shared)
        return jax.tree.map(lambda x: x[-1, -1], outputs)

    return transformed


@pytest.mark.slow
@pytest.mark.structure
@every_kernel
@every_implementation
def test_shard_map_of_scan_of_vmap_of_remat(spec, implementation):
    skip_unless_offered(implementation, spec)
    # JAX's GPU interpreter mixes up two devices' barriers, and its effects cannot be differentiated under remat.
    devices, remat = (1, lambda f: f) if chips.INTERPRETING_GPU.value else (min(jax.device_count(), 2), jax.checkpoint)
    mesh = jax.make_mesh((devices,), ("devices",), (AxisType.Auto,))
    check(spec, small_inputs(spec), shard_map_of_scan_of_vmap_of_remat(spec, mesh, implementation, remat=remat))


@pytest.mark.slow
@pytest.mark.structure
@every_family
def test_the_same_without_check_vma(spec):
    mesh = jax.make_mesh((2,), ("devices",), (AxisType.Auto,))
    check(spec, small_inputs(spec), shard_map_of_scan_of_vmap_of_remat(spec, mesh, "interpret", check_vma=False))


@every_kernel
@pytest.mark.parametrize(("check_vma", "on"), [(True, "v5p"), (False, "v6e")])
def test_the_same_lowers_for_a_tpu(spec, check_vma, on):
    device = AbstractDevice(chips.TPUS[on].device_kind, chips.TPUS[on].info.num_cores, "tpu")
    mesh = AbstractMesh((2,), ("devices",), (AxisType.Auto,), abstract_device=device)
    call, arrays = calls.bind(shard_map_of_scan_of_vmap_of_remat(spec, mesh, "tpu", check_vma), spec.abstract_inputs())
    with jax.sharding.use_abstract_mesh(mesh):
        lowering.lower(with_gradients_of(spec, call), arrays, on=on, export=False)


@pytest.mark.slow
@every_kernel
def test_vmap_of_grad_lowers_for_a_tpu(spec):
    step, arrays = training_step(spec, spec.abstract_inputs(), config=spec.small_config)
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), arrays)
    lowering.lower(jax.vmap(step), stacked, on="v5e", export=False)


@pytest.mark.slow
@every_family
def test_ambient_settings_change_no_bit(spec):
    run = check(spec, small_inputs(spec, "float32"), implementation="xla", config=spec.small_config).rerun
    usual = run()
    with jax.enable_x64(), jax.default_matmul_precision("bfloat16"):
        other = run()
    for a, b in zip(jax.tree.leaves(usual), jax.tree.leaves(other), strict=True):
        assert a.dtype == b.dtype and jnp.array_equal(a, b)


@pytest.mark.slow
@every_kernel
@pytest.mark.parametrize(("implementation", "platform"), [("xla", "cpu"), ("interpret", "cpu"), ("tpu", "tpu")])
def test_strict_promotion(spec, implementation, platform):
    step, arrays = training_step(spec, spec.abstract_inputs(), implementation=implementation, config=spec.small_config)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), chips.targeting("v6e"):
        assert jax.jit(step).trace(arrays).lower(lowering_platforms=(platform,))


@every_kernel
def test_ambient_precision_does_not_reach_into_kernels(spec):
    """The divergences have no dot that it could reach."""
    step, arrays = training_step(spec, spec.abstract_inputs(), implementation="tpu")
    precisions = {eqn.params["precision"] for eqn in equations(step, arrays) if eqn.primitive.name == "dot_general"}
    multiplies = spec.minimum(spec.abstract_inputs(), False).matmul_flops > 0
    assert jax.config.jax_default_matmul_precision == "highest"
    assert precisions == ({(lax.Precision.DEFAULT,) * 2} if multiplies else set())


@every_kernel
def test_none_means_auto(spec):
    call, arrays = calls.bind(spec.function, spec.abstract_inputs(), implementation=None)
    with chips.targeting("v5e"):
        assert any(eqn.primitive.name == "pallas_call" for eqn in equations(call, arrays))


def kernel_outputs(step, arrays):
    return [[x.aval for x in eqn.outvars] for eqn in equations(step, arrays) if eqn.primitive.name == "pallas_call"]


@every_differentiable
def test_only_wanted_gradients_are_written_however_one_trace_is_reused(spec):
    """JAX remembers a rule's residual structure from its latest use only."""
    call, arrays = calls.bind(spec.function, spec.abstract_inputs(), implementation="tpu")
    traced = jax.jit(lambda **arrays: call(arrays))

    def written(function, wrt):
        return kernel_outputs(functools.partial(calls.BoundFunction(function, ()).with_gradients, wrt=wrt), arrays)[-1]

    names = [x for x in float_arrays(spec) if (spec.name, x) != ("moe", "weights")][:2]  # That one needs no kernel.
    both, one = written(traced, names), written(traced, names[:1])
    assert written(jax.checkpoint(traced), names) == both
    assert one != both or len(names) == 1 or not spec.skips_unwanted_gradients
