import dataclasses
import json

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import divergence, run, tables


def test_command(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    argv = ["--kernel", "kl_div_with_logits", "--case", "2048x32000 float32", "--chip", "v6e"]
    benchmarks.main([*argv, "--output", "json", "--roofline", str(tmp_path / "roofline.png")])
    ours, optax, *_ = json.loads(capsys.readouterr().out)["modelled"]
    assert ours["worst"]["seconds"] < optax["best"]["seconds"] and ours["minimum"]["hbm_bytes"] == 2048 * 32000 * 8
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")
    benchmarks.main(argv)
    assert "modelled for each chip" in capsys.readouterr().out


def test_timing_covers_every_contender():
    rows = list(run.measured(dataclasses.replace(next(divergence.cases()), shape=(4, 100))))
    assert [row["contender"] for row in rows if row["seconds"] > 0] == ["ours", "optax"] * 2
    assert tables.measured("kl_div", rows, "cpu").row_count == 4


@pytest.mark.parametrize("argv", ["--kernel=x", "--chip=v4", "--case=nothing"])
def test_bad_usage(argv):
    with pytest.raises(SystemExit, match="2"):
        benchmarks.main([argv])
