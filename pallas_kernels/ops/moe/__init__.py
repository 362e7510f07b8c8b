"""The experts of a mixture of experts, given the routing.

1. `dispatch.py` copies each token once for each of its choices, into rows that are sorted by expert.
2. Under expert parallelism, `exchange.py` sends the rows to their experts' devices.
3. Each expert computes down(activation(gate(x), up(x))): in one kernel (`vjp.py`, `tpu.py`) where that can be, and
   otherwise as three grouped products (`products.py`).
4. The rows go back the same way, and each token takes the weighted sum of its own.
"""
