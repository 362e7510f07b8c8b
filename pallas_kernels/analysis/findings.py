"""What a tool found, and where in the user's code."""

import contextlib
import dataclasses
import inspect
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from pallas_kernels.analysis.walker import Eqn

_MACHINERY = str(Path(jax.__file__).parent / "_src"), str(Path(__file__).parent), contextlib.__file__
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(file).parents[up]) + "/" for file, up in ((jax.__file__, 0), (__file__, 1))),
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """`file` and `line` are the user's own. If the operation is in a library that they called, `inside` says where."""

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
    on: str
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        return "\n".join(map(str, self.findings)) or f"No findings on {self.on}."


def _frames(path: Sequence[Eqn]) -> Iterator[tuple[str, int]]:
    """The call stack, innermost first, down to the line that called the tool.

    A nested jaxpr may be cached from another caller, so its frames end where its tracing began, and go on with those
    of the equation that encloses it.
    """
    for eqn in reversed(path):
        for frame in eqn.source_info.traceback.frames if eqn.source_info.traceback else ():
            if frame.function_name.startswith("trace_to_jaxpr"):
                break
            yield frame.file_name, frame.line_num
    yield from ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))


def at(path: Sequence[Eqn], kind: str, message: str, fix: str) -> Finding:
    frames = [(file, line) for file, line in _frames(path) if not file.startswith(_MACHINERY)]
    user = next((frame for frame in frames if not frame[0].startswith(_LIBRARIES)), frames[0])
    inside = None if user == frames[0] else f"{'/'.join(Path(frames[0][0]).parts[-3:])}:{frames[0][1]}"
    return Finding(kind, message, fix, *user, inside)


def distinct(findings: Sequence[Finding]) -> list[Finding]:
    """One of each kind at each place."""
    first: dict[Any, Finding] = {}
    for finding in findings:
        first.setdefault((finding.kind, finding.file, finding.line, finding.inside), finding)
    return list(first.values())
