"""What a newer JAX emits compiles, or is unseen. CI runs this file on each JAX that we support."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.ops.registry import KERNELS
from tests.helpers import training_step
from tests.mosaic import tools
from tests.mosaic.small_kernels import case
from tests.mosaic.tools import array

pytestmark = pytest.mark.mosaic

_reciprocal = getattr(pltpu, "reciprocal", None) or pl.reciprocal  # It has moved.


def verdicts(cases):
    return tools.verdicts({x.name: tools.traced(x, *x.inputs, on="v6e") for x in cases}, "v6e")


def test_newer_constructs_are_translated():
    def traces_a_value(i, x):
        pltpu.trace_value("step", i)
        return x[...]

    bodies = {
        "a sum to a scalar": lambda i, x: x[...] + x[...].sum(),
        "a maximum to a scalar": lambda i, x: x[...] - x[...].max(),
        "a reciprocal": lambda i, x: _reciprocal(x[...].astype(jnp.float32), approx=True),
        "unsigned integers": lambda i, x: (x[...].astype(jnp.uint32) + 1).astype(jnp.float32),
        "a traced value": traces_a_value,
    }
    cases = [case(name, body, dtype, (128, 128)) for name, body in bodies.items() for dtype in ("float32", "bfloat16")]
    if jax.__version_info__ < (0, 12):  # Pallas itself refuses this one there.
        cases = [x for x in cases if not x.name.startswith("a maximum to a scalar of bfloat16")]
    if jax.__version_info__ >= (0, 11):
        cases.append(
            case("three passes", lambda i, x: jnp.dot(x[...], x[...], precision="high"), "float32", (128, 128))
        )
    tools.assert_compiled(verdicts(cases))


def test_what_has_no_translation_is_unseen():
    def batched_in_the_middle(i, x):
        return jnp.einsum("ibj,kbj->bik", x[...], x[...])

    cases = [
        case("a newer product", batched_in_the_middle, "float32", (16, 8, 128)),
        case("a newer type", lambda i, x: x[...].astype(jnp.float8_e8m0fnu), "float32", (32, 128)),
    ]
    assert [verdict.finding.kind for (verdict,) in verdicts(cases).values()] == ["unseen", "unseen"]


def double(x_ref, out_ref):
    out_ref[...] = x_ref[...] * 2


def test_a_pipeline_inside_a_kernel():
    blocks = [pl.BlockSpec((8, 256), lambda i: (i, 0))]

    def body(x_ref, out_ref):
        pltpu.emit_pipeline(double, grid=(8,), in_specs=blocks, out_specs=blocks)(x_ref, out_ref)

    def pipelined(x):
        make = pltpu.TensorCoreMesh if jax.__version_info__ >= (0, 11) else pltpu.create_tensorcore_mesh
        return pl.kernel(body, out_type=array(64, 256), mesh=make(axis_name="core", num_cores=1))(x)

    tools.assert_compiled(tools.verdicts({"pipelined": tools.traced(pipelined, array(64, 256), on="v6e")}, "v6e"))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_copy_between_devices(axis_type):
    mesh = jax.make_mesh((4,), ("ring",), (axis_type,))

    def kernel(x_ref, out_ref, sent, received):
        neighbour = {"ring": (lax.axis_index("ring") + 1) % 4}
        copy = pltpu.make_async_remote_copy(x_ref, out_ref, sent, received, device_id=neighbour)
        copy.start()
        copy.wait_send()
        copy.wait_recv()

    call = pl.pallas_call(kernel, array(8, 128), scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)
    shifted = jax.shard_map(call, mesh=mesh, in_specs=jax.P("ring"), out_specs=jax.P("ring"), check_vma=False)
    x = array(32, 128).update(sharding=jax.NamedSharding(mesh, jax.P("ring")))
    tools.assert_compiled(tools.verdicts({"shifted": tools.traced(shifted, x, on="v6e")}, "v6e"))


def test_our_own_kernels():
    steps = {name: training_step(x, x.abstract_inputs(), config=x.small_config) for name, x in KERNELS.items()}
    tools.assert_compiled(tools.verdicts({name: tools.traced(*x, on="v5e") for name, x in steps.items()}, "v5e"))
