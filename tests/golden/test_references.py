"""The float32 references against NumPy float64."""

import jax
import numpy as np
import pytest

from pallas_kernels import FP32
from pallas_kernels.analysis.numerics import tolerance
from pallas_kernels.core import calls, chips
from tests.helpers import every_kernel, floats_of, small_inputs, with_gradients_of


@pytest.mark.slow
@every_kernel
def test_reference_matches_float64(spec):
    call, arrays = calls.bind(lambda **x: floats_of(spec.reference(**x)), small_inputs(spec, "float32"))
    oracle = calls.BoundFunction(spec.oracle, call.static)
    exact = jax.tree.map(lambda x: np.asarray(x, np.float64 if calls.is_float(x) else None), arrays)
    rng = np.random.default_rng(0)
    expected = floats_of(oracle(exact))
    cotangent = rng.standard_normal(expected.shape).astype(np.float32)
    derive = jax.jit(
        lambda *args: tolerance.derive(with_gradients_of(spec, call), args, FP32, chips.CPU_ULPS, tolerance.Rounding())
    )
    output, gradients = derive(arrays, cotangent)

    assert np.all(np.abs(np.asarray(output.value) - expected) <= np.asarray(output.tolerance()))
    for name, found in gradients.items():
        gradient = np.asarray(found.value)
        step = 1e-6 * exact[name] * rng.standard_normal(gradient.shape)
        ahead, behind = (floats_of(oracle(exact | {name: exact[name] + sign * step})) for sign in (1, -1))
        slope = np.vdot(cotangent, ahead - behind) / 2
        room = np.sum(np.asarray(found.tolerance()) * np.abs(step))
        assert abs(np.vdot(gradient, step) - slope) <= room < abs(slope) / 10, name
