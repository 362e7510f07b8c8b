"""Runs Mosaic's own layout passes on a CPU.

jaxlib 0.8.1 is the last release that has them. It cannot share a process with a newer jaxlib, so a kernel takes this
way, which `check.py` steers:

    export.py             lowers it with the user's JAX, and prints it in the old format
    passes.py             hands that text to a process that runs on the jaxlib which `install.py` keeps apart
    child/translate.py    there, rewrites what is newer than the passes
    child/main.py         runs the passes
    child/count.py        counts the operations that they leave
"""
