"""Installing the passes, and doing without them. These tests need no passes, and download nothing."""

import sys

import pytest

import pallas_kernels as pk
from pallas_kernels.analysis.compiler.mosaic import install
from tests.mosaic.tools import array
from tpu_bridge import __main__ as cli


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv(install.CACHE_VARIABLE, str(tmp_path))


def download_by(monkeypatch, script):
    monkeypatch.setattr(install, "_download_command", lambda target: [sys.executable, "-c", script, str(target)])


def refusal(capsys, *argv):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    return capsys.readouterr().err


def test_preflight_names_the_command():
    with pytest.raises(RuntimeError, match="python -m tpu_bridge --install-mosaic"):
        pk.preflight(abs, array(8), mosaic=True)


def test_the_bridge_names_the_command(capsys):
    assert "python -m tpu_bridge --install-mosaic" in refusal(capsys, "--mosaic")
    assert "--controls" in refusal(capsys, "--mosaic", "--controls")


def test_a_damaged_installation_names_the_command():
    install.folder().mkdir()
    with pytest.raises(RuntimeError, match=r"do not start.*--install-mosaic"):
        pk.preflight(pk.kl_div, array(8, 128), array(8, 128), mosaic=True)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (
            "import os, sys; os.mkdir(sys.argv[1]); sys.exit('no network')",
            "could not download jaxlib==0.8.1: no network",
        ),
        ("import os, sys; os.mkdir(sys.argv[1])", "could not start"),
    ],
)
def test_a_failed_installation_leaves_nothing(script, reason, monkeypatch, tmp_path, capsys):
    download_by(monkeypatch, script)
    assert reason in refusal(capsys, "--install-mosaic")
    assert not list(tmp_path.iterdir())


def test_it_is_installed_once(monkeypatch):
    monkeypatch.setattr(install, "child_command", lambda x: [sys.executable, "-c", f"import os; os.stat({str(x)!r})"])
    download_by(monkeypatch, "import os, sys; os.mkdir(sys.argv[1])")
    assert install.install().is_dir()
    download_by(monkeypatch, "raise SystemExit('downloaded again')")
    assert install.install() == install.folder()
