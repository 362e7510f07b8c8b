"""Any loss, split by rows, by classes, or both."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import PyTree

from pallas_kernels.core import arguments, calls, vma
from pallas_kernels.core.meshes import axis_names, axis_size
from pallas_kernels.core.op import AnyOp
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.signature import MeshKeyword
from pallas_kernels.core.types import Keywords
from pallas_kernels.ops.common import reductions, scalars


def mesh_keywords(rows: str) -> dict[str, MeshKeyword]:
    """For a loss whose signature calls its leading axes `rows`."""
    return {
        "row_axis": MeshKeyword((rows,), "batch_axis", usual="data"),
        "sequence_axis": MeshKeyword(("sequence",), "sequence_axis"),
        "class_axis": MeshKeyword(("classes",), "class_axis", usual="model"),
    }


def by_rows(op: AnyOp, partition: Partition, given: Keywords, output_axes: str) -> PyTree:
    """Each device gives the results of its rows."""
    for name in scalars.SCHEDULED.keys() & given.keys():
        if not scalars.is_neutral(name, given[name]):  # As an array, a new value needs no new trace.
            given = given | {name: scalars.scheduled(name, given[name])}
    # Any axes of the user's own `shard_map` have split the classes first.
    users_axes = axis_names(given.get("class_axis"))
    class_axis = users_axes + partition.axes("classes")
    results = partition.map(op.on_one_device, given | {"class_axis": class_axis or None}, output_axes)
    if "classes" in output_axes or vma.varying_axes(results).isdisjoint(users_axes):
        return results
    # They are the same on all those devices, but a nested `shard_map` has not kept that in their types.
    return jax.tree.map(lambda x: (lax.pmean if calls.is_float(x) else lax.pmax)(x, users_axes), results)


def on_mesh(op: AnyOp, partition: Partition, given: Keywords, choices: Sequence[str] = reductions.REDUCTIONS) -> PyTree:
    """The rows' losses are reduced outside, where the count of all rows is known."""
    reduction: Any = arguments.one_of("reduction", given.get("reduction", "rows"), tuple(choices))
    per_class = reduction == "none"
    output_axes = partition.signature.output_axes + (" classes" if per_class else "")
    losses = by_rows(op, partition, given | {"reduction": "none" if per_class else "rows"}, output_axes)

    counting = {name: given.get(name) for name in ("where", "labels") if name in partition.signature.arguments}
    where: Any = reductions.counted_rows(partition.place(counting))
    *rows, classes = np.shape(given[next(iter(partition.signature.arguments))])
    shape = (*rows, classes * axis_size(partition.mesh, given.get("class_axis")))
    return jax.tree.map(lambda x: reductions.reduce_terms(x, where, reduction, shape), losses)
