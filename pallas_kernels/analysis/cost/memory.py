"""How much of a core's VMEM and SMEM a kernel needs."""

import math
from collections.abc import Sequence
from typing import Literal

from jax.extend import core

from pallas_kernels.analysis import kernels, primitives, walker
from pallas_kernels.analysis.walker import Aval, BlockMapping, Eqn, Jaxpr, OpenJaxpr, Var
from pallas_kernels.core.chips import Chip
from pallas_kernels.pallas import tiling

OnChipSpace = Literal["vmem", "smem"]

# These give views of other memory, or values that are cheaper to make again than to keep.
_VIEWS = primitives.names("""
    bitcast bitcast_convert_type broadcast_in_dim broadcast_to concatenate get iota reshape slice split squeeze swap
    tile
""")
# Where a ref ends up if its `memory_space` leaves the choice to the compiler.
_IMPLIED_SPACES = {"any": "hbm", "none": "vmem", "default": "vmem"}


def needed(kernel: Eqn, space: OnChipSpace) -> dict[str, int]:
    """A `pallas_call`'s bytes in `space`, by use."""
    grid_mapping = kernel.params["grid_mapping"]
    body = kernel.params["jaxpr"]

    # A kernel takes its scalar-prefetch tables, then its input and output blocks, then its scratch.
    ref_bytes = [_ref_bytes(ref, space) for ref in refs_of(kernel)]
    blocks_start = grid_mapping.num_index_operands
    scratch_start = blocks_start + len(grid_mapping.block_mappings)
    blocks = zip(grid_mapping.block_mappings, ref_bytes[blocks_start:scratch_start], strict=True)
    return {
        "tables": sum(ref_bytes[:blocks_start]),
        "blocks": sum(buffer_count(mapping) * size for mapping, size in blocks),
        "scratch": sum(ref_bytes[scratch_start:]),
        "live values": _peak_live_bytes(body, space),
    }


def refs_of(kernel: Eqn) -> list[Aval]:
    """The types of what a `pallas_call`'s body takes.

    Of a `pl.core_map`'s operands only the blocks say where they are.
    """
    grid_mapping = kernel.params["grid_mapping"]
    refs = [var.aval for var in walker.inputs(kernel.params["jaxpr"])]
    for position, mapping in enumerate(grid_mapping.block_mappings, grid_mapping.num_index_operands):
        if kernels.is_ref(refs[position]):
            refs[position] = refs[position].update(memory_space=mapping.block_aval.memory_space)
    return refs


def vmem_limit(kernel: Eqn, chip: Chip) -> int:
    """What a `pallas_call` asks for, or else the compiler's default."""
    asked = getattr(kernel.params["compiler_params"], "vmem_limit_bytes", None)
    default = 16 * tiling.MIB if chip.info.generation <= 5 else 32 * tiling.MIB
    return asked or default


def space_of(ref: Aval) -> str:
    """Where a ref lives: "hbm", "vmem", "smem" or "semaphore_mem"."""
    if not kernels.is_ref(ref):  # A scalar that a `pl.kernel` closes over.
        return "smem"
    name = str(getattr(ref.memory_space, "value", ref.memory_space)).lower()
    return _IMPLIED_SPACES.get(name, name)


def buffer_count(mapping: BlockMapping) -> int:
    """How many copies of a block the pipeline keeps."""
    if mapping.pipeline_mode is not None:
        return mapping.pipeline_mode.buffer_count
    is_whole_array = mapping.has_trivial_window()
    return 1 if is_whole_array else 2


def rows_and_lanes(shape: Sequence[int]) -> tuple[int, int]:
    """The last two axes, which are the ones laid out in registers. One that is missing counts as 1."""
    *_, rows, lanes = 1, 1, *shape
    return rows, lanes


def _ref_bytes(ref: Aval, space: OnChipSpace) -> int:
    """What the ref takes of `space`: nothing, if it lives elsewhere."""
    if space_of(ref) != space:
        return 0
    if space == "smem":
        return math.prod(ref.shape) * ref.dtype.itemsize
    return _vmem_bytes(ref)


def _vmem_bytes(aval: Aval) -> int:
    """The size once padded to whole registers. A 1-D array fills their sublanes as well as their lanes."""
    if len(aval.shape) == 1:
        return tiling.round_up(aval.shape[0], tiling.SUBLANES * tiling.LANES) * aval.dtype.itemsize
    return tiling.padded_bytes(aval.shape, aval.dtype)


def _peak_live_bytes(jaxpr: Jaxpr, space: OnChipSpace) -> int:
    """The most bytes of scoped buffers and vector values alive at once."""
    body = walker.body_of(jaxpr)
    last_uses = _last_uses(body)
    live: dict[Var, int] = {}
    peak = 0
    for position, eqn in enumerate(body.eqns):
        # Operands that die here go first, since the results may reuse their space.
        live = {var: size for var, size in live.items() if last_uses.get(var, position) > position}
        peak = max(peak, sum(live.values()) + _bytes_inside(eqn, space))
        if space == "vmem" and eqn.primitive.name not in _VIEWS:
            vectors = [var for var in eqn.outvars if getattr(var.aval, "shape", ())]
            live |= {var: _vmem_bytes(var.aval) for var in vectors}
        peak = max(peak, sum(live.values()))
    return peak


def _last_uses(body: OpenJaxpr) -> dict[Var, int]:
    """The position of the last equation that reads each variable. Outputs are read after all of them."""
    readers = [eqn.invars for eqn in body.eqns] + [body.outvars]
    return {var: position for position, read in enumerate(readers) for var in read if not isinstance(var, core.Literal)}


def _bytes_inside(eqn: Eqn, space: OnChipSpace) -> int:
    """What a branch, a loop or a `run_scoped` needs while it runs."""
    size = max((_peak_live_bytes(inner, space) for inner in walker.nested(eqn)), default=0)
    if eqn.primitive.name == "run_scoped":
        allocated = eqn.params["jaxpr"].invars
        size += sum(_ref_bytes(ref.aval, space) for ref in allocated)
    return size
