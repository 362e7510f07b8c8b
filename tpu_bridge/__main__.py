"""Checks the kernels on this machine: python -m tpu_bridge [--kernel kl_div] [--input FILE].

Exits with 0 if all pass, 1 on a mismatch, and 2 on bad usage or a bad file.
"""

import contextlib
import gc
import json
import math
import re
import sys
from collections.abc import Sequence

import jax
from absl import flags
from rich.console import Console

from pallas_kernels.analysis.compiler.mosaic import install
from pallas_kernels.core.backend import IMPLEMENTATIONS
from pallas_kernels.core.precision import PRESETS
from pallas_kernels.testing.command import Command
from pallas_kernels.testing.interpreters import GPU_INTERPRETER_THREADS
from tpu_bridge import devices, inputs, mesh, report
from tpu_bridge.entry import run
from tpu_bridge.errors import UsageError, blaming

_MOST_VIRTUAL_DEVICES = 64
COMMAND = Command("tpu_bridge", __doc__)
_FLAGS = COMMAND.flags
KERNEL = flags.DEFINE_list("kernel", [], "Kernels to run, separated by commas. Default: all that fit.", _FLAGS)
LIST = flags.DEFINE_bool("list-kernels", False, "List the kernels, their policies, shapes and input keys.", _FLAGS)
SHAPE = flags.DEFINE_string("shape", None, "Sizes such as 64x32000. Default: small, or real on a TPU.", _FLAGS)
POLICY = flags.DEFINE_string("policy", None, f"One of {', '.join(PRESETS)}. Default: none is passed.", _FLAGS)
IMPLEMENTATION = flags.DEFINE_enum("implementation", None, IMPLEMENTATIONS, "Default: tpu, or interpret.", _FLAGS)
INPUT = flags.DEFINE_string("input", None, "A .npz or .safetensors file, keyed by argument; or 'sample'.", _FLAGS)
OUTPUT = flags.DEFINE_enum("output", "table", ["table", "json"], "What to print.", _FLAGS)
SEED = flags.DEFINE_integer("seed", 0, "Seeds the generated inputs and the cotangent.", flag_values=_FLAGS)
CONTROLS = flags.DEFINE_bool("controls", False, "Run deliberately wrong variants; each must be caught.", _FLAGS)
EMULATE = flags.DEFINE_enum("emulate", None, devices.EMULATED, "Round as this chip would.", _FLAGS)
TUNE = flags.DEFINE_bool("tune", False, "On a TPU: time and check other tiles, and print the best config=.", _FLAGS)
MESH = flags.DEFINE_string("mesh", None, "Run sharded, over data x model x sequence devices: 2x4, say.", _FLAGS)
MOSAIC = flags.DEFINE_bool(
    "mosaic", False, "Also run Mosaic's layout passes on each TPU kernel, for each chip.", _FLAGS
)
INSTALL_MOSAIC = flags.DEFINE_bool("install-mosaic", False, "Download Mosaic's layout passes, once, and exit.", _FLAGS)


def _shape(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    sizes = re.split(r"\s*[x×,]\s*", text.lower().strip("()[] "))
    if not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise UsageError(f"shape: expected sizes such as 64x32000, got {text!r}")
    return tuple(map(int, sizes))


def _install_mosaic() -> None:
    with blaming("install-mosaic", install.NotInstalledError, OSError):
        folder = install.install()
    print(
        json.dumps({"format": report.FORMAT, "mosaic": str(folder)})
        if OUTPUT.value == "json"
        else f"Mosaic's passes are in {folder}."
    )


def main(argv: Sequence[str] | None = None) -> int:
    COMMAND.parse(argv)
    as_json = OUTPUT.value == "json"
    if LIST.value:
        kernels = inputs.listing()
        if as_json:
            print(json.dumps({"format": report.FORMAT, "kernels": kernels}, indent=1))
        else:
            Console().print(report.kernels_table(kernels))
        return 0
    try:
        if INSTALL_MOSAIC.value:
            _install_mosaic()
            return 0
        if MESH.value or IMPLEMENTATION.value == "gpu":
            wanted = math.prod(mesh.parse(MESH.value).values()) if MESH.value else GPU_INTERPRETER_THREADS
            with contextlib.suppress(RuntimeError):  # JAX has started already, and keeps the devices that it has.
                jax.config.update("jax_num_cpu_devices", min(wanted, _MOST_VIRTUAL_DEVICES))
        outcome = run(
            KERNEL.value,
            shape=_shape(SHAPE.value),
            policy=POLICY.value,
            implementation=IMPLEMENTATION.value,  # type: ignore[arg-type]
            input=inputs.SAMPLE if INPUT.value == "sample" else INPUT.value,
            controls=CONTROLS.value,
            seed=SEED.value,
            emulate=EMULATE.value,
            tune=TUNE.value,
            mesh=MESH.value,
            mosaic=MOSAIC.value,
        )
    except UsageError as error:
        COMMAND.refuse(error)
    if as_json:
        print(outcome.to_json())
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(outcome)
    return 0 if outcome.passed else 1


if __name__ == "__main__":
    gc.set_threshold(200_000)  # Tracing makes many lasting objects; collecting less often saves a fifth of the run.
    sys.exit(main())
