"""Counted traffic and modelled time at real sizes. Nothing here is timed."""

import itertools

import pytest

from benchmarks import divergence, run
from benchmarks.cases import PASSES
from tests.helpers import every_tpu

SHAPES = ((1024, 4096), (2048, 32000), (4096, 50257), (1024, 262144))
CASES = {
    f"{name} {shape} {dtype}": divergence.case(name, shape, dtype)
    for name, shape, dtype in itertools.product(divergence.OPS, SHAPES, ("float32", "bfloat16"))
}
# For each pair of logits, forward and training. A maximum of two packed bfloat16 values counts as two.
MOST_VECTOR_OPS = {
    "bfloat16": {"kl_div": (9, 15), "kl_div_with_logits": (30.5, 51), "jsd": (64, 105)},
    "float32": {"kl_div": (9, 15), "kl_div_with_logits": (51, 87), "jsd": (67, 109)},
}
MOST_PER_ROW = 40_000  # For merging its lanes.


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_traffic_and_time_on_v6e(name):
    case = CASES[name]
    rows, classes = case.shape
    for which, most in zip(PASSES, MOST_VECTOR_OPS[case.dtype][case.spec.name], strict=True):
        cost = run.best_estimate(case, which, case.contenders[0], "v6e")[1]
        least = case.spec.minimum(case.spec.abstract_inputs(case.shape, case.dtype), which == "training").hbm_bytes
        assert least <= cost.hbm_bytes <= 1.05 * least and not cost.unseen
        assert cost.vector_ops <= rows * (most * classes + MOST_PER_ROW * (classes < 32000))
        if classes >= 32000:  # Below that, starting a kernel is a large part of its time.
            optax = run.best_estimate(case, which, case.contenders[1], "v6e")[1]
            assert cost.seconds <= (1.05 if case.spec.name == "kl_div" else 0.95) * optax.best.seconds


@every_tpu
def test_kl_in_bfloat16_beats_optax(on):
    case = divergence.case("kl_div_with_logits", (4096, 128256), "bfloat16")
    for which, least in zip(PASSES, (1, 1) if on == "7x" else (1.9, 1.6), strict=True):
        ours, optax = (run.best_estimate(case, which, contender, on)[1] for contender in case.contenders)
        assert optax.best.seconds >= least * ours.seconds
