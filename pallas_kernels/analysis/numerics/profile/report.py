"""The report of `error_profile`."""

import dataclasses
import html
import json
import math
from collections.abc import Sequence
from typing import Any

_SHOWN = 10  # Of the lines, and of the outputs.
_LEAST_SHOWN_SHARE = 0.005


@dataclasses.dataclass(frozen=True)
class ErrorLine:
    """A line of your code that some of the error comes from.

    Attributes:
      file: its file.
      line: its number.
      share: of the error, from 0 to 1.
      cause: the main one there, such as "rounded-dot". `docs/analysis.md` lists them.
      fix: what to do about that.
      is_backward: whether that happens in the line's backward pass.
      inside: if it happens in a library that this line calls, its file and line there.
      choice: for a "flipped-choice" that is made on another line, that line.
    """

    file: str
    line: int
    share: float
    cause: str
    fix: str
    is_backward: bool
    inside: str | None
    choice: str | None


@dataclasses.dataclass(frozen=True)
class OutputError:
    """The error of one array that the function returns, or updates in its arguments.

    Attributes:
      name: its place among them.
      error: the norm of its difference from float64, over float64's norm. For integers, the share that differ. It is
        infinite if only one of the two is finite, or if float64 gives 0.
      lines: where that comes from, worst first.
    """

    name: str
    error: float
    lines: list[ErrorLine]


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where a NaN or an infinity was first made.

    Attributes:
      what: "a NaN" or "an infinity".
      file: the file of your code that made it.
      line: the line in that file.
      reaches_output: False if every output is free of it, as when `where` masks it.
    """

    what: str
    file: str
    line: int
    reaches_output: bool


@dataclasses.dataclass(frozen=True, repr=False)
class ErrorProfile:
    """The report of `error_profile`. It prints as a table, and shows as one in a notebook.

    Attributes:
      on: the chip.
      error: the largest of the outputs'. One that is 0 in float64, and tiny beside the others, is left out.
      lines: where the outputs' errors come from, worst first. An output weighs as its error squared.
      outputs: each one's own error and lines.
      non_finite: the first NaN or infinity that reaches an output; or else the first that your code made, if any.
      unseen: primitives that run foreign code, whose own rounding is not measured.
    """

    on: str
    error: float
    lines: list[ErrorLine]
    outputs: list[OutputError]
    non_finite: NonFinite | None
    unseen: list[str]

    def to_json(self) -> str:
        """The report as JSON, with `"format": 1`. An infinite error is null.

        Returns:
          An object with the same fields.
        """

        def fields(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
            return {name: None if x == math.inf else x for name, x in pairs}

        return json.dumps({"format": 1} | dataclasses.asdict(self, dict_factory=fields), indent=1, allow_nan=False)

    def _notes(self) -> list[str]:
        notes = [f"Relative error on {self.on}, against float64: {self.error:.2g}."]
        if x := self.non_finite:
            reach = "" if x.reaches_output else " It reaches no output."
            notes.append(f"{x.file}:{x.line} is the first to make {x.what}.{reach}")
        return notes + [f"Not measured: the rounding inside `{name}`." for name in self.unseen]

    def _tables(self) -> list[list[tuple[str, ...]]]:
        """Each has a heading, and then its rows."""

        def place(x: ErrorLine) -> str:
            return f"{x.file}:{x.line}" + (f" (in {x.inside})" if x.inside else "")

        def cause(x: ErrorLine) -> str:
            return x.cause + (f" at {x.choice}" if x.choice else "") + (", backward" if x.is_backward else "")

        shown = [x for x in self.lines[:_SHOWN] if x.share >= _LEAST_SHOWN_SHARE]
        lines = [(f"{x.share:.0%}", place(x), cause(x), x.fix) for x in shown]
        worst = sorted(self.outputs, key=lambda x: -x.error)[:_SHOWN]
        outputs = [(f"{x.error:.2g}", x.name, place(x.lines[0]) if x.lines else "") for x in worst]
        tables: list[list[tuple[str, ...]]] = [[("share", "line", "cause", "fix"), *lines]] if lines else []
        heading = "output" if len(worst) == len(self.outputs) else f"output (the worst of {len(self.outputs)})"
        return tables + ([[("error", heading, "mostly from"), *outputs]] if len(outputs) > 1 else [])

    def __repr__(self) -> str:
        def as_text(rows: list[tuple[str, ...]]) -> str:
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

        return "\n\n".join(["\n".join(self._notes()), *map(as_text, self._tables())])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in cells) + "</tr>"

        tables = (
            f"<table>{row(head, 'th')}{''.join(row(x, 'td') for x in rows)}</table>" for head, *rows in self._tables()
        )
        return "".join([*(f"<p>{html.escape(note)}</p>" for note in self._notes()), *tables])
