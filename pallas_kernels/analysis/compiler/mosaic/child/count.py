"""Counts the operations that the passes leave, by what they do and by where they came from."""

from collections import Counter

from jaxlib.mlir import ir

from . import origins, walk


def _each(kind: str, names: str) -> dict[str, str]:
    return {f"tpu.{name}": kind for name in names.split()}


# The kinds are the fields of `KernelSize`.
_KINDS = {
    **_each("arithmetic", "create_mask create_subelement_mask iota prng_random_bits reciprocal weird"),
    **_each("loads", "load shuffled_load"),
    **_each("stores", "store shuffled_store"),
    **_each("packing", "mask_cast pack_elementwise pack_subelements pack_vmsk unpack_elementwise unpack_subelements"),
    **_each("cross_lane", "broadcast_in_sublanes transpose"),
    **_each("cross_sublane", "sublane_shuffle"),
    **_each("matrix", "matmul"),
}
# These work along lanes or along sublanes, as the named attribute says.
_AXIS_ATTRIBUTES = {
    "tpu.all_reduce": "dim",
    "tpu.dynamic_gather": "dimensions",
    "tpu.dynamic_rotate": "dimension",
    "tpu.gather": "dimension",
    "tpu.rotate": "dimension",
}
_LANE_AXIS = 1
_FREE = ("arith.bitcast", "arith.constant")


def operations(module: ir.Module) -> dict[str, Counter[str]]:
    """The fields of `passes.Outcome` that hold counts."""
    by_kind: Counter[str] = Counter()
    by_origin: Counter[str] = Counter()
    relayouts_by_origin: Counter[str] = Counter()
    for op in walk.operations(module):
        kind = _kind(op)
        by_kind[kind] += 1
        if kind != "other":
            location = op.location
            origin = origins.of(location)
            by_origin[origin] += 1
            relayouts_by_origin[origin] += origins.is_relayout(location)
    return {"by_kind": by_kind, "by_origin": by_origin, "relayouts_by_origin": relayouts_by_origin}


def _kind(op: ir.Operation) -> str:
    name = op.name
    if name in _KINDS:
        return _KINDS[name]
    if name in _AXIS_ATTRIBUTES:
        attribute = op.attributes[_AXIS_ATTRIBUTES[name]]
        axes = [attribute.value] if isinstance(attribute, ir.IntegerAttr) else list(ir.DenseI32ArrayAttr(attribute))
        return "cross_lane" if _LANE_AXIS in axes else "cross_sublane"
    is_arithmetic = name.startswith(("arith.", "math.")) and name not in _FREE
    return "arithmetic" if is_arithmetic and isinstance(op.results[0].type, ir.VectorType) else "other"
