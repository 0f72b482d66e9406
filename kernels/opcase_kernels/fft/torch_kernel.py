"""The Fourier transform in PyTorch."""

import warnings

import torch
from torch import Tensor

import opcase
from opcase_kernels.common import Shape, present, torch_kernel

# The CPU has no 16-bit transform.
_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}


@torch_kernel("fft")
def fft(x: Tensor, *, n: Shape, direction: int, scale_factor: float, spec: opcase.Spec) -> Tensor:
    output = present(spec, "y")
    dtype = getattr(torch, output.dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ComplexHalf support is experimental")
        if not x.numel():
            return x.new_zeros(output.shape, dtype=dtype)
        # On the CPU, PyTorch 2.13 overruns the heap in some 2-D transforms of strided tensors.
        x = x.to(_WIDER.get(x.dtype, x.dtype)).contiguous()
        if not x.is_complex():
            y: Tensor = torch.fft.rfftn(x, n)
        elif not dtype.is_complex:
            y = _to_real(x, n)
        else:
            y = torch.fft.ifftn(x, n, norm="forward") if direction else torch.fft.fftn(x, n)
        return (y * scale_factor).to(dtype)


def _to_real(x: Tensor, n: Shape) -> Tensor:
    """`irfftn`, without its assumption that x is the spectrum of a real signal."""
    x = torch.fft.ifft(x, n[0], dim=-2, norm="forward") if len(n) == 2 else x.clone()
    x.imag[..., 0] = 0
    if n[-1] % 2 == 0:
        x.imag[..., n[-1] // 2 :] = 0
    y: Tensor = torch.fft.irfft(x, n[-1], norm="forward")
    return y
