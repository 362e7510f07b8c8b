"""The package's structure: what imports what, and what the registry says of each op."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import pallas_kernels as pk
from tests.helpers import every_kernel

PACKAGE = Path(pk.__file__).parent
LAYERS = ("core", "numerics", "pallas", "ops", "analysis", "testing", "sharding", "nnx")


def imported(tree):
    for node in tree:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    above = tuple(f"pallas_kernels.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    for path in (PACKAGE / layer).rglob("*.py"):
        names = list(imported(ast.walk(ast.parse(path.read_text(encoding="utf-8")))))
        assert not [name for name in names if name.startswith((*above, "tpu_bridge", "benchmarks"))], path


def test_private_jax_is_imported_only_on_use_and_in_one_file():
    for path in PACKAGE.rglob("*.py"):
        module = ast.parse(path.read_text(encoding="utf-8"))
        nodes = module.body if path.name == "private.py" else ast.walk(module)
        assert not [name for name in imported(nodes) if name.startswith("jax._src")], path


def test_importing_the_package_loads_no_heavy_library():
    script = "import sys, pallas_kernels; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "pallas_kernels.ops.grouped.api" in loaded
    assert {"flax", "chex", "jax.experimental.pallas.mosaic_gpu"}.isdisjoint(loaded)


@every_kernel
def test_the_spec_describes_the_op(spec):
    parameters = inspect.signature(spec.function).parameters.keys()
    assert spec.signature.arguments.keys() == parameters - {"policy", "implementation", "config", "class_axis"}
    axes = {axis.lstrip("#*") for argument in spec.signature.arguments.values() for axis in argument.axes.split()}
    assert set(spec.axes) <= {*axes, *spec.signature.output_axes.split()}
    assert {axis for x in spec.signature.mesh_keywords.values() for axis in x.splits} <= {*axes, "sequence"}
    assert {"tpu", "interpret", "xla"} <= set(spec.implementations)
    assert ("gpu" in spec.implementations) == (spec.gpu_library is not None)
    assert spec.controls and (spec.trained or spec.name == "paged_attention")
