import dataclasses
import json
import subprocess
import sys

import pytest

from pallas_kernels.core import chips
from pallas_kernels.core.op import declares
from pallas_kernels.core.precision import FP32
from pallas_kernels.core.spec import Control
from pallas_kernels.ops import registry
from pallas_kernels.testing import timing
from tpu_bridge import Report, devices, runner, tuning

KL = registry.KERNELS["kl_div"]


def test_as_a_real_process():
    command = [sys.executable, "-m", "tpu_bridge", "--kernel", "kl_div", "--input", "sample", "--output", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    (result,) = report["results"]
    assert (report["format"], report["device"]["platform"], done.stderr) == (1, "cpu", "")
    assert [result[key] for key in ("kernel", "policy", "implementation", "status")] == [
        "kl_div",
        "FP32",
        "interpret",
        "pass",
    ]
    assert 0 < result["budget_used"] < 1 and result["time"]["on"] == "interpreter"
    assert [check["name"] for check in result["checks"]] == ["output", "grad log_predictions", "grad targets"]
    assert result["lowers"] == dict.fromkeys(chips.TPUS, True)
    assert result["loss"]["values"] == pytest.approx([0.426707011, 0.055935267], rel=2e-6)


def test_table(bridge):
    outcome = bridge("--kernel", "kl_div", "--policy", "bf16", "--shape", "3x200", "--seed", 5)
    assert outcome.code == 0
    for text in ("3x200", "policy BF16", "interpret", "PASS", "grad targets", "in the interpreter", "7x yes"):
        assert text in outcome.out


def test_list_kernels(bridge):
    assert all(name in bridge("--list-kernels").out for name in registry.KERNELS)
    assert bridge("--list-kernels", "--output=json").json["kernels"][0]["required"] == ["log_predictions", "targets"]


def test_controls_pass_only_if_caught(bridge, monkeypatch):
    spec = dataclasses.replace(KL, controls=(*KL.controls, Control("harmless", KL.function)))
    monkeypatch.setitem(registry.KERNELS, "kl_div", spec)
    outcome = bridge("--kernel=kl_div", "--controls", "--output=json")
    assert outcome.code == 1
    assert [result["status"] for result in outcome.json["results"]] == ["pass"] * len(KL.controls) + ["fail"]


def test_a_mismatch_or_a_crash_fails_and_the_rest_go_on(bridge, monkeypatch):
    @declares(FP32)
    def nan(**inputs):
        return KL.function(**inputs) * float("nan")

    @declares(FP32)
    def crash(**inputs):
        raise RuntimeError("Mosaic failed to compile\nand said much more")

    for op in (nan, crash):
        monkeypatch.setitem(registry.KERNELS, op.__name__, dataclasses.replace(KL, function=op))
    outcome = bridge("--kernel=crash,nan,kl_div", "--output=json")
    results = outcome.json["results"]
    assert outcome.code == 1 and [result["status"] for result in results] == ["fail", "fail", "pass"]
    assert results[0]["error"] == "RuntimeError: Mosaic failed to compile" and results[1]["budget_used"] is None


def test_mesh(bridge):
    outcome = bridge("--kernel=kl_div", "--mesh=2x3", "--output=json")
    assert outcome.code == 0 and outcome.json["device"]["mesh"] == {"data": 2, "model": 3, "sequence": 1}
    assert outcome.json["results"][0]["shape"] == [20, 2502]


def test_a_report_renders_in_a_notebook():
    result = {
        "kernel": "<b>",
        "shape": [1],
        "policy": "FP32",
        "implementation": "xla",
        "status": "fail",
        "error": "[red]",
    }
    html = Report(devices.describe(), [result])._repr_mimebundle_([], [])["text/html"]
    assert "&lt;b&gt;" in html and "[red]" in html


def test_emulation(bridge):
    outcome = bridge("--kernel=kl_div", "--emulate=h100", "--controls", "--output=json")
    caught = {result["control"]: result["budget_used"] for result in outcome.json["results"]}
    assert outcome.code == 0 and caught["unpinned f32 reference"] > 1
    assert "emulating v5p" in bridge("--kernel=kl_div", "--emulate=v5p").out


def test_tuning_keeps_the_fastest_tiles_that_are_right(monkeypatch):
    @declares(FP32)
    def wrong_when_tall(config, implementation, **inputs):
        return KL.function(**inputs) + (config.rows >= 32)

    monkeypatch.setattr(tuning, "training_step", lambda spec, given, config, **_: 1 / config.rows)
    monkeypatch.setattr(timing, "measure", lambda steps: {"step": timing.Timing(steps["step"], 0)})
    spec = dataclasses.replace(KL, function=wrong_when_tall, config=lambda _: KL.small_config)
    found = tuning.search(spec, KL.inputs(), "interpret")
    assert found["config"] == repr(dataclasses.replace(KL.small_config, rows=16))
    assert [x["rejected"][:12] for x in found["tried"] if "rejected" in x] == ["wrong result"]


def test_the_race_against_xla_that_accelerators_get(monkeypatch):
    def measure(steps):
        assert all(step()[1].keys() == {"log_predictions"} for step in steps.values())
        return {"interpret": timing.Timing(2e-6, 0), "xla": timing.Timing(6e-6, 0)}

    monkeypatch.setattr(timing, "measure", measure)
    with chips.targeting("v5e"):
        found = runner.race(KL, KL.inputs(), "interpret")
    least_seconds = 4 * 20 * 2500 * 4 / 820e9  # Three arrays are read, and one is written.
    assert [found["speedup_over_xla"], found["share_of_peak"]] == pytest.approx([3, least_seconds / 2e-6])


@pytest.mark.slow
def test_a_shape_alone_runs_every_kernel_that_it_fits(bridge):
    outcome = bridge("--shape=64x64x64", "--output=json", "--implementation=xla")
    ran = [x["kernel"] for x in outcome.json["results"]]
    assert outcome.code == 0 and ran == ["matmul", "linear_cross_entropy", "token_log_probs"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--kernel=kl", "got 'kl'"),
        ("--kernal=kl_div", "kernal"),
        ("kl_div", "only flags"),
        ("--shape=big", "got 'big'"),
        ("--kernel=jsd --shape=1x2x3", "rows x classes"),
        ("--shape=0x5", "positive"),
        ("--shape=1000000x1000000", "at most 2 GiB"),
        ("--policy=fp64", "got 'fp64'"),
        ("--implementation=tpu", "needs a TPU"),
        ("--output=xml", "table|json"),
        ("--seed=-1", "seed"),
        ("--mesh=4x4", "at most the 8 devices"),
        ("--mesh=all", "got 'all'"),
        ("--emulate=v4", "h100"),
        ("--tune", "needs the compiled kernels on a TPU"),
        ("--input=sample --shape=2x2", "cannot be combined"),
    ],
)
def test_bad_usage(bridge, argv, message):
    assert bridge(*argv.split()).refused(message)
