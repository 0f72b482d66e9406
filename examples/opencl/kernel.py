"""Launches kernel.cl on the buffers that opcase has put on an OpenCL device."""

from functools import cache
from pathlib import Path

import numpy as np
import pyopencl as cl

import opcase

SOURCE = Path(__file__).with_name("kernel.cl").read_text()
TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long"}
LANES = 32


@cache
def built(context, source, values, indices):
    options = [f"-DF={TYPES[values]}", f"-DI={TYPES[indices]}"]
    return cl.Program(context, source).build(options).forward


def arguments(tensor):
    """An OpenCL buffer has no address to add to, so its offset goes with the strides."""
    if tensor is None:
        return None, np.zeros(4, np.int64)
    place = [tensor.offset // tensor.itemsize, *tensor.strides, 0, 0]
    return tensor.handle, np.array(place[:4], np.int64)


@opcase.kernel(
    "mutual_information_forward",
    backend="opencl",
    device="opencl",
    guards=True,
    unsupported=["concurrency"],  # a pyopencl kernel holds one set of arguments
)
def forward(px, py, opt_boundary, p, *, spec, out):
    opcase.validate("mutual_information_forward", spec)
    (B, S, width), T = px.shape, py.shape[2]
    indices = "int64"
    if opt_boundary is not None:
        boxes, indices = opt_boundary.to_host(), opt_boundary.dtype
        if (boxes < 0).any() or (boxes > [S, T, S, T]).any():
            raise opcase.BadParam("opt_boundary has an entry outside the lattice")
    if B == 0:
        return
    launch = built(px.device.context, SOURCE, px.dtype, indices)
    tensors = [each for tensor in (px, py, opt_boundary, *out) for each in arguments(tensor)]
    sizes = np.array([S, T, T + 1 - width], np.int64)
    # opcase waits for this queue after the call.
    launch(px.device.stream, [B * LANES], [LANES], *tensors, *sizes)
