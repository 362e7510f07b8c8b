"""Hands kernels to the process that runs the passes, and survives its crashes."""

import dataclasses
import json
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from pallas_kernels.analysis.compiler.mosaic import install

MOST_SECONDS = 120.0  # For one kernel. One of 100,000 operations takes about one.
_NOISE = "ModuleNotFoundError: No module named 'numpy'"  # jaxlib prints this as it loads, and goes on without.

Status = Literal["compiled", "refused", "unseen"]


class Job(NamedTuple):
    """A kernel, and all that the passes know of the chip."""

    text: str
    generation: int
    mxu_width: int


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of a job. An origin numbers the equations that lead to an operation; see `child/origins.py`.

    Attributes:
      status: "unseen" if the passes gave no verdict.
      reason: why it was not compiled.
      origin: of the operation that was at fault.
      by_kind: its operations, by the fields of `KernelSize`.
      by_origin: those that are not of the kind "other", by their origin.
      relayouts_by_origin: those of them that belong to a relayout.
    """

    status: Status
    reason: str = ""
    origin: str = ""
    by_kind: Mapping[str, int] = dataclasses.field(default_factory=dict)
    by_origin: Mapping[str, int] = dataclasses.field(default_factory=dict)
    relayouts_by_origin: Mapping[str, int] = dataclasses.field(default_factory=dict)


def run(jobs: Iterable[Job]) -> dict[Job, Outcome]:
    """The outcome of each job. They share a process, and equal ones run once."""
    distinct = list(dict.fromkeys(jobs))
    outcomes: list[Outcome] = []
    while len(outcomes) < len(distinct):
        outcomes += _until_a_crash(distinct[len(outcomes) :])
    return dict(zip(distinct, outcomes, strict=True))


def _until_a_crash(jobs: Sequence[Job]) -> Iterator[Outcome]:
    """The outcomes from one process, which are at least one."""
    requests = "".join(json.dumps(job._asdict() | {"most_seconds": MOST_SECONDS}) + "\n" for job in jobs)
    command = install.child_command(install.folder())
    child = subprocess.run(command, input=requests, capture_output=True, text=True, errors="replace")
    if not child.stdout:
        raise install.NotInstalledError(
            f"mosaic: the passes in {install.folder()} do not start. Run `{install.COMMAND}`."
        )
    _started, *replies, _unfinished = child.stdout.split("\n")
    yield from (Outcome(**json.loads(reply)) for reply in replies)
    if len(replies) < len(jobs):
        yield Outcome("unseen", _cause_of_death(child))


def _cause_of_death(child: subprocess.CompletedProcess[str]) -> str:
    if "Timeout (" in child.stderr:
        return f"they did not finish in {MOST_SECONDS:g} s"
    last_words = re.search(r"Check failed.*|^\w+Error.*\Z", child.stderr.strip().removeprefix(_NOISE), re.MULTILINE)
    return f"they crashed with exit status {child.returncode}" + (f" ({last_words[0].strip()})" if last_words else "")
