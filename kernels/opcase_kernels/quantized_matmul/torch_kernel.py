"""The FP8 product from PyTorch's _scaled_mm, with a scale for each tensor or for each row."""

import torch
from torch import Tensor

import opcase
from opcase_kernels.common import present, torch_kernel

_DTYPES = {"a": "float8_e4m3fn", "b": "float8_e4m3fn", "a_scale": "float32", "y": "bfloat16"}
_SIZES = "K % 16 == 0 and N % 16 == 0 and M * N * K > 0"
_SCALES = "block_m == block_n <= 1 and block_k == 0 and not global_scale.present"


@torch_kernel(
    "scaled_matmul",
    dtypes={name: [dtype] for name, dtype in _DTYPES.items()},
    where=f"{_SIZES} and {_SCALES}",
    alignment=16,
)
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    global_scale: Tensor | None,
    bias: Tensor | None,
    *,
    block_m: int,
    block_n: int,
    block_k: int,
    spec: opcase.Spec,
) -> Tensor:
    for name, dtype in _DTYPES.items():
        if present(spec, name).dtype != dtype:
            raise opcase.NotSupported(f"{name} must be {dtype}")
    if b.shape[0] % 16 or b.shape[1] % 16 or not a.numel() or not b.numel():
        raise opcase.NotSupported(f"it needs {_SIZES}")
    if not block_m == block_n <= 1 or block_k or global_scale is not None:
        raise opcase.NotSupported(f"it needs {_SCALES}")
    # contiguous() would keep the stride of an axis of length 1, which _scaled_mm checks too.
    dense = torch.contiguous_format
    scales = a_scale.clone(memory_format=dense), b_scale.clone(memory_format=dense).T
    bias = None if bias is None else bias.contiguous()
    return torch._scaled_mm(
        a.contiguous(), b.contiguous().T, *scales, bias, out_dtype=torch.bfloat16
    )
