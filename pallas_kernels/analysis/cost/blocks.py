"""Straight-line vector code: what lies between a kernel's branches, loops and waits."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence

from pallas_kernels.analysis.cost import registers, timeline
from pallas_kernels.analysis.cost.registers import Vector
from pallas_kernels.analysis.cost.usage import NOTHING, Usage
from pallas_kernels.analysis.walker import Eqn
from pallas_kernels.core.chips import Chip


@dataclasses.dataclass(eq=False)
class Op:
    """An equation on vectors.

    Attributes:
      operands: None for those that are not vectors.
      is_repeat: whether the block has computed the same before. The compiler then does it once.
    """

    eqn: Eqn
    operands: list[Vector | None]
    results: list[Vector]
    is_repeat: bool = False


@dataclasses.dataclass(eq=False)
class Piece:
    """A block, or what lies between two starts of copies in it.

    Attributes:
      usage: of its scalar work.
      times: how often it runs in a row, as the body of a loop.
    """

    block: "Block"
    ops: list[Op] = dataclasses.field(default_factory=list)
    usage: Usage = NOTHING
    times: int = 1


class Block:
    """Code that the compiler schedules as a whole.

    Attributes:
      piece: the piece that is being written.
      has_vectors: whether any of its pieces has an `Op`.
    """

    def __init__(self) -> None:
        self.piece = Piece(self)
        self.has_vectors = False
        self._computed: dict[Hashable, list[Vector]] = {}
        self._stores = 0

    def add(self, eqn: Eqn, args: Sequence[Hashable]) -> list[Vector]:
        """Adds an equation whose operands are vectors, scalars and refs, and returns its results."""
        self.has_vectors = True
        self._stores += bool(eqn.effects) and eqn.primitive.name != "get"
        # What reads a ref or has an effect equals nothing from before the last store.
        key = (eqn.primitive, tuple(args), tuple(map(_hashable, eqn.params.values())), bool(eqn.effects) * self._stores)
        is_repeat = key in self._computed
        if not is_repeat:
            self._computed[key] = [Vector(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
        operands = [x if isinstance(x, Vector) else None for x in args]
        self.piece.ops.append(Op(eqn, operands, self._computed[key], is_repeat))
        return self._computed[key]

    def end_piece(self) -> Piece:
        """Begins a new piece, and returns the last."""
        piece = self.piece
        self.piece = Piece(self)
        return piece


def _hashable(param: object) -> Hashable:
    return param if isinstance(param, Hashable) else id(param)


def priced(pieces: Sequence[Piece], chip: Chip) -> list[timeline.Work]:
    """The work of each piece. Those of one block must come in order."""
    traffic: dict[Block, registers.Traffic] = collections.defaultdict(lambda: registers.Traffic(chip))
    of_blocks: dict[Block, Usage] = collections.defaultdict(Usage)
    of_pieces = []
    for piece in pieces:
        usage = piece.usage
        if piece.ops and piece.block not in traffic:
            usage += Usage(stretches=1)
        for op in piece.ops:
            if not op.is_repeat:
                usage += traffic[piece.block].add(op.eqn, op.operands, op.results)
        of_blocks[piece.block] += usage
        of_pieces.append(usage * piece.times)
    return [timeline.Work(usage, of_blocks[piece.block]) for piece, usage in zip(pieces, of_pieces, strict=True)]
