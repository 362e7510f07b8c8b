"""Declares what a mesh's automatic axes split."""

import contextlib
from collections.abc import Iterator

from pallas_kernels.core import meshes
from pallas_kernels.core.meshes import Axis, Role
from pallas_kernels.ops.attention import sharded
from pallas_kernels.ops.attention.context import KeyExchange
from pallas_kernels.ops.attention.order import SequenceOrder


@contextlib.contextmanager
def axes(
    *,
    batch_axis: Axis = None,
    sequence_axis: Axis = None,
    head_axis: Axis = None,
    class_axis: Axis = None,
    expert_axis: Axis = None,
    tensor_axis: Axis = None,
    sequence_order: SequenceOrder = "natural",
    key_exchange: KeyExchange = "auto",
) -> Iterator[None]:
    """A context, or a decorator, in which every op and layer on a mesh is split over these axes.

    It is part of `jit`'s cache key, and replaces any declaration around it. Each axis is a name or a tuple of names.
    With no mesh, the axes have no effect.

    Args:
      batch_axis: splits the examples, or the rows. Include the axes of FSDP.
      sequence_axis: splits the tokens of each example.
      head_axis: splits attention's heads.
      class_axis: splits a loss's classes.
      expert_axis: splits the experts.
      tensor_axis: splits the columns of `matmul` and `grouped_dense`, and the experts' hidden features.
      sequence_order: "balanced" if the tokens are in `balanced_order` throughout, so that attention need not reorder
        them. That goes for its segment ids, bias and mask too, while lengths and offsets count natural positions.
      key_exchange: how the keys of a split sequence reach the queries: "gather" or "ring". "auto" gathers them unless
        they and their gradients would take more than an eighth of a device's memory.

    Yields:
      Nothing.
    """
    roles: dict[Role, Axis] = {
        "batch_axis": batch_axis,
        "sequence_axis": sequence_axis,
        "head_axis": head_axis,
        "class_axis": class_axis,
        "expert_axis": expert_axis,
        "tensor_axis": tensor_axis,
    }
    options = sharded.checked_options(sequence_order, key_exchange)
    if sequence_order == "balanced" and not sequence_axis:
        raise ValueError("sequence_axis: expected the axes for which the sequence_order is balanced, got None")
    checked = tuple((role, meshes.checked_names(role, axis)) for role, axis in roles.items())
    with meshes.DECLARED(meshes.Declaration(checked, tuple(options.items()))):
        yield
