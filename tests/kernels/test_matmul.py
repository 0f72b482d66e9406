import numpy as np
import pytest
import torch

from opcase_kernels.matmul.op import matmul
from opcase_kernels.matmul.torch_calls import CALLS
from seeded import normal

aten = torch.ops.aten


def draw(*shape):
    return torch.from_numpy(normal(*shape))


@pytest.mark.parametrize("is_trans_a", [False, True])
@pytest.mark.parametrize("is_trans_b", [False, True])
def test_reference_is_einsum_over_broadcast_batches(is_trans_a, is_trans_b):
    a, b, c = draw(3, 1, 5, 11), draw(2, 11, 7), draw(3, 2, 5, 7)
    stored = (a.mT if is_trans_a else a, b.mT if is_trans_b else b, c)
    d = matmul(
        *(x.numpy() for x in stored),
        is_trans_a=is_trans_a,
        is_trans_b=is_trans_b,
        alpha=1.5,
        beta=-2,
    )
    np.testing.assert_allclose(d, 1.5 * torch.einsum("...mk,...kn", a, b) - 2 * c, atol=1e-13)


def test_c_is_not_read_when_beta_is_zero():
    a, b, c = draw(5, 11), draw(11, 7), torch.full((5, 7), torch.nan, dtype=torch.float64)
    d = matmul(a.numpy(), b.numpy(), c.numpy(), beta=0)
    np.testing.assert_allclose(d, torch.addmm(c, a, b, beta=0), atol=1e-13, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "shapes", "keywords"),
    [
        ("mm", [(5, 11), (11, 7)], {}),
        ("bmm", [(2, 5, 11), (2, 11, 7)], {}),
        ("mv", [(5, 11), (11,)], {}),
        ("dot", [(11,), (11,)], {}),
        ("addmm", [(7,), (5, 11), (11, 7)], {}),
        ("addmv", [(5,), (5, 11), (11,)], {"alpha": 2}),
        ("baddbmm", [(5, 1), (2, 5, 11), (2, 11, 7)], {"alpha": 0.5, "beta": 3}),
    ],
)
def test_a_recorded_call_gives_what_pytorch_gave(name, shapes, keywords):
    results = []

    def record(op, inputs, params=None):
        a, b, c = (inputs[key].numpy() if key in inputs else None for key in "abc")
        params = dict(params or {})
        assert (op, params.pop("use_beta", False)) == ("matmul", c is not None)
        results.append(matmul(a, b, c, **params))
        assert c is None or c.shape == results[-1].shape

    tensors = [draw(*shape) for shape in shapes]
    CALLS[name](record, *tensors, **keywords)
    (d,) = results
    expected = getattr(aten, name)(*tensors, **keywords)
    np.testing.assert_allclose(d.ravel(), expected.ravel(), atol=1e-13)
