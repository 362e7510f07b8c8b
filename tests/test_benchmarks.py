import json
import re

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import divergence, models, ratios, run, tables


def test_command(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    argv = ["--kernel", "kl_div_with_logits", "--case", "float32 Llama 3 8B", "--chip", "v6e"]
    benchmarks.main([*argv, "--output", "json", "--roofline", str(tmp_path / "roofline.png")])
    report = json.loads(capsys.readouterr().out)
    ours, optax, *_ = report["modelled"]
    assert ours["minimum"]["hbm_bytes"] == 4096 * 128256 * 8
    assert report["ratios"][0]["ratio"] == ours["worst"]["seconds"] / optax["best"]["seconds"] < 1
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")
    benchmarks.main(argv)
    assert "modelled for each chip" in capsys.readouterr().out


def test_a_sweep_prints_the_worst_ratio_first(capsys, monkeypatch):
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    benchmarks.main(["--kernel", "kl_div", "--chip", "v5e", "--sweep", "2", "--seed", "7", "--case", "bfloat16"])
    found = [float(x) for x in re.findall(r"(\d\.\d\d) .* seed 7\.[01] .* optax", capsys.readouterr().out)]
    assert len(found) == 4 and found == sorted(found, reverse=True)


def test_a_longer_sweep_starts_with_the_shorter_one():
    assert list(models.drawn(5, seed=1))[:2] == list(models.drawn(2, seed=1))
    assert len({model.hidden for seed in (1, 2) for model in models.drawn(4, seed)}) > 4


def test_a_ratio_sets_our_worst_case_against_the_fastest_peers_best():
    def row(name, best, worst):
        place = {"op": "f", "case": "c", "pass": "forward", "chip": "v5e"}
        return place | {
            "contender": name,
            "ours": name == "ours",
            "best": {"seconds": best},
            "worst": {"seconds": worst},
        }

    (found,) = ratios.to_best_peer([row("ours", 1, 6), row("slow", 4, 4), row("fast", 3, 5)])
    assert (found["peer"], found["ratio"]) == ("fast", 2)


def test_timing_covers_every_contender():
    rows = list(run.measured(divergence.case("kl_div", (4, 100), "float32")))
    assert [row["contender"] for row in rows if row["seconds"] > 0] == ["ours", "optax"] * 2
    assert tables.measured("kl_div", rows, "cpu").row_count == 4


@pytest.mark.parametrize("argv", ["--kernel=x", "--chip=v4", "--case=nothing", "--sweep=-1"])
def test_bad_usage(argv):
    with pytest.raises(SystemExit, match="2"):
        benchmarks.main([argv])
