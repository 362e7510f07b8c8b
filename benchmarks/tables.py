"""The results as tables."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.table import Table

from .run import Row


def _line(row: Row) -> tuple[str, str, str]:
    return row["case"], row["pass"], row["contender"]


def _span(row: Row, show: Callable[[Row], str]) -> str:
    """A figure, or its range where a branch depends on the data."""
    return "–".join(dict.fromkeys([show(row["best"]), show(row["worst"]) if row["worst"] else "?"]))


def _counts(row: Row) -> Iterator[str]:
    for name in ("hbm_bytes", "matmul_flops"):
        least = row["minimum"][name]
        yield _span(row, lambda x, name=name, least=least: f"{x[name] / least:.2f}") if least else ""  # type: ignore[misc]
    yield _span(row, lambda x: f"{x['vector_ops'] / 1e9:.3g}")
    yield _span(row, lambda x: str(x["steps"] or ""))


def _time(row: Row) -> str:
    time = _span(row, lambda x: f"{x['seconds'] * 1e6:,.0f}") + "+" * bool(row["unseen"])
    return f"{time} {_span(row, lambda x: x['bound'][:3])}"


def modelled(op: str, rows: Sequence[Row], chips: Sequence[str]) -> Table:
    counted = "v6e" if "v6e" in chips else chips[0]
    table = Table(
        *("case", "pass", "", "HBM ×", "MXU ×", "vector G", "steps", "tiles", *(f"{on} µs" for on in chips)),
        title=f"{op}: counted on {counted}, as multiples of the minimum; time and its bound modelled for each chip",
        box=box.SIMPLE_HEAD,
    )
    lines: dict[tuple[str, str, str], dict[str, Row]] = {}
    for row in rows:
        lines.setdefault(_line(row), {})[row["chip"]] = row
    for line, by_chip in lines.items():
        counts = [*_counts(by_chip[counted]), by_chip[counted]["tiles"]] if counted in by_chip else [""] * 5
        table.add_row(*line, *counts, *(_time(by_chip[on]) if on in by_chip else "no fit" for on in chips))
    return table


def ratios(op: str, rows: Sequence[Row], chips: Sequence[str]) -> Table:
    title = f"{op}: our modelled time over the best peer's. Above 1, we lose"
    table = Table("case", "pass", *chips, title=title, box=box.SIMPLE_HEAD)
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        lines.setdefault((row["case"], row["pass"]), {})[row["chip"]] = f"{row['ratio']:.2f} {row['peer']}"
    for line, by_chip in lines.items():
        table.add_row(*line, *(by_chip.get(on, "") for on in chips))
    return table


def worst_ratios(op: str, rows: Sequence[Row], count: int) -> Table:
    median = statistics.median(row["ratio"] for row in rows)
    title = f"{op}: the worst of {len(rows)} modelled ratios to the best peer. Their median is {median:.2f}"
    table = Table("ratio", "case", "pass", "chip", "peer", title=title, box=box.SIMPLE_HEAD)
    for row in sorted(rows, key=lambda row: row["ratio"], reverse=True)[:count]:
        table.add_row(f"{row['ratio']:.2f}", row["case"], row["pass"], row["chip"], row["peer"])
    return table


def measured(op: str, rows: Sequence[Row], device: str) -> Table:
    table = Table(
        "case",
        "pass",
        "",
        "tiles",
        "ms",
        "spread",
        "× the first",
        title=f"{op}: measured on {device}",
        box=box.SIMPLE_HEAD,
    )
    for _, group in itertools.groupby(rows, lambda row: _line(row)[:2]):
        first = None
        for row in group:
            if "error" in row:
                table.add_row(*_line(row), "did not compile")
                continue
            first = first or row["seconds"]
            figures = f"{row['seconds'] * 1e3:.4g}", f"{row['spread']:.0%}", f"{row['seconds'] / first:.2f}"
            table.add_row(*_line(row), row["tiles"], *figures)
    return table
