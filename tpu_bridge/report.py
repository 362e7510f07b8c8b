"""A run's results, as JSON or as tables."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.jupyter import JupyterMixin
from rich.table import Table
from rich.text import Text

FORMAT = 1
Result = dict[str, Any]


def _strict(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(x) for key, x in value.items()}
    if isinstance(value, list):
        return [_strict(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclasses.dataclass(frozen=True)
class Report(JupyterMixin):
    """A run of the bridge. It shows as tables in a notebook, or through `rich.print`.

    Attributes:
      device: what it ran on, as in the JSON report.
      results: one dict for each kernel, shape and control, as in the JSON report.
    """

    device: dict[str, Any]
    results: list[Result]

    @property
    def passed(self) -> bool:
        """Whether every result passed."""
        return all(result["status"] == "pass" for result in self.results)

    def to_json(self) -> str:
        """The JSON report."""
        return json.dumps(_strict({"format": FORMAT, **dataclasses.asdict(self)}), indent=1, allow_nan=False)

    def __rich__(self) -> RenderableType:
        device = Text("Device: {kind} ({platform}), JAX {jax}".format(**self.device))
        device.append(f", mesh {self.device['mesh']}" if "mesh" in self.device else "")
        passed = sum(result["status"] == "pass" for result in self.results)
        parts = (part for result in self.results for part in (Text(), *_describe(result)))
        return Group(device, *parts, Text(f"\n{passed} of {len(self.results)} passed"))


def _describe(result: Result) -> Iterator[RenderableType]:
    passed, control = result["status"] == "pass", result.get("control")
    verdict = result["status"].upper()
    if control and "error" not in result:
        verdict += f": control '{control}' was {'caught' if passed else 'NOT caught'}"
    setting = f"  {'x'.join(map(str, result['shape']))}  policy {result['policy']}  {result['implementation']}  "
    setting += f"({result['gpu_kernel']})  " if "gpu_kernel" in result else ""
    setting += f"emulating {result['emulate']}  " if "emulate" in result else ""
    yield Text.assemble((result["kernel"], "bold"), setting, (verdict, "bold green" if passed else "bold red"))
    if "checks" in result:
        yield _checks(result["checks"])
    for key, line in _LINES.items():
        if key in result:
            yield Text(f"  {key.replace('_', ' ')}: {line(result[key])}")


def _checks(checks: list[Result]) -> Table:
    table = Table("", "dtype", "max error", "tolerance used", box=box.SIMPLE_HEAD, show_edge=False)
    for check in checks:
        dtype, expected = check["dtype"], check["expected_dtype"]
        table.add_row(
            Text(" " + check["name"]),
            Text(dtype) if dtype == expected else Text(f"{dtype}, not {expected}", "red"),
            f"{check['max_error']:.1e}",
            _share(check),
        )
    return table


def _share(check: Result) -> Text:
    if not check.get("conclusive", True):
        return Text("inconclusive: the tolerance exceeds the values", "red")
    share = check["budget_used"]
    if share <= 1:
        return Text(f"{share:.1%}")
    return Text(f"{share:.3g} times ({check.get('strictest', 'element')})", "red")


def _loss(loss: Result) -> str:
    values = " ".join(f"{x:.6g}" for x in loss["values"][:6]) + " ..." * (loss["count"] > 6)
    return f"mean {loss['mean']:.6g}; {values}"


def _time(time: Result) -> str:
    line = f"{time['seconds'] * 1e3:.3g} ms, any gradients included, "
    if time["on"] in ("interpreter", "emulator"):
        return line + f"in the {time['on']} (not a chip's speed)"
    line += f"measured on the {time['on'].upper()}"
    if "speedup_over_xla" in time:
        line += f"; {time['speedup_over_xla']:.2f}x XLA's speed"
    return line + (f"; {time['share_of_peak']:.0%} of peak" if time.get("share_of_peak") else "")


def _lowers(lowers: dict[str, bool | str]) -> str:
    return ", ".join(f"{on} {'yes' if outcome is True else f'NO ({outcome})'}" for on, outcome in lowers.items())


def _mosaic(by_chip: dict[str, list[Result]]) -> str:
    def outcome(kernel: Result) -> str:
        if kernel["status"] == "compiled":
            return f"{kernel['name']} yes ({kernel['operations']:,})"
        return f"{'NO' if kernel['status'] == 'refused' else 'unseen'} ({kernel['place']}: {kernel['reason']})"

    lines = (f"{on}: {', '.join(map(outcome, kernels))}" for on, kernels in by_chip.items())
    return "\n    ".join(["whether each kernel compiles, and its operations", *lines])


def _tuning(tuning: Result) -> str:
    outcomes = (f"{x['config']}: " + (x.get("rejected") or f"{x['seconds'] * 1e6:.1f} µs") for x in tuning["tried"])
    best = f"config=pk.{tuning['config']}" if tuning["config"] else "no tiles passed"
    return "\n    ".join([f"{len(tuning['tried'])} candidates", *outcomes, f"fastest: {best}"])


_LINES: dict[str, Callable[[Any], str]] = {
    "error": str,
    "batch_invariant": lambda same: "yes" if same else "NO",
    "quantization_error": "{:.2%} of the unquantised float32 result".format,
    "loss": _loss,
    "time": _time,
    "lowers": _lowers,
    "mosaic": _mosaic,
    "tuning": _tuning,
}


def kernels_table(kernels: list[Result]) -> Table:
    table = Table("kernel", "policy", "--shape", "--input keys", box=box.SIMPLE_HEAD, show_edge=False)
    table.columns[0].no_wrap = True
    for kernel in kernels:
        keys = f"{', '.join(kernel['required'])} (optional: {', '.join(kernel['optional'])})"
        table.add_row(kernel["kernel"], kernel["policy"], " x ".join(kernel["shape"]), keys)
    return table
