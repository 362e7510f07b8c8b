"""A call's split, as `splitting.choose` has decided it, and the sharding of each argument that follows from that."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from pallas_kernels.core import arguments, calls, mapping, meshes
from pallas_kernels.core.mapping import explicit_axes, only, to_spec
from pallas_kernels.core.meshes import AnyMesh, AxisNames
from pallas_kernels.core.op import standard_promotion
from pallas_kernels.core.signature import Kind, Signature
from pallas_kernels.core.types import Keywords


@dataclasses.dataclass(frozen=True)
class Partition:
    """How one call of an op is split.

    Attributes:
      signature: the op's.
      mesh: the call's.
      split: the mesh axes that split each dimension of the work, by its name in the signature.
      gathered: for each weight, the further axes that split each of its dimensions until the op gathers it.
    """

    signature: Signature
    mesh: AnyMesh
    split: Mapping[str, AxisNames]
    gathered: Mapping[str, tuple[AxisNames, ...]]

    def axes(self, *dimensions: str | None) -> AxisNames:
        """The mesh axes that split any of these dimensions."""
        return tuple(axis for name in dimensions for axis in self.split.get(name or "", ()))

    def devices(self, dimension: str) -> int:
        """Into how many shards a dimension is split."""
        return meshes.axis_size(self.mesh, self.axes(dimension))

    def batch_axes(self) -> AxisNames:
        """The mesh axes that split the batch, in any of its dimensions."""
        return self.axes(*filter(self.signature.is_batch, self.split))

    def place(self, given: Keywords) -> Keywords:
        """The arguments as arrays whose explicit shardings agree, so that JAX can combine them outside `map`."""
        given = as_arrays(self.signature, given)
        return given | {name: mapping.placed(self.mesh, given[name], spec) for name, spec in self._specs(given).items()}

    @standard_promotion
    def map(
        self, local: Callable[..., PyTree], given: Keywords, output_axes: str | tuple[str, ...] | None = None
    ) -> PyTree:
        """`local(**given)` on each device's shards. Equal calls share a compilation.

        Args:
          local: it gets a `gathered.Gathered` for each weight that the batch's axes split.
          given: an array that the signature does not list is replicated.
          output_axes: the dimensions of all the outputs, or of each in a tuple. By default, the signature's.
        """
        given = as_arrays(self.signature, given)
        if not meshes.free_axes(self.mesh):
            return local(**given)
        specs = self._specs(given)
        out_specs = jax.tree.map(lambda x: self._output_spec(x, given), output_axes or self.signature.output_axes)
        function, arrays = calls.bind(local, given)
        static = mapping.Static(
            function,
            self.mesh,
            in_specs=tuple((name, specs.get(name, jax.P())) for name in arrays),
            out_specs=out_specs,
            weights=tuple((name, self._gathers(name, given)) for name in specs if self._gathers(name, given)),
        )
        return mapping.run(static, arrays)

    def _gathers(self, name: str, given: Keywords) -> tuple[AxisNames, ...]:
        """Quantised weights have no gradient, so they are left to `jax.reshard`, like any small array."""
        x = given[name]
        return self.gathered.get(name, ()) if isinstance(x, jax.Array) and x.size else ()

    def _specs(self, given: Keywords) -> dict[str, PyTree]:
        return {
            name: jax.tree.map(functools.partial(self._argument_spec, name, given), given[name])
            for name in self.signature.array_arguments(given)
        }

    def _argument_spec(self, name: str, given: Keywords, x: jax.Array) -> PartitionSpec:
        dimensions = self.signature.dimensions(name, x.shape, given)
        further = self._gathers(name, given) or [()] * x.ndim
        wanted = [self.axes(dimension) + axes for dimension, axes in zip(dimensions, further, strict=True)]
        is_activation = any(map(self.signature.is_batch, dimensions))
        if is_activation and self.signature.arguments[name].kind.is_float:
            _refuse_to_gather(self.mesh, name, x, wanted)
        return to_spec(wanted)

    def _output_spec(self, axes: str, given: Keywords) -> PartitionSpec:
        return to_spec([self.axes(name) for name in self.signature.output_dimensions(axes, given)])


def as_arrays(signature: Signature, given: Keywords) -> Keywords:
    """The arguments, with lists and NumPy arrays as JAX arrays, and static values hashable."""

    def converted(name: str, value: object) -> object:
        kind = signature.arguments[name].kind if name in signature.arguments else None
        if kind is not None and kind.is_array:
            return jax.tree.map(functools.partial(arguments.as_jax_array, name), value, is_leaf=_is_one_array)
        is_static = kind in (Kind.STATIC, Kind.FLAG) and not isinstance(value, jax.core.Tracer)
        if isinstance(value, np.generic) or (is_static and isinstance(value, np.ndarray | jax.Array)):
            return value.tolist()
        if isinstance(value, np.ndarray):
            return arguments.as_jax_array(name, value)
        if is_static and isinstance(value, list | tuple):
            return tuple(converted(name, x) for x in value)
        return value

    return {name: converted(name, value) for name, value in given.items()}


def _is_one_array(x: object) -> bool:
    """A sequence of numbers or a Flax parameter is. A tuple of arrays, such as a pair of segment ids, is not."""
    is_numbers = isinstance(x, list) or (isinstance(x, tuple) and all(map(np.isscalar, x)))
    return is_numbers or hasattr(x, "__jax_array__")


def _refuse_to_gather(mesh: AnyMesh, name: str, x: jax.Array, wanted: Sequence[AxisNames]) -> None:
    """An activation may be split further, which moves nothing."""
    real = [axis for axis in mesh.explicit_axes if mesh.shape[axis] > 1]
    pairs = zip(only(real, explicit_axes(x)), only(real, wanted), strict=True)
    if any(present != names[: len(present)] for present, names in pairs):
        spec = to_spec(only(mesh.explicit_axes, wanted))
        raise ValueError(
            f"{name}: expected it sharded as {spec}, got {to_spec(explicit_axes(x))}. That would move it between "
            f"devices. If you mean to, pass jax.reshard({name}, jax.{spec})."
        )
