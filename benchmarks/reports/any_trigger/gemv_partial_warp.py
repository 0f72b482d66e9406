"""A matrix-vector kernel gives each thread eight columns and adds up by warps of 64 threads. When
the columns do not fill a whole number of warps, the last warp's share of the sum is lost.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/ROCm/vllm/pull/28"


def reference(weight, x):
    if weight.ndim != 2 or x.shape != (1, weight.shape[1]):
        raise ValueError("weight is [out, in] and x is [1, in]")
    if x.shape[1] % 8 or not x.shape[1]:
        raise ValueError("in is a positive multiple of 8")
    return x @ weight.T


def _gemv(weight, x, whole_warps):
    threads = (weight.float() * x.float()).unflatten(1, (x.shape[1] // 8, 8)).sum(2)
    warps = (threads.shape[1] + (63 if whole_warps else 0)) // 64
    threads = F.pad(threads, (0, 63))[:, : 64 * warps]
    return threads.unflatten(1, (warps, 64)).sum(2).sum(1)[None].to(x.dtype)


def wrong(weight, x):
    return _gemv(weight, x, whole_warps=False)


def right(weight, x):
    return _gemv(weight, x, whole_warps=True)


def _inputs(columns):
    rng = torch.Generator().manual_seed(0)
    return tuple(torch.randn(rows, columns, generator=rng).half() for rows in (16, 1))


def example():
    return _inputs(1024)


def trigger():
    return _inputs(5504)
