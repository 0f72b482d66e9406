"""Small ops for testing the runner, and kernels that misbehave on cue."""

import ctypes
import os
import signal
import sys
import time
from typing import Literal

import numpy as np

import opcase

FLOATS = ["float32", "float64", "float16", "bfloat16"]
EVERY_DTYPE = [
    *FLOATS,
    *("complex32", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
]


@opcase.op(inputs={"x": "T[...]"}, outputs={"y": "T[...]"}, dtypes={"T": EVERY_DTYPE})
def identity(x):
    return x


@opcase.op(
    inputs={"x": "F[rows, cols]", "bias": "F[cols]?"},
    outputs={"y": "F[rows, cols]"},
    dtypes={"F": FLOATS},
    work="2 * rows * cols",
)
def affine(x, bias, *, scale: float = 2.0):
    return scale * x + (0 if bias is None else bias)


@opcase.op(inputs={"a": "F[m, k]", "b": "F[k, n]"}, outputs={"c": "F[m, n]"}, dtypes={"F": FLOATS})
def product(a, b):
    return a @ b


@opcase.op(
    inputs={"x": "float32[rows, cols]", "lengths": "I[rows]"},
    outputs={"total": "float32[rows]"},
    dtypes={"I": ["int32", "int64"]},
    data={"lengths": lambda rng, rows, cols: rng.integers(0, cols + 1, rows)},
    unread={"x": lambda lengths, cols: np.arange(cols) >= lengths[:, None]},
)
def ragged_sum(x, lengths):
    return np.where(np.arange(x.shape[1]) < lengths[:, None], x, 0).sum(axis=1)


@opcase.op(inputs={"total": "float32[n]", "x": "float32[n]"}, outputs={"total": "float32[n]"})
def accumulate(total, x):
    return total + x


@opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"}, where=["count >= 0"])
def tunable(
    x,
    *,
    count: int = 1,
    gain=1.0,
    flip: bool = False,
    mode: Literal["plain", "square"] = "plain",
    offsets: tuple[int, ...] = (),
):
    y = count * gain * (x * x if mode == "square" else x) + sum(offsets)
    return -y if flip else y


@opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})
def stunt(x, *, act: str = "", seconds: float = 0.0, number: int = 0):
    return x


@opcase.kernel("affine", "toy")
def affine_kernel(x, bias, *, scale):
    y = x.astype(np.float64) * scale
    return (y if bias is None else y + bias.astype(np.float64)).astype(x.dtype)


# A neighbouring call would sleep for other `seconds`, or perform another act.
@opcase.kernel("stunt", "toy", unsupported=["history"])
def stunt_kernel(x, *, act, seconds, number):
    if log := os.environ.get("TOY_LOG"):
        with open(log, "a") as calls:
            print(number, os.getpid(), os.environ.get("OMP_NUM_THREADS"), file=calls)
    if act:
        print(f"about to {act}")
    time.sleep(seconds)
    if act == "segfault":
        ctypes.string_at(8)
    elif act == "abort":
        os.abort()
    elif act == "exit":
        os._exit(0)
    elif act == "sys_exit":
        sys.exit(0)
    elif act == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif act == "hang":
        ctypes.PyDLL(None).sleep(1000)  # holds the interpreter's lock, as a C loop would
    elif act.startswith("raise"):
        raise ValueError(act)
    return x + (act == "wrong")
