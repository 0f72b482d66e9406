"""Five more of Liger's kernels, which test_examples.py runs beside those of examples/liger."""

from functools import partial

import pytest
import torch
from liger_kernel.transformers import functional as liger
from torch.nn import functional as F

from opcase import assert_agrees


def test_layer_norm(randn):
    def reference(x, weight, bias, eps):
        return F.layer_norm(x, [40], weight, bias, eps)

    inputs = randn(6, 40), randn(40), randn(40), 1e-6
    assert_agrees(liger.liger_layer_norm, reference, *inputs, grad=True)


def test_group_norm():  # in float32, since the interpreter has no atomic add in bfloat16
    def reference(x, weight, bias, channels, groups, eps):
        return F.group_norm(x, groups, weight, bias, eps)

    randn = partial(torch.randn, device="cuda" if torch.cuda.is_available() else "cpu")
    inputs = randn(2, 6, 20), randn(6), randn(6), 6, 3, 1e-6
    assert_agrees(liger.liger_group_norm, reference, *inputs, grad=True)


def test_swiglu(randn):
    a, b = randn(2, 6, 40)
    assert_agrees(liger.liger_swiglu, lambda a, b: F.silu(a) * b, a, b, grad=True, clobbers=[0, 1])


def test_rope(randn):
    def reference(q, k, cos, sin):
        return [x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin for x in (q, k)]

    (q, k), angles = randn(2, 1, 2, 5, 16), randn(1, 5, 8).repeat(1, 1, 2)
    arguments = liger.liger_rope, reference, q, k, angles.cos(), angles.sin()
    # It works in place if tokens come before heads in memory, and on a copy if not.
    with pytest.raises(AssertionError, match=r"transposed inputs.*\nthe input q was modified"):
        assert_agrees(*arguments)
    assert_agrees(*arguments, grad=["q", "k"], clobbers=["q", "k", "dy"])


def test_kl_div(randn):
    def reference(x, target, *reduction):
        return F.kl_div(x, target, reduction="batchmean").float()

    x, target = randn(2, 6, 40).softmax(-1)
    assert_agrees(liger.liger_kl_div, reference, x.log(), target, True, True, "batchmean", grad=[0])


def test_cross_entropy_of_dense_logits(randn):
    inputs, declared = (
        (randn(6, 40), torch.arange(6, device=randn(1).device) * 7),
        {"clobbers": [0], "strides": False},
    )
    assert_agrees(liger.liger_cross_entropy, F.cross_entropy, *inputs, grad=True, **declared)
