"""The experts split by tokens, by experts, and by hidden features."""

import jax

from pallas_kernels.core.partition import Partition, as_arrays
from pallas_kernels.core.signature import Argument, Kind, MeshKeyword
from pallas_kernels.core.types import Keywords
from pallas_kernels.ops.moe import api
from pallas_kernels.ops.moe.plan import Split, snapshot

# The contraction's axis is marked as one that broadcasts, because it has size 1 in the scales of `QuantizedWeights`.
MATRICES = {
    "gate": Argument(Kind.OPERAND, "experts #D F", trained=True, is_weight=True),
    "up": Argument(Kind.OPERAND, "experts #D F", trained=True, is_weight=True),
    "down": Argument(Kind.OPERAND, "experts #F D", trained=True, is_weight=True),
    "gate_bias": Argument(Kind.FLOATS, "experts F"),
    "up_bias": Argument(Kind.FLOATS, "experts F"),
    "down_bias": Argument(Kind.FLOATS, "experts D"),
}
MESH_KEYWORDS = {
    "row_axis": MeshKeyword(("tokens",), "batch_axis", usual="data"),
    "sequence_axis": MeshKeyword(("sequence",), "sequence_axis"),
    "expert_axis": MeshKeyword(("experts",), "expert_axis", usual="model", shares_batch_axes=True),
    "tensor_axis": MeshKeyword(("F",), "tensor_axis"),
}


def split_of(partition: Partition) -> Split:
    return Split(partition.batch_axes(), partition.axes("experts"), partition.axes("F"))


def moe(partition: Partition, given: Keywords) -> jax.Array:
    gate, *_scales = jax.tree.leaves(as_arrays(partition.signature, {"gate": given["gate"]}))
    hidden_features = gate.shape[-1] // partition.devices("F")
    gated = snapshot(given.get("activation", jax.nn.silu), given.get("gated_activation"), hidden_features)
    return partition.map(api.moe_shard, given | {"split": split_of(partition), "gated_activation": gated})
