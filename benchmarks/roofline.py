"""The modelled results under each chip's roofline."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from pallas_kernels.core import chips

from .run import Row


def _operations(row: Row) -> tuple[float, str]:
    """Useful matmul FLOPs; for an op that has none, the vector operations that it spends."""
    flops = row["minimum"]["matmul_flops"]
    return (flops, "o") if flops else (row["best"]["vector_ops"], "^")


def draw(rows: Sequence[Row], path: str) -> None:
    names = list(dict.fromkeys(row["chip"] for row in rows))
    ops = list(dict.fromkeys(row["op"] for row in rows))
    figure = Figure(figsize=(4.5 * len(names) + 2, 4.5), layout="constrained")
    intensity = np.geomspace(0.3, 3e4, 200)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False, sharey=True)[0], names, strict=True):
        chip = chips.TPUS[name]
        for peak, style in ((chip.bf16_flops_per_second, "k-"), (chip.vector_ops_per_second, "k:")):
            axes.loglog(intensity, np.minimum(intensity * chip.hbm_bytes_per_second, peak), style, linewidth=1)
        for row in (row for row in rows if row["chip"] == name):
            (count, marker), colour = _operations(row), f"C{ops.index(row['op'])}"
            fill = colour if row["ours"] else "none"
            axes.plot(
                count / row["best"]["hbm_bytes"],
                count / row["best"]["seconds"],
                marker,
                color=colour,
                markerfacecolor=fill,
                label=row["op"],
            )
        axes.set(title=f"{name}, modelled", xlabel="operations per HBM byte", ylabel="operations per second")
    handles = {label: handle for handle, label in reversed(list(zip(*axes.get_legend_handles_labels(), strict=True)))}
    figure.legend(
        [handles[op] for op in ops],
        ops,
        loc="outside right upper",
        title="filled: ours\nhollow: peers\nsolid roof: MXU\ndotted roof: vector",
    )
    figure.savefig(path)
