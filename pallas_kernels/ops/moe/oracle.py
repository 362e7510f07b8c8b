"""`pk.moe` in NumPy float64, one choice at a time."""

import numpy as np


def moe(
    x: np.ndarray, choices: np.ndarray, weights: np.ndarray, gate: np.ndarray, up: np.ndarray, down: np.ndarray
) -> np.ndarray:
    out = np.zeros_like(x)
    for (token, place), expert in np.ndenumerate(choices):
        gate_out = x[token] @ gate[expert]
        hidden = gate_out / (1 + np.exp(-gate_out)) * (x[token] @ up[expert])
        out[token] += weights[token, place] * (hidden @ down[expert])
    return out
