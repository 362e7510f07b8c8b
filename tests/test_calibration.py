"""The cost model agrees with real timings, and the fit finds the rates that made some."""

import dataclasses

import numpy as np
import pytest

from benchmarks import calibration, fitting, timings, tokamax_kernels
from pallas_kernels.analysis.cost import timeline
from pallas_kernels.analysis.cost.usage import Usage
from pallas_kernels.core import chips

needs_tokamax = pytest.mark.skipif(not tokamax_kernels.is_installed(), reason="Needs the tokamax extra.")


def with_rates(on, **rates):
    return dataclasses.replace(chips.TPUS[on], rates=chips.TPUS[on].rates._replace(**rates))


@needs_tokamax
def test_the_halves_share_no_shape_and_leave_no_timing_out():
    fit, held_out = (timings.sample("gmm_v2", "v6e", half, 1000) for half in ("fit", "held out"))
    assert fit and held_out and not {x.sizes for x in fit} & {x.sizes for x in held_out}
    assert sorted(fit + held_out) == sorted(timings.timings("gmm_v2", "v6e"))


@needs_tokamax
@pytest.mark.parametrize(("kernel", "on"), [("gmm_v2", "7x"), ("flash attention", "v5p"), ("cross-entropy", "v6e")])
def test_a_held_out_timing_is_met_and_is_missed_at_half_the_clock_rate(kernel, on):
    (timing,) = timings.sample(kernel, on, "held out", 1)
    ratio = calibration.ratio(timing)
    assert ratio == pytest.approx(1, abs=calibration.MOST_MEDIAN_ERROR)

    recording = fitting.record(timing)
    assert recording.seconds(chips.TPUS[on]) / timing.seconds == pytest.approx(ratio, rel=0.01)
    slow = with_rates(on, hertz=chips.TPUS[on].rates.hertz / 2)
    assert recording.seconds(slow) / timing.seconds > 1 + calibration.NEAR


def test_the_fit_finds_the_rates_that_made_the_timings():
    chip = with_rates("v6e", hbm_share=0.6, mxu_share=0.7)

    def recording(usage):
        untimed = fitting.Recording(timings.Timing("", "v6e", "", "", 0), [], [[[timeline.Work(usage, usage)]]])
        untimed.fusions.append(Usage(hbm_bytes=usage.hbm_bytes))
        return untimed._replace(timing=untimed.timing._replace(seconds=untimed.seconds(chip)))

    amounts = np.random.default_rng(0).uniform(size=(40, 2)) ** 3
    found = fitting.fit([recording(Usage(hbm_bytes=1e10 * a, mxu_seconds=1e-2 * b)) for a, b in amounts])
    assert list(found) == ["v6e"]
    assert (found["v6e"].hbm_share, found["v6e"].mxu_share) == pytest.approx((0.6, 0.7), rel=0.02)


@pytest.mark.parametrize(
    ("ratios", "verdict"), [([0.95] * 9 + [2], "met"), ([0.95] * 8 + [2] * 2, "missed"), ([0.85] * 10, "missed")]
)
def test_a_row_needs_both_targets(ratios, verdict):
    assert calibration.summary(ratios)[-1] == verdict
