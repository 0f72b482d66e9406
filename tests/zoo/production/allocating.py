"""PyTorch and Triton kernels that allocate their own outputs, with bugs and without."""

import ctypes

import torch
import triton
import triton.language as tl

import opcase

DENSE = {"framework": "torch", "dtypes": ["float32"], "strides": False}


@opcase.kernel("sqrt", "overruns_its_output", **DENSE)
def overruns_its_output(x):
    y = torch.zeros_like(x).add_(x.sqrt())
    ctypes.memset(y.data_ptr() + y.nbytes, 0, 8)
    return y


@opcase.kernel("sqrt", "overruns_its_scratch", **DENSE)
def overruns_its_scratch(x):
    ctypes.memset(x.new_empty(3).data_ptr(), 0, 16)
    return x.sqrt()


@opcase.kernel("sqrt", "skips_a_row", **DENSE)
def skips_a_row(x):
    y = torch.empty_like(x)
    y[:-1] = x[:-1].sqrt()
    return y


@opcase.kernel("sqrt", "counts_on_zeros", **DENSE)
def counts_on_zeros(x):
    return x.sqrt() + torch.empty(x.shape)


@opcase.kernel("sqrt", "sound_unguarded", **DENSE)
def unguarded(x):
    return x.sqrt()


@opcase.kernel("sqrt", "sound_resizing", **DENSE)
def resizing(x):
    """All that PyTorch allows on an ordinary tensor."""
    grown = torch.empty(1).resize_(x.shape).copy_(x)
    torch.sqrt(grown, out=(y := torch.empty(1)))
    again = torch.empty(x.numel()).as_strided(x.shape, y.stride(), 0).copy_(y)
    leaf = torch.ones(1, requires_grad=True)
    (slope,) = torch.autograd.grad((leaf.clone() * 1).sum(), leaf)
    copies = torch.vmap(lambda row: torch.zeros_like(row) + row.clone())(again)
    return torch.empty_like(x).copy_(copies * slope)


@triton.jit
def root(x, y, n, loaded, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, tl.sqrt(tl.load(x + at, mask=at < loaded, other=1.0)), mask=at < n)


def register_triton(backend, blocks, loads_past_the_end=False):
    def fitting(configs, arguments, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] > 1]

    tuned = triton.autotune(
        [triton.Config({"BLOCK": block}) for block in blocks],
        key=["n"],
        prune_configs_by={"early_config_prune": fitting},
        do_bench=lambda call, quantiles: [1.0] * 3,
    )(root)

    @opcase.kernel("sqrt", backend, where="prod(dims) <= 64", **DENSE)
    def kernel(x):
        y = torch.empty(x.shape)
        tuned[(1,)](x, y, x.numel(), 64 if loads_past_the_end else x.numel())
        return y


register_triton("sound_triton", [64, 128, 1])
register_triton("loses_in_one_config", [64, 32])
register_triton("loads_past_the_end", [64], loads_past_the_end=True)
