"""Keeps the jaxlib that has Mosaic's passes in a folder of its own."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import platformdirs

JAXLIB = "jaxlib==0.8.1"
COMMAND = "python -m tpu_bridge --install-mosaic"
CACHE_VARIABLE = "PALLAS_KERNELS_CACHE"
_CHILD = Path(__file__).parent / "child" / "main.py"


class NotInstalledError(RuntimeError):
    """Mosaic's passes are missing or do not start."""


def folder() -> Path:
    """Where that jaxlib belongs. Environments share it if they can load the same extension modules."""
    cache = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("pallas-kernels", appauthor=False)
    python = sys.implementation.cache_tag + getattr(sys, "abiflags", "")
    return Path(cache).expanduser().absolute() / f"{JAXLIB.replace('==', '-')}-{python}-{sysconfig.get_platform()}"


def require() -> None:
    """Raises if the passes have not been installed."""
    if not folder().is_dir():
        raise NotInstalledError(f"mosaic: Mosaic's passes are not in {folder()}. Run `{COMMAND}` once.")


def child_command(jaxlib_folder: Path) -> list[str]:
    """Starts the process that runs the passes. -I and -S hide the user's packages, and their jaxlib, from it."""
    return [sys.executable, "-I", "-S", str(_CHILD), str(jaxlib_folder)]


def install() -> Path:
    """Installs the passes unless they work already, and returns their folder.

    They are put beside that folder, tried, and then renamed to it. So an interrupted run leaves nothing that could be
    taken for an installation.

    Raises:
      NotInstalledError: if the download fails, or the passes do not start on this machine.
      OSError: if the folder cannot be written.
    """
    target = folder()
    partial = f"{target.name}.partial-"
    if not _works(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(target, ignore_errors=True)  # Something has damaged it.
        try:
            with tempfile.TemporaryDirectory(prefix=partial, dir=target.parent, ignore_cleanup_errors=True) as scratch:
                fresh = Path(scratch) / "packages"
                _run("download", _download_command(fresh))
                _run("start", child_command(fresh))
                fresh.rename(target)
        except (NotInstalledError, OSError):
            if not _works(target):  # Otherwise another run has finished first.
                raise
    for left_by_a_killed_run in target.parent.glob(f"{partial}*"):
        shutil.rmtree(left_by_a_killed_run, ignore_errors=True)
    return target


def _download_command(target: Path) -> list[str]:
    """The passes import none of jaxlib's dependencies."""
    what = ["--quiet", "--no-deps", "--only-binary", ":all:", "--target", str(target), JAXLIB]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-user", *what]
    if uv := shutil.which("uv"):  # Its environments have no pip.
        return [uv, "pip", "install", "--python", sys.executable, *what]
    raise NotInstalledError("installing needs pip or uv. Run `python -m ensurepip` first.")


def _run(what: str, command: list[str]) -> None:
    done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[-1] or f"exit status {done.returncode}"
        raise NotInstalledError(f"could not {what} {JAXLIB}: {reason}")


def _works(jaxlib_folder: Path) -> bool:
    try:
        _run("start", child_command(jaxlib_folder))
    except NotInstalledError:
        return False
    return True
