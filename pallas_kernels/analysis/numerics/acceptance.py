"""Lets a user accept a finding of `audit` where it arises. The mark is a name scope, which every equation keeps."""

import contextlib
from collections.abc import Iterator

import jax

from pallas_kernels.analysis.walker import EqnPath
from pallas_kernels.core import arguments

KINDS = (
    "rounded-dot",
    "narrow-sum",
    "narrow-state",
    "rounded-logits",
    "rounded-angle",
    "rounded-position",
    "rounded-choice",
    "lost-constant",
    "six-pass",
    "unseen",
)


@contextlib.contextmanager
def accept(kind: str, *more: str) -> Iterator[None]:
    """Tells `audit` that findings of these kinds are meant, in a `with` block or a decorated function.

    It covers the functions that the code calls, and its backward pass. It changes no result.

    Args:
      kind: such as "rounded-dot".
      *more: further kinds.

    Yields:
      Nothing.

    Raises:
      ValueError: if a kind is unknown.
    """
    with jax.named_scope("".join(_mark(arguments.one_of("kind", x, KINDS)) for x in (kind, *more))):
        yield


def _mark(kind: str) -> str:
    return f"pk.accept.{kind}."


def is_accepted(kind: str, path: EqnPath) -> bool:
    return any(_mark(kind) in str(eqn.source_info.name_stack) for eqn in path)
