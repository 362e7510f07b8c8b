"""Runs a kernel split over a mesh of data × model × sequence devices."""

import dataclasses
import functools
import math
import re
from typing import Any

import jax
from jaxtyping import PyTree

from pallas_kernels.core.spec import KernelSpec
from pallas_kernels.core.types import Shape
from pallas_kernels.pallas import tiling
from tpu_bridge.errors import UsageError

AXES = ("data", "model", "sequence")


def parse(text: str) -> dict[str, int]:
    """The text 2x4 means data=2 and model=4."""
    parts = text.lower().split("x")
    if len(parts) > len(AXES) or not all(re.fullmatch(r"[1-9][0-9]{0,3}", part) for part in parts):
        raise UsageError(f"mesh: expected the sizes of {' x '.join(AXES)}, such as 2x4 or 2x2x2, got {text!r}")
    return dict.fromkeys(AXES, 1) | dict(zip(AXES, map(int, parts), strict=False))


def make(sizes: dict[str, int]) -> jax.sharding.Mesh:
    if math.prod(sizes.values()) > jax.device_count():
        raise UsageError(f"mesh: expected at most the {jax.device_count()} devices that JAX has, got {sizes}")
    return jax.make_mesh(tuple(sizes.values()), AXES, (jax.sharding.AxisType.Auto,) * len(AXES))


def on_mesh(spec: KernelSpec, mesh: jax.sharding.Mesh) -> KernelSpec:
    """The spec with the sharded op in place of its own, and default shapes that the mesh divides."""
    mesh_axes = {}
    divisors: dict[str, int] = {}
    for name, keyword in spec.signature.mesh_keywords.items():
        if keyword.usual and mesh.shape[keyword.usual] > 1:
            mesh_axes[name] = keyword.usual
            divisors |= dict.fromkeys(keyword.splits, mesh.shape[keyword.usual])

    def divisible(shape: Shape) -> Shape:
        return tuple(tiling.round_up(size, divisors.get(axis, 1)) for axis, size in zip(spec.axes, shape, strict=True))

    @functools.wraps(spec.function)
    def function(**inputs: Any) -> PyTree:
        return spec.sharded(mesh, **inputs, **mesh_axes)

    return dataclasses.replace(
        spec,
        function=function,  # type: ignore[arg-type]
        small_shape=divisible(spec.small_shape),
        real_shapes=tuple(map(divisible, spec.real_shapes)),
        excerpt=None,
        same_bits=None,
    )
