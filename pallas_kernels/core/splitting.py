"""Decides how a call is split over a mesh, from its op's `Signature`.

Each of the signature's mesh keywords gets its axes from three sources, in this order:

1. what the caller has named, in a function of `sharding` or in a layer;
2. the explicit axes in the arguments' types;
3. what `sharding.axes` has declared.

The keywords of the batch go first. An axis that splits the batch can split no other part of the work, so where it
splits a weight too, as in FSDP, that weight is gathered. Only `moe` can send the tokens to the weights instead.
"""

import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from pallas_kernels.core import mapping, meshes, partition
from pallas_kernels.core.meshes import AnyMesh, Axis, AxisNames, axis_names, axis_size
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.precision import SCALE_BLOCK
from pallas_kernels.core.signature import Argument, MeshKeyword, Signature
from pallas_kernels.core.types import Keywords


def choose(
    signature: Signature,
    given: Keywords,
    mesh: AnyMesh,
    named: Mapping[str, Axis],
    annotations: Mapping[str, Iterable[Axis]] | None = None,
) -> Partition:
    """How to split a call.

    Args:
      signature: the op's.
      given: its arguments.
      mesh: from `meshes.find`.
      named: the axes that the caller gave to some of the mesh keywords.
      annotations: what splits each dimension of some weights, if a layer knows more than their types say.
    """
    arrays = list(_arrays(signature, partition.as_arrays(signature, given), mesh, annotations or {}))
    chooser = _Chooser(signature, arrays, mesh, {k: meshes.checked_names(k, axis) for k, axis in named.items()})
    if meshes.DECLARED.value is None and not any(named.values()):
        automatic = [x for x in mesh.auto_axes if mesh.shape[x] > 1 and x not in meshes.mapped_axes(mesh)]
        if automatic:
            _warn_once(
                f"pallas_kernels cannot see how arrays are sharded over the automatic mesh axes {tuple(automatic)}, so "
                "its ops are replicated over them: every device gathers the inputs and does all of the work. Declare "
                "the axes around your step, as in `with pk.sharding.axes(batch_axis=..., head_axis=..., "
                "class_axis=...):`, or use explicit mesh axes."
            )
    return Partition(signature, mesh, chooser.split_dimensions(), chooser.gathered_weights())


def required_mesh(arguments: PyTree, given: AnyMesh | None = None) -> AnyMesh:
    """The mesh of a call that names some axes."""
    mesh = meshes.find(arguments, given)
    if mesh is None or mesh.empty:
        raise ValueError("mesh: expected a mesh, got none. Pass one, or make the call under `with jax.set_mesh(mesh)`.")
    return mesh


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class _Dimension(NamedTuple):
    """One dimension of an array, and the mesh axes that are known to split it.

    Attributes:
      size: for the block scales of `QuantizedWeights`, that of the values.
      entries: the array's own size.
    """

    name: str | None
    size: int
    axes: AxisNames
    entries: int


class _Array(NamedTuple):
    name: str
    argument: Argument
    dimensions: list[_Dimension]
    is_activation: bool


def _arrays(
    signature: Signature, given: Keywords, mesh: AnyMesh, annotations: Mapping[str, Iterable[Axis]]
) -> Iterator[_Array]:
    for name, argument in signature.array_arguments(given).items():
        leaves = jax.tree.leaves(given[name])
        for x in leaves:
            known = list(mapping.explicit_axes(x))
            for i, axis in zip(range(x.ndim), annotations.get(name, ()), strict=False):
                known[i] += tuple(n for n in axis_names(axis) if n in mesh.auto_axes and mesh.shape[n] > 1)
            names = signature.dimensions(name, x.shape, given)
            pairs = zip(x.shape, leaves[0].shape if argument.is_weight else x.shape, strict=True)
            sizes = [whole if whole == own * SCALE_BLOCK else own for own, whole in pairs]
            dimensions = list(map(_Dimension, names, sizes, known, x.shape))
            yield _Array(name, argument, dimensions, is_activation=any(map(signature.is_batch, names)))


class _Chooser:
    """Gives each mesh axis to at most one keyword."""

    def __init__(
        self, signature: Signature, arrays: list[_Array], mesh: AnyMesh, named: Mapping[str, AxisNames]
    ) -> None:
        self._signature = signature
        self._mesh = mesh
        self._named = named
        self._taken = (*mesh.manual_axes, *meshes.mapped_axes(mesh))
        self._arrays = sorted(arrays, key=lambda x: not x.is_activation)  # An activation's type outranks a weight's.
        self._keywords = dict(signature.mesh_keywords)
        for name in self._dimension_names():
            if signature.is_batch(name) and all(name not in x.splits for x in self._keywords.values()):
                self._keywords[name] = MeshKeyword((name,))  # Only a type can split a further leading axis.

        self._chosen: dict[str, AxisNames] = dict.fromkeys(self._keywords, ())
        self._shared_with_batch: dict[str, AxisNames] = dict.fromkeys(self._keywords, ())
        for keywords in (self._of_batch(), [k for k in self._keywords if k not in self._of_batch()]):
            for source in (self._take_named, self._take_typed, self._take_declared):
                for keyword in keywords:
                    source(keyword)

    # The results.

    def split_dimensions(self) -> dict[str, AxisNames]:
        """Each dimension takes as many of its keyword's axes as divide it: two key heads take two of eight devices."""
        split: dict[str, AxisNames] = {}
        for keyword, axes in self._chosen.items():
            names = self._keywords[keyword].splits
            # An axis of size 1 would cost a sum over one device. It is kept only for the type of the output.
            is_in_output = any(self._signature.is_batch(x) or x in self._signature.output_axes.split() for x in names)
            kept = tuple(x for x in axes if self._mesh.shape[x] > 1 or (is_in_output and x in self._mesh.explicit_axes))
            split |= {name: self._dividing(kept, self._size(name)) for name in names if self._sizes(name)}
        return split

    def gathered_weights(self) -> dict[str, tuple[AxisNames, ...]]:
        """For each float weight, the axes of the batch that split each of its dimensions."""
        split = self.split_dimensions()
        gathered = {}
        for array in self._arrays:
            if not array.argument.is_weight or array.is_activation:
                continue
            left = {axis for name, axes in split.items() if self._signature.is_batch(name) for axis in axes}
            left -= {axis for x in array.dimensions for axis in split.get(x.name or "", ())}
            per_dimension = []
            for name, size, known, _ in array.dimensions:
                shared = (x for k, axes in self._shared_with_batch.items() if name in self._splits(k) for x in axes)
                wanted = tuple(x for x in dict.fromkeys((*known, *shared)) if x in left and self._mesh.shape[x] > 1)
                per_dimension.append(self._dividing(wanted, size // axis_size(self._mesh, split.get(name or ""))))
                left -= set(per_dimension[-1])
            gathered[array.name] = tuple(per_dimension)
        return gathered

    # The three sources.

    def _take_named(self, keyword: str) -> None:
        axes = self._named.get(keyword, ())
        if not axes:
            return
        self._check_in_mesh(keyword, axes)
        if taken := [axis for axis in axes if axis in self._taken]:
            raise ValueError(
                f"{keyword}: expected axes that no shard_map or vmap has taken over, got {taken[0]!r}. Leave it out: "
                "the arrays are already split over it."
            )
        if not any(map(self._sizes, self._splits(keyword))):
            first = self._arrays[0]
            shape = tuple(x.size for x in first.dimensions)
            raise ValueError(f"{keyword}: expected {first.name} to have such an axis, got shape {shape}. Leave it out.")
        for axis in axes:
            owner = self._owner(axis)
            if owner and not (owner in self._of_batch() and self._splits_a_weight(keyword)):
                raise ValueError(
                    f"{keyword}: expected axes that split nothing else, got {axis!r}, which also splits "
                    f"{self._splits(owner)[0]} ({owner}). Give {axis!r} to only one of the two."
                )
        own = self._without_taken(keyword, axes)
        if self._usable(keyword, own) != own:
            self._check_equally_large(keyword)
            sizes = {name: self._size(name) for name in self._splits(keyword) if self._sizes(name)}
            raise ValueError(
                f"{keyword}: expected axes whose size divides that of {sizes}, got {own} with "
                f"{axis_size(self._mesh, own)} devices. Pad the arrays, or name fewer axes."
            )
        self._chosen[keyword] = own

    def _take_typed(self, keyword: str) -> None:
        for array in self._arrays:
            for dimension in array.dimensions:
                if dimension.name in self._splits(keyword):
                    barred = () if array.argument.kind.is_float else self._in_other_dimensions(keyword)
                    free = (x for x in dimension.axes if self._is_open(x, keyword) and x not in barred)
                    own = self._usable(keyword, tuple(free))
                    if own[: len(self._chosen[keyword])] == self._chosen[keyword]:
                        self._chosen[keyword] = own

    def _take_declared(self, keyword: str) -> None:
        if self._named.get(keyword):
            return
        in_activations = {axis for x in self._arrays if x.is_activation for d in x.dimensions for axis in d.axes}
        for role in self._roles(keyword):
            declared = meshes.declared_roles().get(role, ())
            self._check_in_mesh(role, declared)
            free = (x for x in declared if x not in self._taken and self._mesh.shape[x] > 1)
            for axis in self._without_taken(keyword, tuple(free)):
                if (axis in in_activations and not self._is_shared(axis, keyword)) or not self._is_open(axis, keyword):
                    continue
                wanted = (*self._chosen[keyword], axis)
                if self._usable(keyword, wanted) == wanted:
                    self._chosen[keyword] = wanted
                elif sizes := {size for name in self._splits(keyword) for size in self._sizes(name)} - {1}:
                    _warn_once(
                        f"pallas_kernels cannot split {self._splits(keyword)[0]} of size {sorted(sizes)} evenly over "
                        f"{role}={declared}, so that op is replicated over {axis!r}. Pad the arrays to avoid this."
                    )

    def _roles(self, keyword: str) -> list[meshes.Role]:
        """Rows that have no axis for the sequence are flattened tokens, which both roles split."""
        role = self._keywords[keyword].role
        of_sequence = (x for x in self._keywords.values() if x.role == "sequence_axis")
        if role == "batch_axis" and not any(self._sizes(name) for x in of_sequence for name in x.splits):
            return [role, "sequence_axis"]
        return [] if role is None else [role]

    # Mesh axes.

    def _check_in_mesh(self, keyword: str, axes: AxisNames) -> None:
        if unknown := [axis for axis in axes if axis not in self._mesh.axis_names]:
            raise ValueError(f"{keyword}: expected some of the mesh's axes {self._mesh.axis_names}, got {unknown[0]!r}")

    def _owner(self, axis: str) -> str | None:
        return next((keyword for keyword, axes in self._chosen.items() if axis in axes), None)

    def _is_shared(self, axis: str, keyword: str) -> bool:
        """Whether the batch has the axis, and the keyword may take it as well."""
        owners = [other for other, axes in self._chosen.items() if axis in axes]
        return self._keywords[keyword].shares_batch_axes and len(owners) == 1 and owners[0] in self._of_batch()

    def _is_open(self, axis: str, keyword: str) -> bool:
        """Whether no other keyword has the axis, or is going to by name."""
        if axis in self._chosen[keyword] or self._is_shared(axis, keyword):
            return True
        is_named = any(axis in axes and not self._splits_a_weight(other) for other, axes in self._named.items())
        return self._owner(axis) is None and not is_named and axis not in self._taken

    def _in_other_dimensions(self, keyword: str) -> AxisNames:
        """Those that split something else in a float activation. Labels and masks may move, and that may not."""
        floats = (x for x in self._arrays if x.is_activation and x.argument.kind.is_float)
        others = (d for x in floats for d in x.dimensions if d.name not in self._splits(keyword))
        return tuple(axis for dimension in others for axis in dimension.axes)

    def _without_taken(self, keyword: str, axes: AxisNames) -> AxisNames:
        """Those that the batch has are noted, since the keyword's weights are then stored split over them."""
        self._shared_with_batch[keyword] += tuple(axis for axis in axes if self._owner(axis) in self._of_batch())
        return tuple(axis for axis in axes if self._owner(axis) is None or self._is_shared(axis, keyword))

    def _dividing(self, axes: AxisNames, size: int) -> AxisNames:
        """The most of the first `axes` that divide `size`."""
        return next(axes[:n] for n in range(len(axes), -1, -1) if size % axis_size(self._mesh, axes[:n]) == 0)

    def _usable(self, keyword: str, axes: AxisNames) -> AxisNames:
        """The most of the first `axes` that divide any of the keyword's dimensions."""
        present = filter(self._sizes, self._splits(keyword))
        return max((self._dividing(axes, self._size(name)) for name in present), key=len, default=())

    # Dimensions.

    def _splits(self, keyword: str) -> tuple[str, ...]:
        return self._keywords[keyword].splits

    def _of_batch(self) -> list[str]:
        return [keyword for keyword in self._keywords if self._signature.is_batch(self._splits(keyword)[0])]

    def _splits_a_weight(self, keyword: str) -> bool:
        weights = (x for x in self._arrays if x.argument.is_weight and not x.is_activation)
        return any(dimension.name in self._splits(keyword) for x in weights for dimension in x.dimensions)

    def _dimension_names(self) -> list[str]:
        return [x.name for array in self._arrays for x in array.dimensions if x.name is not None]

    def _sizes(self, name: str) -> set[int]:
        return {x.size for array in self._arrays for x in array.dimensions if x.name == name}

    def _check_equally_large(self, keyword: str) -> None:
        for name in self._splits(keyword):
            if len(self._sizes(name)) > 1:
                sizes = {x.name: d.size for x in self._arrays for d in x.dimensions if d.name == name}
                raise ValueError(f"{keyword}: expected one size of {name} in every argument, got {sizes}")

    def _size(self, name: str) -> int:
        """Where arrays differ, as two padded vocabularies may, their shards would not line up: nothing divides it."""
        entries = (x.entries for array in self._arrays for x in array.dimensions if x.name == name)
        return math.gcd(*entries) if len(self._sizes(name)) == 1 else 1
