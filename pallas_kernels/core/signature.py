"""Says what each argument of an op is, so that no tool has to guess from a name or an annotation."""

import enum
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pallas_kernels.core.meshes import Role
from pallas_kernels.core.types import Keywords, Shape

_FURTHER = "leading axis "  # Begins the names of those after the second.


class Kind(enum.Enum):
    OPERAND = "a float array whose dtype decides the policy"
    FLOATS = "any other float array"
    INTEGERS = "an integer array"
    MASK = "a boolean array"
    SCALAR = "a number that may be traced"
    FLAG = "a static True or False"
    STATIC = "any other static value"

    @property
    def is_array(self) -> bool:
        return self in (Kind.OPERAND, Kind.FLOATS, Kind.INTEGERS, Kind.MASK)

    @property
    def is_float(self) -> bool:
        return self in (Kind.OPERAND, Kind.FLOATS)


class Argument(NamedTuple):
    """One argument.

    Attributes:
      axes: the names of an array's axes, in jaxtyping's notation. `#batch` may have size 1, or be left out in front.
        `*rows` stands for any number of leading axes: the first is called `rows`, and a second one `sequence`.
      trained: whether a training step takes its gradient.
      reversed_by: a flag of the same op that reverses the axes, as `tied` does those of a kernel.
      is_weight: whether FSDP may shard it. The op must then accept a `gathered.Gathered` in its place.
    """

    kind: Kind
    axes: str = ""
    trained: bool = False
    reversed_by: str | None = None
    is_weight: bool = False


SCALAR = Argument(Kind.SCALAR)
FLAG = Argument(Kind.FLAG)
STATIC = Argument(Kind.STATIC)


class MeshKeyword(NamedTuple):
    """A keyword of an op's sharded form, such as `row_axis`, by which the user names a mesh axis.

    Attributes:
      splits: the names of the arguments' axes that it splits.
      role: the keyword of `sharding.axes` that it follows, if any.
      usual: the axis of a data × model × sequence mesh that the bridge and the tests give it, if any.
      shares_batch_axes: whether it may have axes that split the batch too, since the op exchanges rows along them.
    """

    splits: tuple[str, ...]
    role: Role | None = None
    usual: Literal["data", "model", "sequence"] | None = None
    shares_batch_axes: bool = False


class Signature(NamedTuple):
    """An op's `arguments`, apart from `policy`, `implementation`, `config` and `class_axis`; and how they split."""

    arguments: Mapping[str, Argument]
    output_axes: str
    mesh_keywords: Mapping[str, MeshKeyword]

    def array_arguments(self, given: Keywords) -> dict[str, Argument]:
        """Those that are arrays, and that a call has."""
        return {name: x for name, x in self.arguments.items() if x.kind.is_array and given.get(name) is not None}

    def is_batch(self, dimension: str | None) -> bool:
        """Whether a dimension counts examples or tokens. An array that has one is an activation."""
        keywords = (x for x in self.mesh_keywords.values() if x.role in ("batch_axis", "sequence_axis"))
        is_leading = dimension == "sequence" or str(dimension).startswith(_FURTHER)
        return is_leading or any(dimension in x.splits for x in keywords)

    def dimensions(self, name: str, shape: Shape, given: Keywords) -> list[str | None]:
        """The name of each axis of an argument, or None for one that broadcasts. Any may be missing in front."""
        argument = self.arguments[name]
        axes = argument.axes.split()
        if argument.reversed_by and given.get(argument.reversed_by):
            axes.reverse()
        named = _expanded(axes, len(shape) - len(axes) + 1)
        if len(shape) > len(named):
            raise ValueError(f"{name}: expected shape [{', '.join(axes).replace('#', '')}], got {shape}")
        present = zip(named[len(named) - len(shape) :], shape, strict=True)
        return [None if axis.startswith("#") and size == 1 else axis.lstrip("#") for axis, size in present]

    def output_dimensions(self, axes: str, given: Keywords) -> list[str]:
        """The names in an output's `axes`. It has as many leading axes as the first operand."""
        name, first = next(item for item in self.arguments.items() if item[1].kind == Kind.OPERAND)
        return _expanded(axes.split(), given[name].ndim - len(first.axes.split()) + 1)


def _expanded(axes: list[str], leading: int) -> list[str]:
    """`axes` with the names of that many `leading` axes in place of a starred one."""
    if not axes or not axes[0].startswith("*"):
        return axes
    names = [axes[0].lstrip("*"), "sequence", *(f"{_FURTHER}{n}" for n in range(2, leading))]
    return names[: max(leading, 0)] + axes[1:]
