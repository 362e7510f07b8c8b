"""Attention over a paged cache of keys and values, for sampling.

A call checks its sequences (`sequences.py`), writes the new keys and values, and then attends to the cache. It shares
the maths, the masks and the XLA loops of the folder above, which is how its bits can match training's.
"""
