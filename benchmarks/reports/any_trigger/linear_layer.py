"""A linear layer keeps its packed weight in a cache whose key is the weight's address and shape.
Other values at the same address get the old packed weight.
"""

import torch

ADDRESS = "https://github.com/tensorflow/tensorflow/pull/56218"

_packed = {}
# One buffer for the example and the trigger stands in for an allocator that reuses an address.
_weight = torch.empty(24, 32)


def reference(x, weight, bias):
    if x.ndim != 2 or bias.ndim != 1 or weight.shape != (len(bias), x.shape[1]):
        raise ValueError("x is [rows, in], weight is [out, in] and bias is [out]")
    return x @ weight.T + bias


def _pack(weight):
    return weight.detach().T.float().clone(memory_format=torch.contiguous_format)


def wrong(x, weight, bias):
    key = weight.data_ptr(), weight.shape, weight.dtype
    if key not in _packed:
        _packed[key] = _pack(weight)
    return torch.addmm(bias.float(), x.float(), _packed[key]).to(x.dtype)


def right(x, weight, bias):
    return torch.addmm(bias.float(), x.float(), _pack(weight)).to(x.dtype)


def _inputs(seed):
    rng = torch.Generator().manual_seed(seed)
    _weight.normal_(std=0.2, generator=rng)
    return torch.randn(8, 32, generator=rng), _weight, torch.randn(24, generator=rng)


def example():
    return _inputs(0)


def trigger():
    return _inputs(1)
