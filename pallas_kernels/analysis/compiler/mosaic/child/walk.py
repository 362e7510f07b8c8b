"""Lists a module's operations."""

from jaxlib.mlir import ir

SERIALISED = "stable_mosaic."  # Begins the name of every operation until `mosaic-serde` has read the module.


def operations(module: ir.Module) -> list[ir.Operation]:
    """All of them in program order, each before those inside it."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found
