"""Runs the passes: python -I -S main.py FOLDER_OF_JAXLIB.

Each line of stdin is a `passes.Job` in JSON, and gets a `passes.Outcome` as a line of stdout. Before them comes an
empty line, which says that jaxlib has loaded.
"""

import faulthandler
import json
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    # The package's own `__init__.py` imports JAX, so this folder is imported as a package by itself.
    sys.path[:0] = [sys.argv[1], str(Path(__file__).parent.parent)]
    __package__ = "child"

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext, _tpu_ext

from . import count, origins, translate

# Top down, which is the default, this takes time quadratic in a kernel's size: minutes instead of a fraction of a
# second.
_SIMPLIFY = "cse, canonicalize{top-down=false}, cse"


def _context() -> ir.Context:
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    _tpu_ext.register_dialect(context)
    context.allow_unregistered_dialects = True  # Serialised operations have a prefix that no dialect owns.
    return context


def _run(module: ir.Module, *passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({', '.join(passes)})").run(module.operation)


def _read(text: str) -> ir.Module:
    module = ir.Module.parse(translate.newer_attributes(text))
    origins.locate(module)
    translate.newer_constructs(module)
    _run(module, "mosaic-serde{serialize=false}")
    return module


def _lay_out(module: ir.Module, generation: int, mxu_width: int) -> None:
    """Turns operations on whole arrays into operations on single registers."""

    def tpu_pass(name: str, options: str = "") -> str:
        return f"func.func({name}{{hardware-generation={generation} sublane-count=8 lane-count=128 {options}}})"

    _run(
        module,
        tpu_pass("tpu-infer-memref-layout"),
        "canonicalize, cse",
        tpu_pass("pre-canonicalization-optimization"),
        tpu_pass("tpu-canonicalize-mosaic", "compatibility-mode=true"),
        "canonicalize, cse",  # Without this, a batched matrix product crashes the passes that follow.
        tpu_pass("tpu-infer-vector-layout"),
        tpu_pass("tpu-relayout-insertion"),
    )
    mxu = f"mxu-contracting-size={mxu_width} mxu-noncontracting-size={mxu_width}"
    with origins.tracking_relayouts(module):
        _run(module, tpu_pass("tpu-apply-vector-layout", f"{mxu} max-sublanes-in-scratch=72"))
    _run(module, _SIMPLIFY)


def _cause(error: ir.MLIRError) -> dict[str, str]:
    """That is the first diagnostic. Later ones report on the operations around it."""
    first = next(iter(error.error_diagnostics), None)
    return {"reason": first.message, "origin": origins.of(first.location)} if first else {"reason": error.message}


def _compile(text: str, generation: int, mxu_width: int) -> dict[str, Any]:
    try:
        module = _read(text)
    except ir.MLIRError as error:  # The user's jaxlib has verified it, so it is this one that is too old.
        return {"status": "unseen", **_cause(error)}
    try:
        _lay_out(module, generation, mxu_width)
    except ir.MLIRError as error:
        is_newer = any(map(translate.is_about_something_newer, error.error_diagnostics[:1]))
        return {"status": "unseen" if is_newer else "refused", **_cause(error)}
    return {"status": "compiled", **count.operations(module)}


def main() -> None:
    with _context():
        print(flush=True)
    for line in sys.stdin:
        job = json.loads(line)
        faulthandler.dump_traceback_later(job.pop("most_seconds"), exit=True)  # This can interrupt C++.
        with _context(), ir.Location.unknown():
            print(json.dumps(_compile(**job)), flush=True)


if __name__ == "__main__":
    main()
