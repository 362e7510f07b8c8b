"""A row's bits never depend on the other rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.core import chips
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import every_implementation, every_tpu, skip_unless_offered

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((300, 1100), np.float32), RNG.standard_normal((3, 1100, 40), np.float32)
ORDER = RNG.permutation(300)


@pytest.mark.slow
@every_implementation
@pytest.mark.parametrize("policy", [pk.FP32, pk.BF16.with_output(jnp.float32), pk.INT8.with_output(jnp.float32)])
def test_alone_in_a_batch_permuted_and_in_any_group(implementation, policy):
    skip_unless_offered(implementation, policy=policy)
    options = {"policy": policy, "implementation": implementation}
    matmul = functools.partial(pk.matmul, **options)
    whole = np.asarray(matmul(X, W[1]))
    np.testing.assert_array_equal(matmul(X[177], W[1]), whole[177])
    np.testing.assert_array_equal(matmul(X[ORDER], W[1]), whole[ORDER])
    np.testing.assert_array_equal(matmul(X.reshape(3, 100, -1), W)[1], whole[100:200])
    replay = jax.jit(functools.partial(pk.grouped_dense, **options)).lower(X, W, np.zeros(3, np.int32)).compile()
    for before, size in ((0, 300), (7, 1), (131, 150), (0, 300)):
        rows = np.s_[before : before + size]
        np.testing.assert_array_equal(replay(X, W, np.int32([before, size, 0]))[rows], whole[rows])


def test_xlas_own_dot_is_not_invariant():
    assert not np.array_equal(jnp.dot(X[177:178], W[1])[0], jnp.dot(X, W[1])[177])


@every_tpu
def test_the_order_of_sums_ignores_rows_and_groups(on):
    spec = KERNELS["grouped_dense"]
    with chips.targeting(on):
        shapes = [(rows, 14336, 4096, groups) for rows in (1, 300, 65536) for groups in (1, 64)]
        assert len({(c.k, c.compute_m) for c in (spec.config(spec.abstract_inputs(shape)) for shape in shapes)}) == 1
