"""What `preflight` reports."""

import dataclasses

from pallas_kernels.analysis.findings import Findings


@dataclasses.dataclass(frozen=True)
class LineSize:
    """The operations that one line of a kernel became, apart from those of the kind `other`.

    Attributes:
      file: the file of your own code that leads to them.
      line: the line in that file.
      inside: if they are in a library that this line calls, their file and line there.
      operations: how many they are.
      relayouts: how many of them only bring a value into the layout that the line needs.
    """

    file: str
    line: int
    inside: str | None
    operations: int
    relayouts: int


@dataclasses.dataclass(frozen=True)
class KernelSize:
    """The operations of a kernel after Mosaic's layout passes.

    They measure its code and not its time: a loop's body counts once, and every branch counts. Each works on one
    register, except that a matrix product or a transpose works on a whole tile.

    Attributes:
      name: the kernel's `name`, or else that of its function.
      arithmetic: vector arithmetic, comparisons, selections and elementary functions.
      loads: loads from VMEM.
      stores: stores to VMEM.
      packing: packing narrow types into 32-bit words, and unpacking them.
      cross_lane: transposes, and rotations, gathers and reductions along lanes.
      cross_sublane: shuffles, rotations, gathers and reductions along sublanes.
      matrix: matrix products.
      other: scalar work, copies, control flow, constants, and casts that change no bit.
      lines: where the operations come from, the largest line first.
    """

    name: str
    arithmetic: int = 0
    loads: int = 0
    stores: int = 0
    packing: int = 0
    cross_lane: int = 0
    cross_sublane: int = 0
    matrix: int = 0
    other: int = 0
    lines: tuple[LineSize, ...] = dataclasses.field(default=(), repr=False, compare=False)

    @property
    def mix(self) -> dict[str, int]:
        """The counts above, by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.type is int}

    @property
    def operations(self) -> int:
        """All of them."""
        return sum(self.mix.values())

    @property
    def relayouts(self) -> int:
        """Those that only bring a value into another layout. They are part of the counts above."""
        return sum(line.relayouts for line in self.lines)

    def __str__(self) -> str:
        mix = ", ".join(f"{count:,} {kind.replace('_', '-')}" for kind, count in self.mix.items() if count)
        return f"{self.name}: {self.operations:,} operations ({mix}), of which {self.relayouts:,} in relayouts"


@dataclasses.dataclass(frozen=True, repr=False)
class Preflight(Findings):
    """The report of `preflight`. Printing it lists the findings, and then the kernels.

    Attributes:
      on: the chip for which the function was checked.
      findings: one for each kind of problem at each place.
      accepted: always empty, since only `audit` has findings that may be meant.
      kernels: with `mosaic=True`, the size of each distinct kernel that the passes compiled, in program order.
    """

    kernels: list[KernelSize] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *map(str, self.kernels)])
