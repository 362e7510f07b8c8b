"""What the suites share."""

import functools

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.analysis import walker
from pallas_kernels.core import calls, chips
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.testing import verdicts

every_kernel = pytest.mark.parametrize("spec", KERNELS.values(), ids=KERNELS)
_TRAINED = {name: spec for name, spec in KERNELS.items() if spec.trained}
every_differentiable = pytest.mark.parametrize("spec", _TRAINED.values(), ids=_TRAINED)
# One op from each folder of kernels, for what that folder's ops do with the same code.
_FAMILIES = {spec.function.__module__: spec for spec in KERNELS.values() if spec.name != "matmul"}.values()
every_family = pytest.mark.parametrize("spec", list(_FAMILIES), ids=lambda spec: spec.name)
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
every_implementation = pytest.mark.parametrize("implementation", ["interpret", "xla", GPU])
without_gpu = pytest.mark.parametrize("implementation", ["interpret", "xla"])
MOSAIC_GPU_OPS = tuple(name for name, spec in KERNELS.items() if spec.gpu_library == "Mosaic GPU")
every_tpu = pytest.mark.parametrize("on", chips.TPUS)


def skip_unless_offered(implementation, spec=None, policy=None):
    """Other tests check that "gpu" refuses these."""
    if implementation == "gpu" and (
        (spec and spec.name not in MOSAIC_GPU_OPS) or (policy and policy.scaling == "channel")
    ):
        pytest.skip("no Mosaic GPU kernel")


@functools.cache
def small_inputs(spec, dtype=None):
    with jax.ensure_compile_time_eval():  # The first call may come from inside a trace.
        return spec.inputs(dtype=dtype)


def check(spec, inputs, function=None, **options):
    """Asserts that the op, or `function` in its place, matches the op's reference."""
    found = verdicts.compare(spec, inputs, function, **options)
    assert found.passed, str(found)
    return found


def training_step(spec, inputs, wrt=None, **options):
    """A function of the arrays that gives the output and the gradients of `wrt`, and those arrays."""
    call, arrays = calls.bind(spec.function, inputs, **options)
    return functools.partial(call.with_gradients, wrt=spec.wrt if wrt is None else wrt), arrays


def with_gradients_of(spec, call):
    """`call.with_gradients`, or for an op that has none, its forward pass in that form."""
    return functools.partial(call.with_gradients, wrt=spec.wrt)


def floats_of(outputs):
    """The output that has a gradient. Any indices come before it, and a cache after it."""
    leaves = jax.tree.leaves(outputs, is_leaf=lambda x: isinstance(x, pk.KVCache))
    return [x for x in leaves if not isinstance(x, pk.KVCache)][-1]


def equations(function, *args):
    """Every equation that `function` traces to, however deeply nested."""
    return list(walker.equations(jax.make_jaxpr(function)(*args)))
