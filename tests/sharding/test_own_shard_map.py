"""The losses with `class_axis=`, inside a user's own `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels.core import calls
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import check

DEVICES = 8
LOSSES = [spec for spec in KERNELS.values() if spec.is_loss]
every_loss = pytest.mark.parametrize("spec", LOSSES, ids=lambda spec: spec.name)
both_modes = pytest.mark.parametrize("check_vma", [True, False])
CLASSES = 8 * DEVICES


def loss_inputs(spec):
    sizes = {"classes": CLASSES, "k": 4}
    inputs = spec.inputs(tuple(sizes.get(axis, 6) for axis in spec.axes), "float32")
    return inputs | ({"labels": np.arange(6) * 9, "hard_weight": np.float32(0.3)} if "distil" in spec.name else {})


def split_by_class(arrays):
    return {name: jax.P(None, "model") if np.shape(x)[1:] == (CLASSES,) else jax.P() for name, x in arrays.items()}


def mesh():
    return jax.make_mesh((DEVICES,), ("model",), (jax.sharding.AxisType.Auto,))


@pytest.mark.slow
@pytest.mark.structure
@every_loss
@pytest.mark.parametrize("implementation", ["interpret", "xla"])
def test_grad_outside_without_check_vma(spec, implementation):
    """The wrappers' tests cover the other mode."""

    def sharded(**inputs):
        call, arrays = calls.bind(spec.function, inputs, class_axis="model", implementation=implementation)
        specs = {"in_specs": (split_by_class(arrays),), "out_specs": jax.P()}
        return jax.shard_map(call, mesh=mesh(), check_vma=False, **specs)(arrays)

    check(spec, loss_inputs(spec), sharded)


@pytest.mark.slow
@every_loss
@both_modes
def test_grad_inside_is_that_of_plain_jax(spec, check_vma):
    """Without `check_vma`, each device differentiates its own copy of the loss, and a `psum` adds all of those."""
    call, arrays = calls.bind(spec.function, loss_inputs(spec), class_axis="model")
    reference, specs = calls.bind(spec.reference, loss_inputs(spec))[0], split_by_class(arrays)

    def plain(arrays):
        def whole(x, spec):
            placed = lax.dynamic_update_slice_in_dim(jnp.zeros((len(x), CLASSES)), x, lax.axis_index("model") * 8, 1)
            return lax.psum(placed, "model")

        return reference({name: whole(x, specs[name]) if any(specs[name]) else x for name, x in arrays.items()})

    def gradients(function):
        def local(arrays):
            found = calls.BoundFunction(lambda **arrays: function(arrays), ()).with_gradients(arrays)[1]
            # Replicated arguments are left with one device's share each, in an arbitrary split.
            return {name: x if check_vma or any(specs[name]) else lax.psum(x, "model") for name, x in found.items()}

        out_specs = {name: specs[name] for name, x in arrays.items() if calls.is_float(x)}
        return jax.jit(jax.shard_map(local, mesh=mesh(), in_specs=(specs,), out_specs=out_specs, check_vma=check_vma))

    got, expected = gradients(call)(arrays), gradients(plain)(arrays)
    for name, x in expected.items():
        np.testing.assert_allclose(got[name], x, atol=1e-5 * np.abs(x).max(), err_msg=name)


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize("name", ["jsd", "distillation_loss"])
def test_the_derivative_in_loss_weights(name, check_vma):
    spec = KERNELS[name]
    call, arrays = calls.bind(spec.function, loss_inputs(spec), class_axis="model")
    specs = {"in_specs": (split_by_class(arrays),), "out_specs": jax.P()}

    def slopes(function):
        def slope(w):
            return jnp.sin(
                calls.BoundFunction(lambda **x: function(x), ()).with_gradients(arrays, w)[1][spec.operands[1]]
            ).sum()

        return jax.jit(jax.grad(slope))(jnp.zeros(6).at[1].set(1))

    expected = slopes(calls.bind(spec.reference, loss_inputs(spec))[0])
    got = slopes(jax.shard_map(call, mesh=mesh(), check_vma=check_vma, **specs))
    np.testing.assert_allclose(got, expected, atol=1e-5)
