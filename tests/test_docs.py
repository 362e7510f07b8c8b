"""Runs each page's Python examples, in order."""

import re
from pathlib import Path

import jax
import pytest

from docs import api_reference
from pallas_kernels.core import backend

ROOT = Path(__file__).parent.parent
PAGES = {str(path.relative_to(ROOT)): path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAGES)
def test_examples_run_and_links_resolve(name):
    text, scope = PAGES[name].read_text(encoding="utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if example.startswith("# Needs Mosaic's passes"):  # tests/mosaic runs it.
            continue
        if not example.startswith("# Needs JAX 0.11.2") or jax.__version_info__ >= backend.GPU_JAX:
            exec(compile(example, name, "exec"), scope)
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render(), "Run `make docs`."


PUBLIC = {f"{module}.{name}": x for module, name, x in api_reference.public_names() if callable(x)}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_argument_and_field_is_described(name):
    """A sharded wrapper shares its op's."""
    sources = [PUBLIC[name], PUBLIC.get(name.replace(".sharding", ""), PUBLIC[name])]
    described = {x.arg_name.lstrip("*") for source in sources for x in api_reference.docstring(source).params}
    assert PUBLIC[name].__doc__
    assert {x.name for x in api_reference.parameters(PUBLIC[name])} <= described
