"""Counted traffic and modelled time at real sizes. Nothing here is timed."""

import pytest

import pallas_kernels as pk
from benchmarks import divergence, run
from pallas_kernels import chips

CASES = {f"{case.spec.name} {case.title}": case for case in divergence.cases() if not case.cpu_sized}


@pytest.mark.parametrize("name", CASES)
def test_traffic_and_time_on_v6e(name):
    case = CASES[name]
    for which in run.PASSES:
        cost = run.best_estimate(case, which, case.contenders[0], "v6e")[1]
        least = case.spec.minimum(case.spec.abstract_inputs(case.shape, case.dtype), which == "training").hbm_bytes
        assert least <= cost.hbm_bytes <= 1.05 * least and not cost.unseen
        if case.dtype == "float32" and (case.spec.function, case.shape, which) != (pk.jsd, (1024, 4096), "forward"):
            assert cost.best.seconds <= 1.15 * least / chips.TPUS["v6e"].hbm_bytes_per_second
