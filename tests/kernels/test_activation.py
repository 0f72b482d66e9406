import numpy as np
import pytest
import torch
from torch.nn import functional

from opcase_kernels.activation import numpy_kernel, op
from opcase_kernels.activation.torch_calls import CALLS

X = np.concatenate((np.linspace(-12, 12, 2401), [-1e4, 1e4]))


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_matches_torch(approximate):
    expected = functional.gelu(torch.tensor(X), approximate=approximate)
    close(op.gelu(X, approximate=approximate), expected)


def test_silu_and_swiglu_match_torch():
    up = np.cos(X)
    expected = functional.silu(torch.tensor(X)).numpy()
    with np.errstate(over="ignore"):
        close(op.silu(X), expected)
        close(op.swiglu(X, up), expected * up)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_numpy_gelu_is_accurate_on_both_sides_of_its_two_expansions(dtype):
    x = X.astype(dtype)
    exact = x * torch.special.ndtr(torch.tensor(x).double()).numpy()
    with np.errstate(all="ignore"):
        error = np.abs(numpy_kernel.gelu(x, approximate="none") - exact)
    assert (error <= 4 * np.finfo(dtype).eps * np.abs(x)).all()


def test_captured_calls_keep_the_approximation():
    x, seen = torch.ones(3), []

    def record(name, inputs, params=None, outputs=None):
        seen.append((name, inputs["x"] is x, params, outputs.get("y") is x))

    CALLS["gelu"](record, x, approximate="tanh")
    CALLS["silu_"](record, x)
    assert seen == [("gelu", True, {"approximate": "tanh"}, False), ("silu", True, None, True)]


def test_pytorchs_polynomial_for_erf_passes_in_the_far_tail(load):
    (case,) = load(
        """op_name: "gelu" input {
          id: "x" shape { dims: 2000 } random_data { lower_bound: -4 upper_bound: 4 } }"""
    )
    result = case.run("torch")
    assert result.status == "passed", result.message
