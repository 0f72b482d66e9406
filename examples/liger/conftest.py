"""Without a GPU, Triton's interpreter runs the kernels. It lacks two things that Liger uses."""

import os
from functools import partial

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined

    import numpy as np
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def as_argument(value, convert=interpreter._implicit_cvt):
        """A compiled kernel gets a float as a float32 scalar, which has methods."""
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)

    interpreter._implicit_cvt = as_argument
    libdevice.rsqrt = lambda x: tl.rsqrt(x)


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def randn(request):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return partial(torch.randn, dtype=getattr(torch, request.param), device=device)
