"""Remembers which equation each operation came from.

`export.py` wraps every equation in a scope that has its number, and lowering turns a scope into a `tpu.trace_start`
and a `tpu.trace_stop`. The scopes that are open at an operation are its origin: "3/17" is equation 17 inside equation
3. That becomes the operation's location, which the passes hand on to all that they make of it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir

from . import walk

_RELAYOUT = "relayout of "
_TRANSLATION = "translation of "


def locate(module: ir.Module) -> None:
    """Replaces the scopes of a serialised module by locations."""
    scopes: list[str] = []
    for op in walk.operations(module):
        name = op.name.removeprefix(walk.SERIALISED)
        if name == "tpu.trace_start":
            scopes.append(ir.StringAttr(op.attributes["message"]).value)
            op.erase()
        elif name == "tpu.trace_stop":
            scopes.pop()
            op.erase()
        else:
            op.location = ir.Location.name("/".join(filter(str.isdecimal, scopes)))


@contextlib.contextmanager
def tracking_relayouts(module: ir.Module) -> Iterator[None]:
    """A context for the pass that expands relayouts, after which `is_relayout` knows the operations that they became.

    That pass gives them the location of their operand. It does leave them in place, so each relayout gets a scope.
    """
    for op in walk.operations(module):
        if op.name == "tpu.relayout":
            user = next(iter(op.result.uses)).owner
            _put_in_a_scope(op, ir.Location.name(_RELAYOUT + of(user.location)))
    yield
    relayout = None
    for op in walk.operations(module):
        name = op.name
        if name in ("tpu.trace_start", "tpu.trace_stop"):
            relayout = op.location if name == "tpu.trace_start" else None
            op.erase()
        elif relayout is not None:
            op.location = relayout


def _put_in_a_scope(op: ir.Operation, location: ir.Location) -> None:
    label = {"message": ir.StringAttr.get(""), "level": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 0)}
    with ir.InsertionPoint(op), location:
        ir.Operation.create("tpu.trace_start", attributes=label)
        ir.Operation.create("tpu.trace_stop").move_after(op)


def of(location: ir.Location) -> str:
    """The origin of an operation at this location. It is empty for one that no equation made."""
    return _name(location).removeprefix(_RELAYOUT).removeprefix(_TRANSLATION)


def translated(location: ir.Location) -> ir.Location:
    """The location for operations that stand in for the one at `location`."""
    return ir.Location.name(_TRANSLATION + of(location))


def is_translated(location: ir.Location) -> bool:
    return _name(location).startswith(_TRANSLATION)


def is_relayout(location: ir.Location) -> bool:
    return _name(location).startswith(_RELAYOUT)


def _name(location: Any) -> str:
    """The `ir.Location` of a newer jaxlib, which is the one that mypy sees, has none of these methods."""
    if location.is_a_fused():  # Several operations have become one.
        return _name(location.locations[0])
    return location.name_str if location.is_a_name() else ""
