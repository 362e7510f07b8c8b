"""What a tool found, and where in the user's code."""

import contextlib
import dataclasses
import inspect
import itertools
import sysconfig
import traceback
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from pallas_kernels.analysis import walker
from pallas_kernels.analysis.walker import Eqn, EqnPath

_JAX = Path(jax.__file__).parent
_ANALYSIS = Path(__file__).parent
# Frames in these files are never shown.
_MACHINERY = (str(_JAX / "_src"), str(_ANALYSIS), contextlib.__file__)
# Frames in these are not the user's own.
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    sysconfig.get_path("platlib"),
    f"{_JAX}/",
    f"{_ANALYSIS.parent}/",
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem that `audit` or `preflight` found.

    Attributes:
      kind: what sort of problem it is, such as "rounded-dot" or "vmem".
      message: what is wrong.
      fix: what to do about it.
      file: the file of your own code that leads to it.
      line: the line in that file.
      inside: if the operation is in a library that this line calls, its file and line there.
    """

    kind: str
    message: str
    fix: str
    file: str
    line: int
    inside: str | None = None

    def __str__(self) -> str:
        inside = f" (in {self.inside})" if self.inside else ""
        return f"{self.file}:{self.line}{inside}: [{self.kind}] {self.message}\n    Fix: {self.fix}"


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """The report of `audit` or `preflight`. Printing it lists the findings.

    Attributes:
      on: the chip for which the function was checked.
      findings: one for each kind of problem at each place.
      accepted: those that `pk.accept` has set aside.
    """

    on: str
    findings: list[Finding]
    accepted: list[Finding] = dataclasses.field(default_factory=list, kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.findings

    def __repr__(self) -> str:
        return "\n".join(map(str, self.findings)) or f"No findings on {self.on}."


class Place(NamedTuple):
    """The last three fields of a `Finding`."""

    file: str
    line: int
    inside: str | None


def place(path: EqnPath) -> Place:
    """The line that made the last equation of `path`, or that called the tool if `path` is empty."""
    innermost = next(_shown_frames(path))
    users = users_line(path)
    return Place(users.file, users.line, None if users == innermost else innermost.abbreviated())


def at(path: EqnPath, kind: str, message: str, fix: str) -> Finding:
    """A finding at the `place` of `path`."""
    return Finding(kind, message, fix, *place(path))


def users_line(path: EqnPath) -> "SourceLine":
    """The line of the user's own code that leads to the last equation of `path`."""
    frames = _shown_frames(path)
    innermost = next(frames)
    return next((x for x in itertools.chain([innermost], frames) if not x.file.startswith(_LIBRARIES)), innermost)


def has_users_lines(eqn: Eqn) -> bool:
    """Whether the user wrote any of what is nested in an equation, or only called the library that did."""
    frames = (frame for inner in walker.equations_inside(eqn) for frame in _own_frames(inner))
    return any(not frame.file.startswith(_MACHINERY + _LIBRARIES) for frame in frames)


def distinct(findings: Sequence[Finding]) -> list[Finding]:
    """One of each kind at each place."""
    first: dict[Hashable, Finding] = {}
    for finding in findings:
        first.setdefault((finding.kind, finding.file, finding.line, finding.inside), finding)
    return list(first.values())


class SourceLine(NamedTuple):
    """A line of code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def abbreviated(self) -> str:
        """With only the file's name and the two folders above it."""
        return f"{'/'.join(Path(self.file).parts[-3:])}:{self.line}"


def _shown_frames(path: EqnPath) -> Iterator[SourceLine]:
    return (frame for frame in _call_stack(path) if not frame.file.startswith(_MACHINERY))


def _call_stack(path: EqnPath) -> Iterator[SourceLine]:
    """The call stack, innermost first, down to the line that called the tool.

    A nested jaxpr may be cached from another caller, so its frames end where its tracing began, and go on with those
    of the equation that encloses it.
    """
    for eqn in reversed(path):
        yield from _own_frames(eqn)
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        yield SourceLine(frame.f_code.co_filename, line)


def _own_frames(eqn: Eqn) -> Iterator[SourceLine]:
    recorded = eqn.source_info.traceback
    for frame in recorded.frames if recorded else ():
        if frame.function_name.startswith("trace_to_jaxpr"):
            return
        yield SourceLine(frame.file_name, frame.line_num)
