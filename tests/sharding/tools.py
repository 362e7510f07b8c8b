"""Meshes of virtual devices, and what crosses them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from pallas_kernels.core import chips
from tests.helpers import equations

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
either_axis_type = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
_RNG = np.random.default_rng(0)


def mesh(kind=AUTO, **sizes):
    sizes = sizes or {"a": 2, "b": 2, "c": 2}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kind if isinstance(kind, tuple) else (kind,) * len(sizes))


def pod(on, kind=AUTO, **sizes):
    """A context with an abstract mesh of that TPU."""
    sizes = sizes or {"a": 2, "b": 2, "c": 2}
    device = AbstractDevice(chips.TPUS[on].device_kind, chips.TPUS[on].info.num_cores, "tpu")
    abstract = AbstractMesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), abstract_device=device)
    return jax.sharding.use_abstract_mesh(abstract)


def normal(*shape, dtype="float32"):
    return _RNG.standard_normal(shape).astype(jnp.dtype(dtype))


def shaped(shape, *spec, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(
        shape, dtype, sharding=jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P(*spec))
    )


def put(x, *spec):
    return jax.device_put(x, jax.P(*spec))


def collectives(function, *args):
    """The name of each one that the code asks for, and its first result's type."""
    names = ("all_gather", "reduce_scatter", "psum", "ppermute", "all_to_all")
    found = (eqn for eqn in equations(function, *args) if eqn.primitive.name.startswith(names))
    return [(eqn.primitive.name.removesuffix("_invariant"), eqn.outvars[0].aval) for eqn in found]


def gathered_floats(compiled):
    """The shapes of the float arrays that a compiled program gathers."""
    lines = (line.partition(" = ")[2] for line in compiled.as_text().splitlines() if " all-gather(" in line)
    results = (re.findall(r"f(?:16|32)\[([\d,]+)\]", line.partition(" all-gather(")[0]) for line in lines)
    return {tuple(map(int, shape.split(","))) for shapes in results for shape in shapes}


def assert_close(got, expected, tolerance=2e-5):
    """For float32, relative to each array's largest element."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert a.dtype == b.dtype
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=False)
