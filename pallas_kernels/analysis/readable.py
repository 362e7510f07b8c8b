"""Quantities in units that suit their size."""

from collections.abc import Sequence


def _scaled(amount: float, units: Sequence[str], base: int) -> str:
    """In the first of `units` that leaves fewer than four digits. Each is `base` times the one before."""
    *smaller, largest = units
    for unit in smaller:
        if amount < 999.5:
            return f"{amount:.3g} {unit}".rstrip()
        amount /= base
    return f"{amount:.3g} {largest}" if amount < 999.5 else f"{amount:,.0f} {largest}"


def seconds(amount: float) -> str:
    """Such as "1.25 ms"."""
    return _scaled(amount * 1e9, ("ns", "µs", "ms", "s"), 1000)


def traffic(nbytes: float) -> str:
    """In powers of 1,000, as bandwidths are quoted."""
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB", "PB"), 1000)


def memory(nbytes: float) -> str:
    """In powers of 1,024, as capacities are quoted."""
    return _scaled(nbytes, ("B", "KiB", "MiB", "GiB", "TiB"), 1024)


def count(amount: float) -> str:
    """Such as "2.5 G"."""
    return _scaled(amount, ("", "k", "M", "G", "T", "P", "E"), 1000)
