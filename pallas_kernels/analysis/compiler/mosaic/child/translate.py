"""Rewrites what a newer JAX emits into what the passes know, which is mostly what JAX 0.8.1 emitted in its place."""

from collections.abc import Callable, Mapping, Sequence

from jaxlib.mlir import ir

from . import origins, walk

# What the passes say of an operation or a type that did not exist for them.
_SIGNS_OF_SOMETHING_NEWER = (
    "Not implemented: Unsupported operation",
    "Unsupported type in mosaic dialect: 'f8E8M0FNU'",
    "Invalid input layout",  # They contradict themselves, as after the broadcast that `_strided_load` emits.
)


def is_about_something_newer(refusal: ir.DiagnosticInfo) -> bool:
    """Whether the passes refuse a construct that we have no translation for, or our translation of one."""
    has_sign = any(sign in refusal.message for sign in _SIGNS_OF_SOMETHING_NEWER)
    return has_sign or origins.is_translated(refusal.location)


def newer_attributes(text: str) -> str:
    """Replaces what would not even parse. A product's precision has no bearing on its layout."""
    return text.replace("#tpu.contract_precision<bf16x3>", "#tpu.contract_precision<fp32>")


def newer_constructs(module: ir.Module) -> None:
    """Translates a serialised module in place."""
    for op in walk.operations(module):
        if rule := _RULES.get(op.name.removeprefix(walk.SERIALISED)):
            with ir.InsertionPoint(op), origins.translated(op.location):
                rule(op)


def _emit(
    name: str,
    result: ir.Type | None,
    operands: Sequence[ir.Value],
    attributes: Mapping[str, ir.Attribute] | None = None,
) -> ir.Operation:
    results = [] if result is None else [result]
    return ir.Operation.create(walk.SERIALISED + name, results, operands, dict(attributes or {}))


def _replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def _wait_dma(op: ir.Operation) -> None:
    """A wait now repeats all the operands of its copy. It used to name one semaphore and the two buffers."""
    operands = iter(op.operands)
    sizes = ir.DenseI32ArrayAttr(op.attributes["operandSegmentSizes"])
    segments = [[next(operands) for _ in range(size)] for size in sizes]
    source, source_semaphore, target, target_semaphore, *_ = segments
    waits_for_target = ir.BoolAttr(op.attributes["wait_target"]).value
    awaited = target_semaphore + source + target if waits_for_target else source_semaphore + target + source
    _emit("tpu.wait_dma2", None, awaited, {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 1, 1, 0, 0])})
    op.erase()


def _reduction_to_a_scalar(op: ir.Operation) -> None:
    """The passes reduce only to vectors, so the operand gains a leading axis of size 1, which is kept."""
    scalar = op.result.type
    if isinstance(scalar, ir.VectorType):
        return
    x, identity = op.operands
    rank = x.type.rank
    one_element = ir.VectorType.get([1], scalar)
    splat = ir.DenseElementsAttr.get_splat(one_element, ir.OpResult(identity).owner.attributes["value"])
    identities = _emit("arith.constant", one_element, [], {"value": splat}).result
    stacked = _emit("vector.shape_cast", ir.VectorType.get([1, *x.type.shape], scalar), [x]).result
    how = {"kind": op.attributes["kind"], "reduction_dims": ir.DenseI64ArrayAttr.get(list(range(1, rank + 1)))}
    reduced = _emit("vector.multi_reduction", one_element, [stacked, identities], how).result
    with_all_axes = _emit("vector.shape_cast", ir.VectorType.get([1] * (rank + 1), scalar), [reduced]).result
    position = {"static_position": ir.DenseI64ArrayAttr.get([0] * (rank + 1))}
    _replace(op, _in_32_bits("vector.extract", scalar, with_all_axes, position))


def _reciprocal(op: ir.Operation) -> None:
    _replace(op, _in_32_bits("tpu.reciprocal", op.result.type, op.operands[0], {"approx": op.attributes["approx"]}))


def _in_32_bits(name: str, result: ir.Type, x: ir.Value, attributes: Mapping[str, ir.Attribute]) -> ir.Value:
    """Emits an operation that has since learnt bfloat16, with conversions around it if it needs them."""
    if not isinstance(x.type.element_type, ir.BF16Type):
        return _emit(name, result, [x], attributes).result

    def widened(narrow: ir.Type) -> ir.Type:
        float32 = ir.F32Type.get()
        return ir.VectorType.get(narrow.shape, float32) if isinstance(narrow, ir.VectorType) else float32

    wide_x = _emit("arith.extf", widened(x.type), [x]).result
    wide_result = _emit(name, widened(result), [wide_x], attributes).result
    return _emit("arith.truncf", result, [wide_result]).result


def _strided_load(op: ir.Operation) -> None:
    """A stride of 0 repeats an element, which is a broadcast."""
    strides = list(ir.DenseI32ArrayAttr(op.attributes["strides"]))
    if all(strides):
        return
    repeated = op.result.type
    shape = [size if stride else 1 for size, stride in zip(repeated.shape, strides, strict=True)]
    once = ir.VectorType.get(shape, repeated.element_type)
    if max(strides) <= 1:
        loaded = _emit("vector.load", once, list(op.operands))
    else:
        positive = ir.DenseI32ArrayAttr.get([max(stride, 1) for stride in strides])
        loaded = _emit("tpu.strided_load", once, list(op.operands), {"strides": positive})
    _replace(op, _emit("vector.broadcast", repeated, [loaded.result]).result)


def _laid_out_like(name: str) -> Callable[[ir.Operation], None]:
    """The rule for an operation whose stand-in computes something else, from registers that are laid out alike."""
    return lambda op: _replace(op, _emit(name, op.result.type, list(op.operands)).result)


_RULES: dict[str, Callable[[ir.Operation], None]] = {
    "arith.fptoui": _laid_out_like("arith.fptosi"),
    "arith.uitofp": _laid_out_like("arith.sitofp"),
    "tpu.reciprocal": _reciprocal,
    "tpu.reduce_precision": _laid_out_like("math.roundeven"),
    "tpu.strided_load": _strided_load,
    "tpu.trace_value": lambda op: op.erase(),  # It only writes to a profile.
    "tpu.wait_dma": _wait_dma,
    "vector.multi_reduction": _reduction_to_a_scalar,
}
