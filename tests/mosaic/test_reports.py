"""What `preflight(mosaic=True)` and `--mosaic` tell the user."""

import inspect
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import pallas_kernels as pk
from pallas_kernels.analysis.compiler.mosaic import check, passes
from tests.mosaic.tools import array
from tpu_bridge import __main__ as cli

pytestmark = pytest.mark.mosaic


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def rolls(x_ref, out_ref):
    fine = pltpu.roll(x_ref[...].astype(jnp.float32), 1, 1)
    narrow = pltpu.roll(x_ref[...], 1, 1)
    out_ref[...] = fine + narrow


def test_a_refusal_has_the_users_line_even_in_a_backward_pass():
    @jax.custom_vjp
    def identity(x):
        return x

    def backward(_, cotangent):
        return (pl.pallas_call(rolls, array(16, 128))(cotangent).astype(jnp.bfloat16),)

    identity.defvjp(lambda x: (x, None), backward)
    step, x = jax.grad(lambda x: identity(x).sum()), array(16, 128, dtype="bfloat16")
    assert pk.preflight(step, x).ok
    (finding,) = pk.preflight(step, x, mosaic=True).findings
    assert (finding.kind, finding.file, finding.line) == ("mosaic", __file__, line_of(rolls, "narrow ="))
    assert "non-32-bit" in finding.message


def test_a_kernel_that_does_not_lower_is_not_excused():
    def sorts(x_ref, out_ref):
        out_ref[...] = jnp.sort(x_ref[...])

    lowering, unseen = pk.preflight(pl.pallas_call(sorts, array(8, 128)), array(8, 128), mosaic=True).findings
    assert (lowering.kind, unseen.kind) == ("lowering", "unseen") and "`lowering` finding" in unseen.fix


def test_the_mix_counts_registers():
    def kernel(x_ref, out_ref):
        y = jnp.exp(x_ref[...])
        out_ref[...] = pltpu.roll(y, 1, 1)

    report = pk.preflight(pl.pallas_call(kernel, array(32, 128)), array(32, 128), mosaic=True)
    (size,) = report.kernels
    assert report.ok and (size.loads, size.stores, size.cross_lane, size.packing, size.relayouts) == (4, 4, 4, 0, 0)
    assert pk.LineSize(__file__, line_of(kernel, "exp"), None, operations=8, relayouts=0) in size.lines
    assert f"kernel: {size.operations} operations" in str(report)


def test_a_relayout_is_charged_to_the_line_that_needs_it():
    def kernel(x_ref, out_ref):
        shifted = x_ref[:, 5:133]
        out_ref[...] = x_ref[:, :128] + shifted

    (size,) = pk.preflight(pl.pallas_call(kernel, array(32, 128)), array(32, 256), mosaic=True).kernels
    assert size.cross_lane and [x.line for x in size.lines if x.relayouts] == [line_of(kernel, "+ shifted")]


def test_a_crash_is_unseen_and_the_next_kernel_is_still_compiled():
    def crashes(x_ref, out_ref):
        out_ref[...] = jnp.where((x_ref[...] > 0).reshape(32, 4, 128), out_ref[...], 0)

    def both(x):
        return pl.pallas_call(crashes, array(32, 4, 128))(x), pk.kl_div(x, x)

    report = pk.preflight(both, array(32, 512), mosaic=True)
    assert ["crashed" in x.message for x in report.findings if x.kind == "unseen"] == [True]
    assert [size.name for size in report.kernels] == ["kl_div_forward"]


def test_passes_that_take_too_long_are_stopped(monkeypatch):
    monkeypatch.setattr(passes, "MOST_SECONDS", 0.001)
    (finding,) = pk.preflight(pk.jsd, array(8, 4096), array(8, 4096), mosaic=True).findings
    assert finding.kind == "unseen" and "did not finish" in finding.message


def test_the_bridge_reports_each_kernel_on_each_chip(capsys):
    assert cli.main(["--kernel", "kl_div", "--mosaic", "--mesh", "2", "--output", "json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert list(result["mosaic"]) == ["v5e", "v5p", "v6e", "7x"]
    for kernels in result["mosaic"].values():
        assert [(x["name"], x["status"]) for x in kernels] == [
            ("kl_div_forward", "compiled"),
            ("kl_div_backward", "compiled"),
        ]
        assert all(x["operations"] == sum(x["mix"].values()) > 0 for x in kernels)


def test_the_bridges_verdicts_name_lines_inside_a_backward_kernel():
    step = jax.grad(lambda x, y: pk.kl_div(x, y).sum())
    (backward,) = check.of_call(step, array(8, 256), array(8, 256), on="v6e")
    places = {line.inside for line in backward.size.lines}
    assert len(places) > 1 and not any("autodiff.py" in place for place in places)


def test_a_refusal_fails_the_bridge(monkeypatch, capsys):
    def refuse(jobs):
        return dict.fromkeys(jobs, passes.Outcome("refused", "Not implemented"))

    monkeypatch.setattr(passes, "run", refuse)
    assert cli.main(["--kernel", "kl_div", "--mosaic"]) == 1
    assert "v5e: NO (" in capsys.readouterr().out


def test_the_manuals_examples():
    page = Path(__file__).parents[2] / "docs" / "mosaic.md"
    examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page.name, "exec"), {})
