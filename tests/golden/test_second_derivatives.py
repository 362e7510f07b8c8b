"""A gradient can be differentiated in its cotangent. Any other second derivative raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.core import calls
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import (
    every_differentiable,
    every_implementation,
    floats_of,
    skip_unless_offered,
    small_inputs,
    without_gpu,
)
from tests.ops.attention.cases import EVERY_OPTION
from tests.ops.fused_loss.cases import CASES as FUSED


def weighted_slopes(function, inputs, **options):
    """The derivative in w of ⟨grad Σ w·outputs, direction⟩, where w is nearly all 0."""

    def differentiable(**inputs):
        return [x for x in jax.tree.leaves(function(**inputs)) if calls.is_float(x)]

    call, arrays = calls.bind(differentiable, inputs, **options)
    floats = {name: x for name, x in arrays.items() if not isinstance(x, tuple) and calls.is_float(x)}
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda x: rng.standard_normal(x.shape).astype(x.dtype), floats)

    def slope(w, arrays):
        def loss(moved):
            products = jax.tree.map(lambda w, out: jnp.where(jnp.isinf(out), 0, w * out).sum(), w, call(arrays | moved))
            return sum(jax.tree.leaves(products))

        gradients = jax.grad(loss)({name: arrays[name] for name in floats})
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradients, direction)))

    def weights(out):
        return jnp.zeros(out.size).at[out.size // 2].set(1e-9).reshape(out.shape)

    return jax.jit(jax.grad(slope))(jax.tree.map(weights, jax.eval_shape(call, arrays)), arrays)


def assert_slopes_match(spec, inputs, **options):
    got, expected = weighted_slopes(spec.function, inputs, **options), weighted_slopes(spec.reference, inputs)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-5 * np.abs(y).max(), equal_nan=False)


@pytest.mark.slow
@every_differentiable
@every_implementation
def test_a_gradient_has_a_derivative_in_the_loss_weights(spec, implementation):
    skip_unless_offered(implementation, spec)
    assert_slopes_match(spec, small_inputs(spec, "float32"), implementation=implementation, config=spec.small_config)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FUSED, "attention", "each term of kl_div"])
def test_and_so_with_every_option(name):
    kl_div = KERNELS["kl_div"]
    others = {"attention": EVERY_OPTION, "each term of kl_div": (kl_div, small_inputs(kl_div) | {"reduction": "none"})}
    spec, inputs = (FUSED | others)[name]
    assert_slopes_match(spec, inputs, config=spec.small_config)


@pytest.mark.slow
@every_differentiable
@without_gpu
def test_a_hessian_raises(spec, implementation):
    call, arrays = calls.bind(spec.function, small_inputs(spec, "float32"), implementation=implementation)
    x = arrays[spec.operands[0]]
    gradient = jax.grad(lambda x: floats_of(call(arrays | {spec.operands[0]: x})).sum())
    with pytest.raises(NotImplementedError, match="no second derivative in their own arguments"):
        jax.eval_shape(jax.grad(lambda x: jnp.square(gradient(x)).sum()), x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(lambda x: jax.jvp(gradient, (x,), (x,))).lower(x)


@without_gpu
def test_a_value_from_an_inner_derivative_still_has_its_gradient(implementation):
    """First-order meta-learning does this."""
    spec = KERNELS["kl_div_with_logits"]
    student, teacher, _ = small_inputs(spec).values()

    def loss(student):
        return spec.function(student, teacher, reduction="sum", implementation=implementation)

    nested = jax.jit(jax.grad(lambda student: jax.value_and_grad(loss)(student)[0]))
    np.testing.assert_array_equal(nested(student), jax.jit(jax.grad(loss))(student))
