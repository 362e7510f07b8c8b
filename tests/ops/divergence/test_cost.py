"""Counted traffic and modelled time at real sizes. Nothing here is timed."""

import itertools
import math

import pytest

import pallas_kernels as pk
from benchmarks import divergence, run
from pallas_kernels.core import chips

SHAPES = ((1024, 4096), (2048, 32000), (4096, 50257), (1024, 262144))
CASES = {
    f"{name} {shape} {dtype}": divergence.case(name, shape, dtype)
    for name, shape, dtype in itertools.product(divergence.OPS, SHAPES, ("float32", "bfloat16"))
}
# For each pair of logits when every row is near, forward and training.
MOST_VECTOR_OPS = {"kl_div": (9, 15), "kl_div_with_logits": (62, 107), "jsd": (126, 177)}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_traffic_and_time_on_v6e(name):
    case = CASES[name]
    for which, most in zip(run.PASSES, MOST_VECTOR_OPS[case.spec.name], strict=True):
        cost = run.best_estimate(case, which, case.contenders[0], "v6e")[1]
        least = case.spec.minimum(case.spec.abstract_inputs(case.shape, case.dtype), which == "training").hbm_bytes
        assert least <= cost.hbm_bytes <= 1.05 * least and not cost.unseen
        assert cost.vector_ops <= most * math.prod(case.shape)
        assert cost.seconds <= 1.3 * max(cost.busy.values())
        if case.dtype == "float32" and (case.spec.function, case.shape, which) != (pk.jsd, (1024, 4096), "forward"):
            assert cost.best.seconds <= 1.15 * least / chips.TPUS["v6e"].hbm_bytes_per_second
