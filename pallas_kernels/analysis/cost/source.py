"""Builds the source of a Python function, and leaves out what has no effect."""

import collections
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from pallas_kernels.analysis.cost import scalars

_VARIABLE = re.compile(r"\bv\d+\b")


def is_constant(code: str) -> bool:
    """Whether an expression has no variable in it."""
    return not _VARIABLE.search(code)


def evaluate(code: str) -> scalars.Scalar:
    """The value of a constant expression."""
    return eval(code, dict(scalars.NAMES))


@dataclasses.dataclass
class Statement:
    """One line, and those that are indented under it.

    Attributes:
      text: the line.
      target: the variable that it assigns to, if it does nothing else.
      body: the lines under it, if it opens a branch or a loop.
    """

    text: str
    target: str | None = None
    body: list["Statement"] | None = None


class Source:
    """A function that is being written.

    Attributes:
      statements: those of the innermost branch or loop that is open.
    """

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._numbers = itertools.count()
        self._computed: collections.ChainMap[str, str] = collections.ChainMap()  # Variables, by their expression.

    def variable(self) -> str:
        """A new name."""
        return f"v{next(self._numbers)}"

    def do(self, text: str) -> None:
        """Adds a line that has an effect."""
        self.statements.append(Statement(text))

    def assign(self, target: str, code: str) -> str:
        """Adds a line that is kept only if `target` is needed, and returns that."""
        self.statements.append(Statement(f"{target} = {code}", target))
        return target

    def is_new(self, code: str) -> bool:
        """Whether `compute` would add a line."""
        return not (is_constant(code) or _VARIABLE.fullmatch(code) or code in self._computed)

    def compute(self, code: str) -> str:
        """A variable or a literal with the value of an expression, which must depend on nothing but its variables."""
        if self.is_new(code):
            self._computed[code] = self.assign(self.variable(), code)
        return repr(evaluate(code)) if is_constant(code) else self._computed.get(code, code)

    @contextlib.contextmanager
    def indented(self, header: str) -> Iterator[None]:
        """A context in which lines go under `header`."""
        enclosing = self.statements
        self.statements = []
        enclosing.append(Statement(header, body=self.statements))
        self._computed = self._computed.new_child()
        yield
        self._computed = self._computed.parents
        self.statements = enclosing

    def needed(self) -> set[str]:
        """The variables on which the effects depend."""
        reads: dict[str | None, set[str]] = collections.defaultdict(set)
        for statement in _all(self.statements):
            reads[statement.target].update(_VARIABLE.findall(statement.text))
        needed: set[str] = set()
        frontier = reads[None]
        while frontier:
            needed |= frontier
            frontier = {name for target in frontier for name in reads[target]} - needed
        return needed

    def function(self, name: str, parameters: Sequence[str]) -> str:
        """The function's definition."""
        lines = _lines(self.statements, self.needed()) or ["pass"]
        return "\n ".join([f"def {name}({', '.join(parameters)}):", *lines])


def _all(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        yield from _all(statement.body or ())


def _lines(statements: Sequence[Statement], needed: set[str]) -> list[str]:
    lines = []
    for statement in statements:
        if statement.body is not None:
            if inner := _lines(statement.body, needed):
                lines += [statement.text, *(f" {line}" for line in inner)]
        elif statement.target is None or statement.target in needed:
            lines.append(statement.text)
    return lines
