"""Measures where a function's error comes from."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from rich.console import Console
from rich.progress import Progress

from pallas_kernels.analysis import private, tracing
from pallas_kernels.analysis.numerics.profile import blame, causes, runner
from pallas_kernels.analysis.numerics.profile.blame import Shares, Source, Value
from pallas_kernels.analysis.numerics.profile.report import ErrorLine, ErrorProfile, NonFinite, OutputError
from pallas_kernels.core import chips

# An output that should be 0, such as the gradient of a bias on the keys, has a huge relative error that means nothing.
_NOISE = 1e7  # It is told by that error,
_NEGLIGIBLE = 1e-2  # and by being this small beside the largest output.


def error_profile(fn: Callable[..., PyTree], *args: PyTree, on: str = "v6e", **kwargs: PyTree) -> ErrorProfile:
    """Runs `fn(*args, **kwargs)` as a chip would round it, beside float64, and finds the lines that lose the bits.

    It runs on the CPU, one operation at a time, and changes none of its arguments.

    Args:
      fn: any JAX function, such as a whole training step. To profile a backward pass, it must take the gradient.
      *args: its arguments, with real values. They are taken to be exact.
      on: the chip: "v5e", "v5p", "v6e", "7x" or "h100".
      **kwargs: its keyword arguments.

    Returns:
      Each output's relative error, and your lines by their share of it, with causes and fixes.

    Raises:
      ValueError: if `on` is unknown.
      TypeError: if an argument has no values.
    """
    chips.check_tpu_or_h100(on)
    with tracing.for_chip(on, emulated=True), private.with_casts_of_constants():
        traced = tracing.trace(fn, *args, **kwargs)
        jaxpr = private.without_dead_code(private.without_refs(private.expanded(traced.jaxpr)))
    for x in traced.arrays:
        if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer | jax.Ref):
            raise TypeError(f"args: expected arrays with values, got a {type(x).__name__}. `audit` needs only shapes.")
    arguments = [
        Value(runner.on_host(_as_traced(x, aval.dtype))) for x, aval in zip(traced.arrays, jaxpr.in_avals, strict=True)
    ]

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter))
    with (
        bar,
        jax.set_mesh(None),
        jax.default_device(jax.devices("cpu")[0]),
        jax.enable_x64(),
        np.errstate(all="ignore"),
    ):
        task = bar.add_task("Profiling", total=runner.count_steps(jaxpr))
        walker = runner.Runner(on, lambda steps: bar.advance(task, steps))
        values = walker.walk(jaxpr, arguments)
        errors = list(map(_measured, values))

    names = _output_names(traced, (fn, args, kwargs))
    negligible = _NEGLIGIBLE * max((x.scale for x in errors), default=0)
    counted = [x for x in errors if x.error and (x.error < _NOISE or x.size > negligible)]
    counted = counted or [x for x in errors if x.error]
    reached = min((x.origin for x in values if x.origin), default=None)
    made = reached or walker.first_non_finite
    return ErrorProfile(
        on=on,
        error=max((x.error for x in counted), default=0.0),
        lines=_lines(blame.mixed([(min(x.error, blame.HUGE) ** 2, x.shares) for x in counted])),
        outputs=[OutputError(name, x.error, _lines(x.shares)) for name, x in zip(names, errors, strict=True)],
        non_finite=made and NonFinite(made.what, made.place.file, made.place.line, reaches_output=reached is not None),
        unseen=list(walker.unseen),
    )


def _as_traced(x: tracing.Argument, dtype: np.dtype) -> object:
    """Without x64, JAX takes a host's float64 as float32."""
    return x if x.dtype == dtype else np.asarray(x, dtype)


class _Measured(NamedTuple):
    error: float  # Relative.
    shares: Shares
    size: float = 0  # The norm of the error,
    scale: float = 0  # and of the output in float64.


def _measured(value: Value) -> _Measured:
    exact = value.exact()
    size = value.error_size() if value.parts else 0.0
    if not blame.is_inexact(exact):
        return _Measured(size and size**2 / exact.size, value.shares())
    scale = blame.norm(exact[np.isfinite(exact)])
    is_finite = scale > 0 and size < blame.HUGE
    return _Measured(size and (size / scale if is_finite else math.inf), value.shares(), size, scale)


def _output_names(traced: tracing.Traced, call: PyTree) -> Sequence[str]:
    outputs: tracing.Outputs = jax.tree.unflatten(traced.output_tree, range(traced.output_tree.num_leaves))
    returned = ["output" + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(outputs.result)]
    paths = [path for path, _ in jax.tree.leaves_with_path(call)]
    roots = ("fn", "args", "kwargs")
    return returned + [roots[paths[i][0].idx] + jax.tree_util.keystr(paths[i][1:]) for i in outputs.updates]


def _lines(shares: Shares) -> list[ErrorLine]:
    by_line: dict[tuple[str, int], dict[Source, float]] = collections.defaultdict(dict)
    for source, share in shares.items():
        by_line[source.place.file, source.place.line][source] = float(share)

    def line(own: dict[Source, float]) -> ErrorLine:
        place, cause, is_backward, choice = max(own, key=own.__getitem__)
        is_elsewhere = choice is not None and (choice.file, choice.line) != (place.file, place.line)
        chosen_at = f"{choice.file}:{choice.line}" if choice and is_elsewhere else None
        share = sum(own.values())
        return ErrorLine(
            place.file, place.line, share, cause, causes.FIXES[cause], is_backward, place.inside, chosen_at
        )

    return sorted(map(line, by_line.values()), key=lambda x: -x.share)
