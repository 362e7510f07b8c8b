"""Writes docs/api.md from the docstrings: make docs."""

import dataclasses
import importlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import docstring_parser
import numpy as np
from flax import nnx

from pallas_kernels import PrecisionPolicy

PAGE = Path(__file__).with_name("api.md")
# Each public module, and the name by which the manual imports it.
MODULES = {
    "pallas_kernels": "pk",
    "pallas_kernels.sharding": "sharding",
    "pallas_kernels.nnx": "pallas_kernels.nnx",
    "pallas_kernels.testing": "testing",
    "tpu_bridge": "tpu_bridge",
}


def public_names() -> Iterator[tuple[str, str, Any]]:
    """Each module's name, and each name in it with its value: functions first, then classes, then constants."""
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        values = {name: getattr(module, name) for name in module.__all__ if f"{module_name}.{name}" not in MODULES}
        for name in sorted(values, key=lambda name: (not callable(values[name]), inspect.isclass(values[name]), name)):
            yield module_name, name, values[name]


def docstring(value: Any) -> docstring_parser.Docstring:
    return docstring_parser.parse(inspect.cleandoc(value.__doc__ or ""), docstring_parser.DocstringStyle.GOOGLE)


def parameters(value: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those that a user can pass."""
    if inspect.isclass(value) and issubclass(value, Exception | nnx.Variable):
        return []
    is_plain_class = inspect.isclass(value) and not issubclass(value, tuple)
    found = inspect.signature(value.__init__ if is_plain_class else value).parameters.values()
    return [x for x in found if x.name != "self" and not x.name.startswith("_")]


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    """Without its annotation, and with no default whose `repr` changes between runs or versions."""
    default = parameter.default
    is_simple = isinstance(default, int | float | str | tuple | PrecisionPolicy | None) or default is parameter.empty
    return parameter.replace(annotation=parameter.empty, default=default if is_simple else _Shown("..."))


def _signature(name: str, value: Callable[..., Any]) -> str:
    text = name + str(inspect.Signature([_plain(x) for x in parameters(value)]))
    return "```text\n" + textwrap.fill(text, 110, subsequent_indent="    ", break_on_hyphens=False) + "\n```"


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _description(value: Any) -> Iterator[str]:
    parsed = docstring(value)
    yield (parsed.description or "").strip()
    if parsed.params:
        rows = (f"| `{x.arg_name}` | {_one_line(x.description).replace('|', '&#124;')} |" for x in parsed.params)
        yield "\n".join(["| Name | Meaning |", "|---|---|", *rows])
    if parsed.returns:
        yield f"Returns: {_one_line(parsed.returns.description)}"


def _members(name: str, cls: type) -> Iterator[str]:
    for member_name, member in vars(cls).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        is_public = member_name == "__call__" or not member_name.startswith("_")
        if is_public and inspect.isfunction(function) and function.__doc__:
            if isinstance(member, property):
                yield f"`.{member_name}`: {_one_line(function.__doc__)}"
            else:
                yield _signature(f"{name}.{member_name}", function)
                yield from _description(function)


def _policy(policy: PrecisionPolicy) -> str:
    fields = dataclasses.asdict(policy)
    shown = (f"`{name}={x.name if isinstance(x, np.dtype) else x}`" for name, x in fields.items() if name != "name")
    return f"A `PrecisionPolicy` with {', '.join(shown)}."


def render() -> str:
    blocks = ["# API reference", "`make docs` writes this page from the docstrings."]
    current = None
    for module, name, value in public_names():
        if module != current:
            current = module
            blocks.append(f"## {module}")
        blocks.append(f"### {MODULES[module]}.{name}")
        if isinstance(value, PrecisionPolicy):
            blocks.append(_policy(value))
            continue
        blocks += [_signature(name, value), *_description(value)]
        if inspect.isclass(value):
            blocks += _members(name, value)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
