"""An FP8 group quantizer gives each lane 16 bytes and finds a group's maximum by shuffles among 32
lanes. Where a group spans more lanes than that, part of it is missed and its scale is too small.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/vllm-project/vllm-xpu-kernels/pull/521"
LANES = 32


def reference(x, group):
    """The scale of each group."""
    if x.ndim != 2 or not x.numel() or group < 1 or x.shape[1] % group:
        raise ValueError("x is [tokens, hidden], and hidden is made of whole groups")
    if not x.isfinite().all():
        raise ValueError("x is finite")
    top = x.unflatten(1, (-1, group)).abs().amax(-1)
    return top.to(torch.promote_types(x.dtype, torch.float32)).clamp(min=1e-10) / 448


def _scales(x, group, check_lanes):
    vector = 16 // x.element_size()
    sizes = x.float().abs().unflatten(1, (-1, group))
    if group % vector == 0 and (not check_lanes or group // vector <= LANES):
        lanes = sizes.unflatten(2, (-1, vector)).amax(-1)[..., :LANES]
    else:
        lanes = F.pad(sizes, (0, -group % LANES)).unflatten(2, (-1, LANES)).amax(2)
    return lanes.amax(-1).clamp(min=1e-10) / 448


def wrong(x, group):
    return _scales(x, group, check_lanes=False)


def right(x, group):
    return _scales(x, group, check_lanes=True)


def example():
    return torch.randn(8, 1024, generator=torch.Generator().manual_seed(0)).bfloat16(), 128


def trigger():
    return example()[0], 512
