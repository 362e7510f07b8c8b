"""`error_profile`: runs a function as a chip would round it, beside a float64 shadow, and follows the difference.

runner.py     walks the program on pairs of values
blame.py      splits each value's error into parts, and says whose they are
causes.py     names what an equation did wrong, and the fix
retracing.py  makes float64 programs, and plain ones of kernels and `shard_map`s
report.py     what the user gets
"""
