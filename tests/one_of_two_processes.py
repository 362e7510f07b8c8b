"""One side of `test_two_processes`: each process holds half of the vocabulary."""

import sys

import jax
import numpy as np

import pallas_kernels as pk
from pallas_kernels import sharding

address, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address)
mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
rng = np.random.default_rng(0)
hidden, kernel, labels = (
    rng.standard_normal((6, 8), np.float32),
    rng.standard_normal((8, 40), np.float32),
    7 * np.arange(6),
)
halves = jax.make_array_from_process_local_data(
    jax.NamedSharding(mesh, jax.P(None, "model")), np.split(kernel, 2, 1)[index]
)


def step(op, kernel, **axes):
    return jax.jit(jax.value_and_grad(lambda kernel: op(hidden, kernel, labels, reduction="sum", **axes)))(kernel)


loss, gradient = step(sharding.linear_cross_entropy, halves, mesh=mesh, class_axis="model")
expected, whole = step(pk.linear_cross_entropy, kernel)
assert jax.process_count() == 2 and not gradient.is_fully_addressable
np.testing.assert_allclose(loss.addressable_data(0), expected, rtol=1e-6)
np.testing.assert_allclose(gradient.addressable_data(0), np.split(np.asarray(whole), 2, 1)[index], atol=1e-5)
jax.distributed.shutdown()
