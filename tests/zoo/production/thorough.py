"""Bugs that a small case does not show, and --thorough does.

EXPECTED has each one's op, the tests that show it, and words of its failure. Each has a twin
called sound_<name>.
"""

import os
import time
from typing import Literal

import numpy as np
from defaults import dense_rows, twins, with_strides

import opcase

EXPECTED = {
    "rows_on_a_short_grid": ("variance", "thorough_size_rows_65543", "rows=65543"),
    "one_block_a_row": ("variance", "thorough_size_cols_1031", "x float32[5, 1031]"),
    "folds_two_axes": ("variance", "thorough_size_rows_259_cols_257", "with `where`"),
    "pads_a_head": ("variance", "thorough_size_cols_96_float16", "cols=96, float16"),
    "one_pass": ("variance", "thorough_x_offset_by_16384_in_float32", '["large-values"]'),
    "offset_in_32_bits": ("variance", "thorough_x_past_2e31_along_axis_0", '["long-strides"]'),
    "takes_stride_magnitude": ("variance", "thorough_x_reversed_*", '["negative-strides"]'),
    "takes_zero_for_dense": ("variance", "thorough_x_expanded_*", '["zero-strides"]'),
    "rescales_minus_inf": ("log_sum_exp", "thorough_x_minus_inf_prefix_long_row", "own arithmetic"),
    "swallows_nan": ("peak", "thorough_x_nan_block_row", '["non-finite"]'),
    "starts_from_a_sentinel": ("peak", "thorough_x_offset_by_minus_16384", "offset by -16384"),
    "compares_leading_bits": ("winner", "thorough_x_near_ties_row", "near ties"),
    "squares_in_place": ("blend", "thorough_a_and_b_on_one_buffer", '["shared-inputs"]'),
    "three_switches": ("blend", "thorough_combination_*", "negate=True, clip=True, mode=sum"),
    "sums_before_halving": ("midpoint", "small", "a from -2147483648"),
    "shares_scratch": ("peak", "small", '["concurrency"]'),
    "drops_the_remainder": ("peak", "small", "with 3 threads"),
    "short_block": ("peak", "small", "BLOCK=4"),
}
ROWS = {"inputs": {"x": "F[rows, cols]"}, "dtypes": {"F": ["float32", "float16"]}}


@opcase.op(**ROWS, outputs={"y": "F[rows]"})
def variance(x):
    return x.var(axis=1)


def two_pass(x):
    return x.astype(np.float64).var(axis=1).astype(x.dtype)


def failing_where(condition):
    """Makes a variance kernel whose launch fails on a condition."""

    def make(bug):
        def kernel(x):
            if bug and condition(x):
                raise RuntimeError("the launch failed")
            return two_pass(x)

        return kernel

    return make


for name, condition, where in (
    ("rows_on_a_short_grid", lambda x: len(x) > 65535, ""),
    ("folds_two_axes", lambda x: x.size > 65535, "rows <= 1024 and cols <= 1024"),
    ("offset_in_32_bits", lambda x: (len(x) - 1) * x.strides[0] >= x.itemsize << 31, ""),
):
    make = failing_where(condition)
    make.__name__ = name
    twins("variance", where=where)(make)


@twins("variance")
def one_block_a_row(bug):
    return lambda x: two_pass(x[:, :1024] if bug else x)


@twins("variance")
def pads_a_head(bug):
    def kernel(x):
        is_fast = x.dtype == np.float16 and x.shape[1] % 32 == 0
        return two_pass(np.pad(x, [(0, 0), (0, -x.shape[1] % 64)]) if bug and is_fast else x)

    return kernel


@twins("variance", dtypes=["float32"])
def one_pass(bug):
    return lambda x: (x * x).mean(1) - x.mean(1) ** 2 if bug else two_pass(x)


@twins("variance")
def takes_stride_magnitude(bug):
    return lambda x: two_pass(x[::-1] if bug and x.strides[0] < 0 else x)


@twins("variance")
def takes_zero_for_dense(bug):
    def kernel(x):
        x = dense_rows(x)
        if bug and not x.strides[0]:
            x = with_strides(x, (x[0].nbytes, x.itemsize))
        return two_pass(x)

    return kernel


@opcase.op(inputs={"x": "float32[rows, cols]"}, outputs={"y": "float32[rows]"})
def log_sum_exp(x):
    return np.logaddexp.reduce(x, axis=1)


@twins("log_sum_exp")
def rescales_minus_inf(bug):
    def kernel(x):
        top, total = np.full(len(x), -np.inf), np.zeros(len(x))
        with np.errstate(all="ignore"):
            for block in np.array_split(x, range(8192, x.shape[1], 8192), axis=1):
                new = np.maximum(top, block.max(axis=1))
                shift = new if bug else np.where(np.isinf(new), 0, new)
                total = total * np.exp(top - shift) + np.exp(block - shift[:, None]).sum(axis=1)
                top = new
            return (np.where(np.isinf(top), 0, top) + np.log(total)).astype(x.dtype)

    return kernel


@opcase.op(inputs={"x": "float32[rows, cols]"}, outputs={"y": "float32[rows]"})
def peak(x):
    return x.max(axis=1)


@twins("peak")
def swallows_nan(bug):
    return lambda x: (np.fmax if bug else np.maximum).reduce(x, axis=1)


@twins("peak")
def starts_from_a_sentinel(bug):
    return lambda x: x.max(axis=1, initial=-1e4 if bug else -np.inf)


@twins("peak")
def shares_scratch(bug):
    shared = {}

    def kernel(x):
        scratch = shared if bug else {}
        scratch["maxima"] = x.max(axis=1)
        time.sleep(0.001)
        return scratch["maxima"].copy()

    return kernel


@twins("peak")
def drops_the_remainder(bug):
    def kernel(x):
        threads = int(os.environ.get("OMP_NUM_THREADS", "1"))
        done = len(x) - len(x) % threads if bug and threads > 2 else len(x)
        return np.pad(x[:done].max(axis=1), (0, len(x) - done))

    return kernel


@twins("peak", where="cols <= 16", configs={"BLOCK": [16, 4]})
def short_block(bug):
    return lambda x, *, BLOCK: (x[:, :BLOCK] if bug else x).max(axis=1)


@opcase.op(inputs={"x": "float32[rows, cols]"}, outputs={"at": "int64[rows]"})
def winner(x):
    return x.argmax(axis=1)


@twins("winner")
def compares_leading_bits(bug):
    return lambda x: (x.astype(np.float16) if bug else x).argmax(axis=1)


@opcase.op(inputs={"a": "float32[n]", "b": "float32[n]"}, outputs={"y": "float32[n]"})
def blend(
    a,
    b,
    *,
    negate=False,
    clip=False,
    mode: Literal["product", "sum", "low"] = "product",
    twice=False,
):
    y = {"product": a * b, "sum": a + b, "low": np.minimum(a, b)}[mode] * (2 if twice else 1)
    y = -y if negate else y
    return np.maximum(y, 0) if clip else y


def blended(a, b, negate, clip, mode, twice):
    y = {"product": np.multiply, "sum": np.add, "low": np.minimum}[mode](a, b)
    y *= (-1) ** negate * (1 + twice)
    return y.clip(0) if clip else y


@twins("blend")
def squares_in_place(bug):
    return lambda a, b, **params: blended(a, abs(b) if bug and a is b else b, **params)


@twins("blend")
def three_switches(bug):
    def kernel(a, b, *, negate, clip, mode, twice):
        is_fused = bug and negate and clip and mode == "sum"
        return blended(a, b, negate and not is_fused, clip, mode, twice)

    return kernel


@opcase.op(inputs={"a": "int32[n]", "b": "int32[n]"}, outputs={"y": "int32[n]"}, defaults={"n": 99})
def midpoint(a, b):
    return (a + b) >> 1


@twins("midpoint")
def sums_before_halving(bug):
    return lambda a, b: (a + b) >> 1 if bug else (a & b) + ((a ^ b) >> 1)
