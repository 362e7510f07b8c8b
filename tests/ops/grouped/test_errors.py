import numpy as np
import pytest

import pallas_kernels as pk

X, W = np.ones((4, 3), np.float32), np.ones((2, 3, 5), np.float32)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"x": X[0]}, r"x: expected shape \[M, K\], got \(3,\)"),
        ({"kernel": W.swapaxes(1, 2)}, r"kernel: expected shape \[G, 3, N\].*got \(2, 5, 3\)"),
        ({"bias": W[0, 0]}, r"bias: expected shape \(2, 5\), got \(5,\)"),
        ({"group_sizes": [1, 1, 2]}, r"group_sizes: expected shape \(2,\), got \(3,\)"),
        ({"group_sizes": [1.0, 3.0]}, "group_sizes: expected integers, got float64"),
        ({"group_sizes": [1, 1, 2], "group_offset": 2}, "group_offset: expected 0 to 1.*got 2"),
        ({"kernel": pk.quantize(W, pk.INT8), "policy": pk.FP8}, "policy: .*int8 weights; got FP8"),
    ],
)
def test_grouped_dense(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.grouped_dense(**{"x": X, "kernel": W, "group_sizes": [1, 3]} | keywords)


def test_matmul_and_quantize():
    with pytest.raises(ValueError, match=r"b: expected shape \[3, N\].*got \(2, 3, 5\)"):
        pk.matmul(X, W)
    with pytest.raises(ValueError, match=r"policy: expected pk\.INT8 or pk\.FP8, got MXFP8"):
        pk.quantize(W, pk.MXFP8)
