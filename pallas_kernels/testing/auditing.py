"""`audit` as an assertion."""

from collections.abc import Callable

from jaxtyping import PyTree

from pallas_kernels.analysis.findings import Findings
from pallas_kernels.analysis.numerics.audit import audit


def assert_clean(fn: Callable[..., PyTree], *args: PyTree, on: str = "v6e", **kwargs: PyTree) -> Findings:
    """Asserts that `pk.audit` finds nothing, beyond what `pk.accept` sets aside.

    Args:
      fn: any JAX function, such as a whole training step. It is only traced.
      *args: its arguments. Arrays may be `ShapeDtypeStruct`s.
      on: the chip: "v5e", "v5p", "v6e", "7x" or "h100".
      **kwargs: its keyword arguments.

    Returns:
      The report, which lists what was accepted.

    Raises:
      AssertionError: if there is a finding. Its message lists them all.
    """
    __tracebackhide__ = True  # For pytest.
    report = audit(fn, *args, on=on, **kwargs)
    if not report.ok:
        raise AssertionError(f"{report}\nIf one is meant, put its code under `with pk.accept(kind):`.")
    return report
