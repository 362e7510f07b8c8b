"""Distils GPT-2 into a small mixture of experts. Run `python -m examples.distil` in a clone."""
