import numpy as np
import pytest
import torch
from torch.nn import functional

from opcase_kernels.normalization import op
from opcase_kernels.normalization.torch_calls import CALLS
from seeded import normal


def close(got, expected):
    np.testing.assert_allclose(got, expected.detach(), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("name", "present"),
    [
        ("layer_norm", (True, True)),
        ("layer_norm", (False, True)),
        ("layer_norm", (False, False)),
        ("rms_norm", (True,)),
        ("rms_norm", (False,)),
    ],
)
@pytest.mark.parametrize("rows", [(), (2, 3)])
def test_references_match_torch(name, present, rows):
    x, dy = normal(2, *rows, 7)
    inputs = [x + 1, *(row if on else None for row, on in zip(normal(3, 7), present, strict=False))]
    leaves = [None if a is None else torch.tensor(a, requires_grad=True) for a in inputs]
    expected = getattr(functional, name)(leaves[0], [7], *leaves[1:], eps=0.1)
    expected.backward(torch.tensor(dy))
    close(getattr(op, name)(*inputs, eps=0.1), expected)
    gradients = getattr(op, f"{name}_backward")(*inputs, dy, eps=0.1)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        if leaf is None:
            assert gradient is None
        else:
            close(gradient, leaf.grad)


def replayed(call, *arguments, absent=()):
    """The reference's result for the one case that an aten call amounts to."""
    results = []

    def record(name, inputs, params=None):
        arrays = {key: tensor.numpy() for key, tensor in inputs.items()} | dict.fromkeys(absent)
        results.append(getattr(op, name)(**arrays, **params or {}))

    CALLS[call](record, *arguments)
    (result,) = results
    return result


def test_captured_layer_norm_merges_the_normalised_axes():
    x, dy = torch.tensor(normal(2, 2, 3, 4))
    weight, bias = torch.tensor(normal(2, 3, 4))
    forward = (x, [3, 4], weight, bias, 1e-5)
    y, mean, rstd = torch.ops.aten.native_layer_norm(*forward)
    close(replayed("native_layer_norm", *forward), y.flatten(-2))
    backward = (dy, x, [3, 4], mean, rstd, weight, bias, [True] * 3)
    expected = torch.ops.aten.native_layer_norm_backward(*backward)
    for got, wanted in zip(
        replayed("native_layer_norm_backward", *backward), expected, strict=True
    ):
        close(got, wanted.flatten(-2))


def test_captured_rms_norm_has_the_eps_that_torch_defaults_to():
    x = torch.tensor(normal(2, 5)) * 1e-8
    close(replayed("rms_norm", x, [5], absent=["weight"]), functional.rms_norm(x, [5]))
