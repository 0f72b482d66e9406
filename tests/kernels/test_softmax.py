import numpy as np
import pytest
import torch
from torch.nn import functional

import opcase
from opcase_kernels.softmax import op
from opcase_kernels.softmax.torch_calls import CALLS
from seeded import normal
from translated_calls import Translated

close = np.testing.assert_allclose


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_and_its_gradient_match_torch(axis):
    x, dy = normal(2, 3, 4, 5)
    x = x * 5 + 1000
    x[0, 0, 0] = -np.inf
    leaf = torch.tensor(x, requires_grad=True)
    expected = leaf.softmax(axis)
    expected.backward(torch.tensor(dy))
    y = op.softmax(x, axis=axis)
    close(y, expected.detach(), rtol=1e-13)
    close(op.softmax_backward(y, dy, axis=axis), leaf.grad, rtol=0, atol=1e-14)


def test_softmax_of_an_empty_axis_is_empty():
    assert op.softmax(np.zeros((3, 0))).shape == (3, 0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("target", [[0, 4, 2, 3], [2, 2, 2, 2]])
def test_cross_entropy_and_its_gradient_match_torch(reduction, weighted, smoothing, target):
    logits, target = normal(4, 5) * 3, np.array(target)
    weight = np.exp(normal(5)) if weighted else None
    dloss = normal(4) if reduction == "none" else np.array(0.7)
    params = {"reduction": reduction, "ignore_index": 2, "label_smoothing": smoothing}
    leaf = torch.tensor(logits, requires_grad=True)
    expected = functional.cross_entropy(
        leaf, torch.tensor(target), torch.tensor(weight) if weighted else None, **params
    )
    expected.backward(torch.tensor(dloss))
    close(op.cross_entropy(logits, target, weight, **params), expected.detach(), rtol=1e-13)
    gradient = op.cross_entropy_backward(logits, target, weight, dloss, **params)
    close(gradient, leaf.grad, rtol=0, atol=1e-14)


def test_a_target_that_is_no_class_is_refused():
    with pytest.raises(opcase.BadParam, match=r"target must be in \[0, 3\)"):
        op.cross_entropy(np.zeros((1, 3)), np.array([-1]), None)


def test_captured_softmax_calls_the_last_axis_minus_one():
    x = torch.tensor(normal(2, 3), requires_grad=True)
    with Translated(CALLS) as seen:
        x.softmax(1).sum().backward()
        x.softmax(0)
    assert [(name, params["axis"]) for name, _, params in seen.calls] == [
        ("softmax", -1),
        ("softmax_backward", -1),
        ("softmax", 0),
    ]


def test_captured_cross_entropy_replays_to_what_torch_computed():
    logits = torch.tensor(normal(3, 5), requires_grad=True)
    with Translated(CALLS) as seen:
        loss = functional.cross_entropy(logits, torch.tensor([1, 0, 4]), ignore_index=0)
        loss.backward()
    for (name, inputs, params), expected in zip(seen.calls, (loss, logits.grad), strict=True):
        close(getattr(op, name)(**inputs, weight=None, **params), expected.detach(), atol=1e-14)


def test_nll_loss_of_other_values_is_not_cross_entropy():
    with Translated(CALLS) as seen:
        functional.nll_loss(torch.tensor(normal(3, 5)), torch.tensor([1, 0, 4]))
    assert seen.calls == []


def test_a_plain_softmax_passes_the_bundled_cases_in_every_dtype(cli, write):
    source = """
        import numpy as np
        import opcase

        @opcase.kernel("softmax", backend="mine")
        def softmax(x):
            e = np.exp(x - x.max(-1, keepdims=True))
            total = e.sum(-1, keepdims=True, dtype=np.promote_types(x.dtype, "f4"))
            return e / total.astype(x.dtype)
    """
    write("mine.py", source)
    run = cli("run", "--plugin", "mine.py")
    assert run.code == 0, run.out
    assert len(run.passed) >= 50
    assert all(".axes" in name or ".refusals" in name for name in run.skipped)


def test_a_loss_near_zero_keeps_its_digits():
    close(op.cross_entropy(np.array([[0, -50.0]]), np.array([0]), None), np.exp(-50), rtol=1e-14)
