"""Our kernels beside their peers. Run `python -m benchmarks`."""
