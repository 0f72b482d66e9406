import numpy as np
import pytest
import torch

import opcase
from opcase_kernels.scan import numpy_kernel
from opcase_kernels.scan.op import cumsum, logcumsumexp
from opcase_kernels.scan.torch_calls import CALLS

X = np.random.default_rng(0).normal(size=(3, 9, 4))


def spec_of(x, dtype="float64"):
    return dict.fromkeys("xy", opcase.TensorSpec(x.shape, dtype))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_references_agree_with_pytorch(dim):
    np.testing.assert_allclose(cumsum(X, spec=spec_of(X), dim=dim), torch.tensor(X).cumsum(dim))
    wide = np.where(X < -0.5, -np.inf, X * 1000)
    np.testing.assert_allclose(logcumsumexp(wide, dim=dim), torch.tensor(wide).logcumsumexp(dim))


@pytest.mark.parametrize(
    ("exclusive", "reverse", "expected"),
    [(True, False, [0, 1, 3]), (False, True, [7, 6, 4]), (True, True, [6, 4, 0])],
)
def test_cumsum_directions(exclusive, reverse, expected):
    x = np.array([1.0, 2, 4])
    assert cumsum(x, spec=spec_of(x), exclusive=exclusive, reverse=reverse).tolist() == expected


def test_cumsum_wraps_as_pytorch_does():
    x = np.full(5, 2**30)
    expected = torch.tensor(x).int().cumsum(0, dtype=torch.int32)
    assert cumsum(x, spec=spec_of(x, "int32")).tolist() == expected.tolist()


def test_numpy_logcumsumexp_does_not_stall_on_a_long_axis():
    count = 1 << 21
    y = numpy_kernel.logcumsumexp(np.ones(count, np.float32), dim=0)
    np.testing.assert_allclose(y, 1 + np.log(np.arange(1, count + 1)), rtol=2e-6)


def test_calls_are_recorded_unless_they_change_the_dtype():
    calls = []

    def record(op, inputs, params):
        calls.append((op, inputs["x"].shape, params))

    x = torch.ones(2, 3)
    CALLS["cumsum"](record, x, 1)
    CALLS["cumsum"](record, x.int(), 1)
    CALLS["cumsum"](record, x, 1, dtype=torch.float64)
    CALLS["logcumsumexp"](record, x[0, 0], -1)
    assert calls == [("cumsum", (2, 3), {"dim": 1}), ("logcumsumexp", (1,), {"dim": -1})]
