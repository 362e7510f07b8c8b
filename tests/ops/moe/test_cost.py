"""Counted traffic and modelled time. Nothing here is timed."""

import pytest

from benchmarks import moe, run, scaling
from pallas_kernels.core import chips
from tests.helpers import every_tpu

pytestmark = pytest.mark.slow


def forward(case, on, contender=0):
    return run.best_estimate(case, "forward", case.contenders[contender], on)[1]


def least_bytes(case):
    return case.spec.minimum(case.spec.abstract_inputs(case.shape), False).hbm_bytes


@every_tpu
def test_the_forward_pass_moves_little_more_than_the_weights(on):
    case = moe.case(moe.MAIN)
    assert forward(case, on).hbm_bytes <= 1.7 * least_bytes(case)  # The target. docs/benchmarks.md has the figures.


@pytest.mark.parametrize("tokens", [1, 64])
def test_decoding_reads_only_the_chosen_experts_at_nine_tenths_of_the_bandwidth(tokens):
    case = moe.case((tokens, *moe.MAIN[1:]))
    assert least_bytes(case) / forward(case, "v6e").seconds >= 0.9 * chips.TPUS["v6e"].sustained_bytes_per_second


def test_quantised_weights_halve_the_time_to_decode():
    case = moe.by_weights((16, *moe.MAIN[1:]))
    unquantised, *others = (forward(case, "v6e", i).seconds for i in range(len(case.contenders)))
    assert max(others) <= 0.6 * unquantised


def test_sending_tokens_beats_replicating_them():
    found = scaling.expert_traffic(32)
    assert 1 <= found["over the minimum"] < 1.3 and found["over replicated tokens"] < 0.25
