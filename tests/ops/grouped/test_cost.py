"""Counted work and modelled time. Nothing here is timed."""

import numpy as np
import pytest

import pallas_kernels as pk
from benchmarks import grouped, peers, run
from benchmarks.cases import Contender
from pallas_kernels import testing
from pallas_kernels.core import chips
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import check, every_tpu, training_step

SPEC = KERNELS["grouped_dense"]
MAIN = grouped.case((32768, 2048, 1024, 64))
DECODE = grouped.case((64, 2048, 1024, 128))


def cost(case, which, on):
    least = SPEC.minimum(SPEC.abstract_inputs(case.shape), which == "training")
    found = run.best_estimate(case, which, case.contenders[0], on)[1]
    return found, found.hbm_bytes / least.hbm_bytes, found.matmul_flops / least.matmul_flops


@pytest.mark.slow
@every_tpu
def test_beats_both_of_megabloxs_tilings(on):
    forward, hbm, mxu = cost(MAIN, "forward", on)
    assert hbm <= 1.1 and mxu <= 1.25 and forward.steps <= 130 and cost(MAIN, "training", on)[2] <= 1.25
    rival = Contender("megablox", {m: peers.megablox((m, 2048, 1024)) for m in (128, 256)})
    assert forward.seconds <= 0.85 * run.best_estimate(MAIN, "forward", rival, on)[1].seconds


def test_decoding_reads_no_empty_expert():
    used = np.count_nonzero(SPEC.abstract_inputs(DECODE.shape)["group_sizes"])
    assert used < 64 and cost(DECODE, "forward", "v6e")[0].hbm_bytes < (used + 1) * 2048 * 1024 * 2


def test_decoding_reads_at_most_one_block_of_rows_again_for_each_expert():
    """Copies move 16 rows, so experts that share a block each read it. Here that is 1.5% over the minimum."""
    inputs = SPEC.abstract_inputs(DECODE.shape)
    read_again = np.count_nonzero(inputs["group_sizes"]) * 16 * 2048 * 2
    assert cost(DECODE, "forward", "v6e")[0].hbm_bytes <= SPEC.minimum(inputs, False).hbm_bytes + read_again


@pytest.mark.slow
@pytest.mark.structure
def test_two_cores_share_rows_and_groups_without_a_race():
    inputs = SPEC.inputs((100, 96, 72, 4)) | {"group_sizes": np.int32([0, 70, 9, 0])}
    with chips.targeting("v5p"), testing.strict_interpreter():
        check(SPEC, inputs, config=pk.GroupedConfig(32, 128, 128, 16, 128, 128, 32, 128, 128))


def test_float16_fits_as_the_float32_that_it_becomes():
    step = training_step(SPEC, SPEC.abstract_inputs((8192, 4096, 14336, 8), "float16"))
    assert pk.estimate(*step, on="7x").vmem_bytes <= chips.TPUS["7x"].vmem_budget
