"""Attention builds a plan with the strides fixed in it, and caches the plan by shape and dtype. A
later call whose keys and values are views of one interleaved buffer is read with the old strides.
"""

import torch

ADDRESS = "https://github.com/flashinfer-ai/flashinfer/pull/4270"

_plans = {}


def reference(q, k, v):
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[1:] != k.shape[1:]:
        raise ValueError("q is [queries, heads, dim], and k and v are [keys, heads, dim]")
    if not q.numel() or not k.numel():
        raise ValueError("the inputs are not empty")
    weights = (torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v)


def _read(tensor, strides):
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    places = torch.meshgrid(*(torch.arange(n) for n in tensor.shape), indexing="ij")
    address = tensor.storage_offset() + sum(p * s for p, s in zip(places, strides, strict=False))
    return memory[address % len(memory)].float().transpose(0, 1)


def _attend(tensors, plan):
    q, k, v = map(_read, tensors, plan)
    out = (q @ k.mT * q.shape[2] ** -0.5).softmax(-1) @ v
    return out.transpose(0, 1).to(tensors[0].dtype)


def wrong(q, k, v):
    plan = _plans.setdefault((q.shape, k.shape, q.dtype), (q.stride(), k.stride(), v.stride()))
    return _attend((q, k, v), plan)


def right(q, k, v):
    return _attend((q, k, v), (q.stride(), k.stride(), v.stride()))


def example():
    rng = torch.Generator().manual_seed(0)
    return tuple(torch.randn(n, 2, 32, generator=rng).bfloat16() for n in (8, 24, 24))


def trigger():
    q, k, v = example()
    return q, *torch.stack([k, v], 1).unbind(1)
