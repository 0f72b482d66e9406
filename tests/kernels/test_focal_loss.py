import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

import opcase
from opcase_kernels.focal_loss.op import focal_loss_sigmoid_backward as backward
from opcase_kernels.focal_loss.op import focal_loss_sigmoid_forward as forward


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
@pytest.mark.parametrize(
    ("target", "weight"), [([0, 3, 1, 2, 3], None), ([0, 2, 1, 2, 0], np.array([0.5, -2, 3]))]
)
def test_agrees_with_pytorch_and_its_autograd(gamma, target, weight):
    x, target = opcase.Rng("focal").uniform(-8, 8, (5, 3)), np.array(target)
    logits = torch.tensor(x, requires_grad=True)
    labels = one_hot(torch.tensor(target), 4)[:, :3].double()
    focus = torch.where(
        labels == 1, 0.25 * (-logits).sigmoid() ** gamma, 0.75 * logits.sigmoid() ** gamma
    )
    loss = focus * binary_cross_entropy_with_logits(logits, labels, reduction="none")
    if weight is not None:
        loss = loss * torch.tensor(weight[target, None])
    loss.sum().backward()
    assert_allclose(forward(x, target, weight, alpha=0.25, gamma=gamma), loss.detach(), 1e-10)
    assert_allclose(backward(x, target, weight, alpha=0.25, gamma=gamma), logits.grad, 1e-10)


def test_limits_of_confident_logits():
    x = np.array([[-1000, 1000], [1000, -1000], [-np.inf, np.inf]], np.float32)
    arguments, params = (x, np.zeros(3, int), None), {"alpha": 0.25, "gamma": 2.0}
    with np.errstate(all="ignore"):
        assert_allclose(forward(*arguments, **params), [[250, 750], [0, 0], [np.inf, np.inf]])
        assert_allclose(backward(*arguments, **params), [[-0.25, 0.75], [0, 0], [-0.25, 0.75]])
