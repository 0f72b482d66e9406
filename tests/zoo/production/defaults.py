"""Bugs of placement, history and range, which a default run of one small case must find.

EXPECTED has each one's case, and words of its failure. Each has a twin called sound_<name>.
"""

import ctypes

import numpy as np

import opcase

EXPECTED = {
    "shares_row_stride": ('op_name: "swiglu"', "gaps between rows"),
    "computes_batch_stride": (
        'op_name: "silu" size { name: "dims" ints: [2, 3, 8] }',
        "gaps between rows",
    ),
    "trusts_first_pointer": ('op_name: "abs"', "with only y misaligned"),
    "reads_a_vector_too_far": ('op_name: "sqrt"', "end at a protected page"),
    "plans_by_volume": ('op_name: "row_sums"', "on a call with x of shape [7, 5]"),
    "keeps_last_gain": ('op_name: "channel_gain"', "gain=1.0"),
    "keeps_first_layout": ('op_name: "channel_gain"', "x in NHWC"),
    "reads_bytes_as_signed": ('op_name: "brightness"', "pixels from 0 to 255"),
    "loses_top_binade": ('op_name: "decode"', "codes from -448 to 448"),
}


def twins(op, **declaration):
    """Registers a kernel with its bug and without. The function gets `bug`, and makes one."""

    def register(make):
        for backend, bug in ((make.__name__, True), (f"sound_{make.__name__}", False)):
            opcase.kernel(op, backend, **declaration)(make(bug))

    return register


def with_strides(array, strides):
    return np.lib.stride_tricks.as_strided(array, strides=strides)


def dense_rows(array):
    return array if array.strides[-1] == array.itemsize else array.copy()


@twins("swiglu", dtypes=["float32"])
def shares_row_stride(bug):
    def kernel(gate, up):
        gate, up = dense_rows(gate), dense_rows(up)
        if bug and up.strides[0] <= gate.strides[0]:
            gate = with_strides(gate, up.strides)
        return gate / (1 + np.exp(-gate)) * up

    return kernel


@twins("silu", dtypes=["float32"])
def computes_batch_stride(bug):
    def kernel(x):
        x = dense_rows(x)
        if bug and x.ndim == 3:
            x = with_strides(x, (x.shape[1] * x.strides[1], *x.strides[1:]))
        return x / (1 + np.exp(-x))

    return kernel


@twins("abs", dtypes=["float32"], strides=False)
def trusts_first_pointer(bug):
    def kernel(x, *, out):
        if bug and x.ctypes.data % 16 == 0 and out[0].ctypes.data % 16:
            raise RuntimeError("an aligned store to a misaligned address")
        np.abs(x, out=out[0])

    return kernel


@twins("sqrt", dtypes=["float32"], strides=False)
def reads_a_vector_too_far(bug):
    def kernel(x):
        loaded = np.zeros(x.size + 4, x.dtype)
        ctypes.memmove(loaded.ctypes.data, x.ctypes.data, loaded.nbytes if bug else x.nbytes)
        return np.sqrt(loaded[: x.size]).reshape(x.shape)

    return kernel


@opcase.op(inputs={"x": "float32[rows, cols]"}, outputs={"y": "float32[rows]"})
def row_sums(x):
    return x.sum(axis=1)


@twins("row_sums")
def plans_by_volume(bug):
    plans = {}

    def kernel(x):
        owners = np.repeat(np.arange(len(x)), x.shape[1])
        owners = plans.setdefault(x.size if bug else x.shape, owners)
        return np.bincount(owners, x.ravel(), len(x))[: len(x)].astype(x.dtype)

    return kernel


@opcase.op(
    inputs={"x": opcase.Tensor("float32[N, C, H, W]", layouts=["NCHW", "NHWC"])},
    outputs={"y": opcase.Tensor("float32[N, C, H, W]", layouts="x")},
)
def channel_gain(x, *, gain: float = 2.0):
    return x * gain * np.arange(x.shape[1], dtype=x.dtype)[:, None, None]


def gained(x, gain, layout):
    axis = layout.index("C")
    ramp = np.arange(x.shape[axis], dtype=x.dtype) * np.float32(gain)
    return x * ramp.reshape([-1 if at == axis else 1 for at in range(4)])


@twins("channel_gain")
def keeps_last_gain(bug):
    latest = {}

    def kernel(x, *, gain, spec):
        if not bug or latest.get("shape") != x.shape:
            latest.update(shape=x.shape, gain=gain)
        return gained(x, latest["gain"], spec["x"].layout)

    return kernel


@twins("channel_gain")
def keeps_first_layout(bug):
    layouts = {}

    def kernel(x, *, gain, spec):
        tensor = spec["x"]
        key = tensor.logical_shape if bug else tensor
        return gained(x, gain, layouts.setdefault(key, tensor.layout))

    return kernel


@opcase.op(inputs={"pixels": "uint8[n, 3]"}, outputs={"y": "int16[n]"})
def brightness(pixels):
    return pixels.sum(axis=1)


@twins("brightness")
def reads_bytes_as_signed(bug):
    return lambda pixels: pixels.view(np.int8 if bug else np.uint8).sum(1, dtype=np.int16)


@opcase.op(
    inputs={"codes": "float8_e4m3fn[m, n]"}, outputs={"y": "float32[m, n]"}, defaults={"n": 64}
)
def decode(codes):
    return codes


@twins("decode")
def loses_top_binade(bug):
    def kernel(codes):
        y = codes.astype(np.float32)
        return np.where(bug & (abs(y) >= 256), np.float32("inf"), y)

    return kernel
