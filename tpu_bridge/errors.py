"""The bridge's one exception."""

import contextlib
from collections.abc import Iterator


class UsageError(ValueError):
    """A bad option or file. The command prints its message and exits with 2."""


def one_line(error: BaseException | str) -> str:
    """The first line of a message, with nothing in it that a terminal would obey."""
    line = (str(error).strip() or type(error).__name__).split("\n")[0]
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


@contextlib.contextmanager
def blaming(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns errors of these kinds into a UsageError about `what`."""
    try:
        yield
    except UsageError:
        raise
    except kinds as error:
        raise UsageError(f"{what}: {one_line(error)}") from error
