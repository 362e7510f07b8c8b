"""Every op under JAX's transforms. Each wrapper computes the same function, so it meets the same reference."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pallas_kernels import calls
from tests.helpers import check, equations, every_implementation, every_kernel, small_inputs, training_step


def mesh():
    return jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,))


def vmap(f, stacked, shared):
    return jax.vmap(f, (0, None))(stacked, shared)


def scan_of_remat(f, stacked, shared):
    return lax.scan(lambda _, x: (None, jax.checkpoint(f)(x, shared)), None, stacked)[1]


def shard_map_of_remat(f, stacked, shared):
    def local(stacked, shared):
        return jax.checkpoint(f)(jax.tree.map(lambda x: x[0], stacked), shared)[None]

    specs = {"in_specs": (jax.P("devices"), jax.P()), "out_specs": jax.P("devices")}
    return jax.shard_map(local, mesh=mesh(), **specs)(stacked, shared)


@every_kernel
@every_implementation
@pytest.mark.parametrize("transform", [vmap, scan_of_remat, shard_map_of_remat])
def test_transform(spec, implementation, transform):
    """The second operand is shared. The other arrays are stacked behind a different example."""

    def transformed(**inputs):
        call, arrays = calls.bind(spec.function, inputs, implementation=implementation)
        shared = {spec.operands[1]: arrays.pop(spec.operands[1])}
        stacked = jax.tree.map(lambda x: jnp.stack([jnp.flip(x), x]), arrays)
        return transform(lambda a, b: call(a | b), stacked, shared)[1]

    check(spec, small_inputs(spec), transformed)


@every_kernel
@every_implementation
def test_ambient_settings_change_no_bit(spec, implementation):
    step, arrays = training_step(spec, small_inputs(spec, "float32"), implementation=implementation)
    usual = jax.jit(step)(arrays)
    with jax.enable_x64(), jax.default_matmul_precision("bfloat16"):
        other = jax.jit(step)(arrays)
    for a, b in zip(jax.tree.leaves(usual), jax.tree.leaves(other), strict=True):
        assert a.dtype == b.dtype and jnp.array_equal(a, b)


@every_kernel
def test_a_frozen_argument_gets_no_gradient_written(spec):
    def written(wrt):
        step, arrays = training_step(spec, spec.abstract_inputs(), wrt, implementation="tpu")
        kernels = [eqn for eqn in equations(step, arrays) if eqn.primitive.name == "pallas_call"]
        return sum(x.aval.size for eqn in kernels for x in eqn.outvars)

    frozen = spec.abstract_inputs()[spec.operands[1]]
    assert written(spec.operands[:2]) - written(spec.operands[:1]) >= frozen.size


@every_kernel
def test_one_trace_differentiated_in_two_ways(spec):
    """JAX remembers a rule's residual structure from its latest use only."""
    call, arrays = calls.bind(spec.function, small_inputs(spec))
    shared = calls.Call(jax.jit(lambda **arrays: call(arrays)), ())
    first = shared.with_gradients(arrays)[1]
    shared.with_gradients(arrays, wrt=spec.operands[:1])
    again = calls.Call(jax.checkpoint(shared.function), ()).with_gradients(arrays)[1]
    for name, gradient in first.items():
        assert gradient.any() and jnp.allclose(again[name], gradient, rtol=0.01), name
