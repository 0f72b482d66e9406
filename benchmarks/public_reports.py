"""Ten public reports of wrong results, rewritten as kernels after `--thorough` was designed.

Each is run on the bundled cases, and then with --thorough. A catch counts if the same kernel passes
that test with its fault mended. Run as a script, this file is also the plugin.
"""

import json
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import opcase

REPORTS = {}


def report(source, op, **declared):
    """Registers a function twice, with `faulty` true and false."""

    def register(function):
        REPORTS[function.__name__] = op, source
        for prefix, faulty in (("wrong", True), ("right", False)):
            bound = partial(function, faulty)
            opcase.kernel(op, f"{prefix}_{function.__name__}", **declared)(bound)

    return register


SINGLE = {"dtypes": ["float32"]}


@report("PaddlePaddle/Paddle#53656", "softmax", **SINGLE)
def rows_over_100000(faulty, x, *, axis):
    """The path for very long rows takes a logarithm too many."""
    e = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    total = e.sum(axis, keepdims=True, dtype=np.float64).astype(x.dtype)
    return e / (np.log(total) if faulty and x.shape[axis] > 100_000 else total)


@report("ModelTC/LightLLM#1467", "rms_norm", **SINGLE)
def second_pass_ignores_stride(faulty, x, weight, *, eps):
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps))
    if faulty and x.strides[-1] > x.itemsize:
        x = np.lib.stride_tricks.as_strided(x, strides=(*x.strides[:-1], x.itemsize))
    return x * scale if weight is None else x * scale * weight


def _normalised(x, eps):
    centred = x.astype(np.float64) - x.mean(-1, keepdims=True, dtype=np.float64)
    scale = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps)
    return centred * scale, scale


@report("flagos-ai/FlagGems#5392", "layer_norm_backward", **SINGLE)
def takes_input_for_matrix(faulty, x, weight, bias, dy, *, eps):
    """The rows are counted as the first axis alone."""
    shape, cols = x.shape, x.shape[-1]
    length = math.prod(shape[1:]) if faulty and x.ndim > 2 and x.size else cols
    unit, scale = _normalised(x.reshape(-1, length), eps)
    dy = dy.reshape(-1, length).astype(np.float64)
    g = dy if weight is None else dy * np.resize(weight, length)
    dx = scale * (g - g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True))
    sums = [None if w is None else t.sum(0)[:cols] for w, t in ((weight, dy * unit), (bias, dy))]
    return tuple(None if t is None else t.astype(x.dtype) for t in (dx.reshape(shape), *sums))


@report("pytorch/pytorch#184826", "layer_norm", **SINGLE)
def eight_million_rows(faulty, x, weight, bias, *, eps):
    """Without vector loads, the rows from 2^23 on are never launched."""
    y = _normalised(x, eps)[0] * (1 if weight is None else weight) + (0 if bias is None else bias)
    y = np.ascontiguousarray(y, x.dtype)
    if faulty and x.shape[-1] % 4:
        y.reshape(-1, x.shape[-1])[1 << 23 :] = 0
    return y


@report("pytorch/pytorch#52213", "logcumsumexp", **SINGLE)
def two_minus_infinities(faulty, x, *, dim):
    """A parallel scan joins two masked neighbours, and subtracts one from the other."""
    y, step = np.moveaxis(x, dim, 0).astype(np.float64), 1
    while step < len(y):
        a, b = y[step:], y[:-step]
        larger = np.maximum(a, b)
        by_hand = larger + np.log1p(np.exp(np.minimum(a, b) - larger))
        y[step:] = by_hand if faulty else np.logaddexp(a, b)
        step *= 2
    return np.moveaxis(y, 0, dim).astype(x.dtype)


@report(
    "tinygrad/tinygrad#17805",
    "convolution_forward",
    framework="torch",
    layouts=["NCHW"],
    params={"pad_mode": ["PAD_SAME"]},
    **SINGLE,
)
def same_padding_swaps_dilations(faulty, x, w, bias, *, stride, dilation, group_count):
    import torch.nn.functional as F

    stride, dilation = stride or (1, 1), dilation or (1, 1)
    spread, pads = dilation[::-1] if faulty else dilation, []
    for size, taps, step, gap in zip(x.shape[2:], w.shape[2:], stride, spread, strict=True):
        total = max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0)
        pads = [total // 2, total - total // 2, *pads]
    if not x.numel():
        raise opcase.NotSupported("empty")
    wide = [None if t is None else t.double() for t in (F.pad(x, pads), w, bias)]
    return F.conv2d(*wide, stride, 0, dilation, group_count).float()


@report("sgl-project/sglang#36807", "topk", **SINGLE)
def bucket_of_4096(faulty, x, *, k, dim, largest):
    """A radix select keeps 4,096 candidates of the bucket that holds the k-th value."""
    rows = np.moveaxis(x, dim, -1)
    keys = np.where(np.isnan(rows), np.inf, rows.astype(np.float64).clip(-1e39, 1e39))
    keys = -keys if largest else keys
    if faulty and k:
        bucket = keys.astype(np.float16).view(np.uint16) >> 8
        kth = np.take_along_axis(bucket, np.argsort(keys, kind="stable")[..., k - 1 : k], -1)
        keys = np.where((bucket == kth) & (np.cumsum(bucket == kth, -1) > 4096), np.inf, keys)
    indices = np.moveaxis(np.argsort(keys, kind="stable")[..., :k], -1, dim)
    return np.take_along_axis(x, indices, dim), indices


@report("pytorch/executorch#22323", "gelu", params={"approximate": ["tanh"]}, **SINGLE)
def tanh_by_exponentials(faulty, x):
    """Its argument grows with the cube of x, and is not clamped."""
    u = np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
    u = u if faulty else u.clip(-15, 15)
    return np.asarray(x / 2 * (1 + (np.exp(u) - np.exp(-u)) / (np.exp(u) + np.exp(-u))), x.dtype)


@report("flashinfer-ai/flashinfer#4724", "matmul", framework="torch", **SINGLE)
def zero_times_empty(faulty, a, b, c, *, is_trans_a, is_trans_b, alpha, beta):
    """Without c, the epilogue multiplies fresh memory by a beta of zero."""
    import torch

    d = alpha * ((a.mT if is_trans_a else a) @ (b.mT if is_trans_b else b))
    if c is None:
        return d + 0.0 * torch.empty_like(d) if faulty else d
    return d + beta * c if beta else d


@report(
    "vllm-project/vllm-ascend#12723", "rotary_embedding", params={"interleaved": [False]}, **SINGLE
)
def sines_after_padding(faulty, x, cos, sin, positions):
    """In a table of cosines and then sines, it looks for the sines at the next power of two."""
    pairs = cos.shape[1]
    start = 1 << (pairs - 1).bit_length() if faulty and pairs else pairs
    sin = np.concatenate([cos, sin, np.zeros_like(sin)], 1)[:, start : start + pairs]
    rows = np.arange(x.shape[2])[None] if positions is None else positions
    cos, sin = cos[rows][:, None], sin[rows][:, None]
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], -1)


def failures(op, backend, *flags):
    with tempfile.TemporaryDirectory() as folder:
        run = [Path(sys.executable).with_name("opcase"), "run", op, "--bundled", *flags]
        run += [f"--plugin={__file__}", f"--backend={backend}", "--gtest_output=json:r.json"]
        subprocess.run(run, cwd=folder, capture_output=True)
        (suite,) = json.loads(Path(folder, "r.json").read_text())["testsuites"]
    return {test["name"].partition("/")[0] for test in suite["testsuite"] if "failures" in test}


def verdict(name, op):
    for words, flags in (("at the defaults", []), ("by --thorough", ["--thorough"])):
        if failed := sorted(failures(op, f"wrong_{name}", *flags))[:20]:
            only = "--gtest_filter=" + ":".join(f"*.{case}/*" for case in failed)
            if caught := set(failed) - failures(op, f"right_{name}", only, *flags):
                return f"caught {words}: {min(caught)}"
    return "MISSED"


if __name__ == "__main__":
    for name in sys.argv[1:] or REPORTS:
        op, source = REPORTS[name]
        print(f"{source}, {op}, {name.replace('_', ' ')}: {verdict(name, op)}", flush=True)
