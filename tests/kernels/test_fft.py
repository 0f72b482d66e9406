import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import opcase
from opcase_kernels.fft.op import fft
from opcase_kernels.fft.torch_calls import CALLS
from opcase_kernels.fft.transform import transform
from translated_calls import Translated


def signal(*shape):
    rng = opcase.Rng(shape)
    return rng.uniform(shape=shape) + 1j * rng.uniform(shape=shape)


def reference(x, n, Y, direction=0, scale_factor=1.0, rank=None):
    spec = {"y": opcase.TensorSpec((), Y)}
    return fft(x, n=n, direction=direction, scale_factor=scale_factor, spec=spec)


@pytest.mark.parametrize(("direction", "sign"), [(0, -1), (1, 1)])
def test_complex_transform_is_the_plain_sum(direction, sign):
    x, j = signal(2, 7), np.arange(7)
    expected = 0.5 * x @ np.exp(sign * 2j * np.pi * np.outer(j, j) / 7)
    assert_allclose(reference(x, (7,), "complex128", direction, 0.5), expected, atol=1e-13)


@pytest.mark.parametrize("n", [(4,), (9,), (16,), (3, 12), (8, 11)])
def test_real_transforms_agree_with_pytorch(n):
    x = signal(2, 5, 6)
    assert_allclose(
        reference(x.real, n, "complex128", direction=1),
        torch.fft.rfftn(torch.tensor(x.real), n),
        atol=1e-13,
    )
    assert_allclose(
        reference(x, n, "float64"), torch.fft.irfftn(torch.tensor(x), n, norm="forward"), atol=1e-13
    )


def test_an_empty_axis_is_padded_with_zeros():
    assert_allclose(reference(np.zeros((2, 0)), (4,), "complex128"), np.zeros((2, 3)))


@pytest.mark.parametrize("n", [1, 64, 65, 67, 2 * 131, 67 * 67, 8192, 14000])
def test_the_kernels_transform_at_every_kind_of_length(n):
    x = signal(2, n)
    assert_allclose(transform(x, -1), torch.fft.fft(torch.tensor(x)), atol=1e-11)
    assert transform(x.astype(np.complex64), 1).dtype == np.complex64


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.fft.fft(x, dim=1, norm="ortho").movedim(1, -1),
        lambda x: torch.fft.ifft2(x),
        lambda x: torch.fft.rfft(x.real, 9),
        lambda x: torch.fft.irfft(x, 11),
        lambda x: torch.fft.irfft2(x),
    ],
)
def test_translated_calls_give_pytorchs_result(call):
    x = torch.tensor(signal(2, 3, 4, 6))
    with Translated(CALLS) as seen:
        expected = call(x)
    ((_, inputs, params),) = seen.calls
    assert inputs["x"].ndim == params["rank"] + 1
    assert_allclose(reference(inputs["x"], **params).reshape(expected.shape), expected, atol=1e-13)
