import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opcase
from opcase_kernels.elementwise import op
from opcase_kernels.elementwise.log_gamma import log_gamma
from opcase_kernels.elementwise.torch_calls import CALLS
from translated_calls import Translated

SPECIAL = [0, -0.0, 1, 2, -1, -30, 1e-310, -1e-310, 1e308, math.inf, -math.inf, math.nan]
X = np.concatenate([np.linspace(-20.01, 40, 601), SPECIAL])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (op.absolute, torch.abs),
        (op.sqrt, torch.sqrt),
        (op.lgamma, torch.lgamma),
        (log_gamma, torch.lgamma),
        (lambda x: op.log(x, log_base="MLUOP_LOG_E"), torch.log),
        (lambda x: op.log(x, log_base="MLUOP_LOG_2"), torch.log2),
        (lambda x: op.log(x, log_base="MLUOP_LOG_10"), torch.log10),
        (lambda x: op.div(x[:, None], x), lambda x: x[:, None] / x),
    ],
)
def test_agrees_with_pytorch(ours, theirs):
    with np.errstate(all="ignore"):
        assert_allclose(ours(X), theirs(torch.tensor(X)), rtol=1e-13, atol=1e-14)


def test_complex_abs_does_not_overflow():
    assert_allclose(op.absolute(np.array([3e30 + 4e30j], np.complex64)), 5e30, rtol=1e-6)


def test_sqrt_backward_agrees_with_autograd():
    x = torch.linspace(0.1, 9, 20, dtype=torch.float64, requires_grad=True)
    y, dy = x.sqrt(), torch.linspace(-2, 3, 20, dtype=torch.float64)
    y.backward(dy)
    assert_allclose(op.sqrt_backward(y.detach().numpy(), dy.numpy()), x.grad, rtol=1e-14)


def logspace(length, dtype="float64", **params):
    return op.logspace(**params, spec={"y": opcase.TensorSpec((length,), dtype)})


@pytest.mark.parametrize("steps", [0, 1, 2, 33])
def test_logspace_agrees_with_pytorch(steps):
    expected = torch.logspace(2.5, -1.25, steps, 3, dtype=torch.float64)
    assert_allclose(logspace(steps, start=2.5, end=-1.25, steps=steps, base=3.0), expected, 1e-14)


def test_integer_logspace_truncates_and_keeps_the_fractions_of_its_ends():
    assert_array_equal(logspace(3, "int32", start=0.5, end=1.5, steps=3, base=10.0), [3, 10, 31])


def test_pytorch_calls_are_translated():
    x = torch.rand(2, 3) + 1
    with Translated(CALLS) as seen:
        (x.abs().log10() / 4).sqrt().lgamma_()
        torch.div(x, x, rounding_mode="floor")
        torch.logspace(0.5, 2.5, 3, dtype=torch.int32)
    assert [(call.op, call.params) for call in seen.calls] == [
        ("abs", {}),
        ("log", {"log_base": "MLUOP_LOG_10"}),
        ("div", {}),
        ("sqrt", {}),
        ("lgamma", {"inplace": True}),
        ("logspace", {"start": 0.0, "end": 2.0, "steps": 3, "base": 10.0, "F": "int32"}),
    ]
    assert_array_equal(seen.calls[2].inputs["y"], np.float32(4), strict=True)
