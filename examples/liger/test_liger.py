"""Two of Liger-Kernel's Triton kernels against plain PyTorch, forward and backward."""

import pytest
import torch
from liger_kernel.transformers.functional import liger_cross_entropy, liger_rms_norm
from torch.nn import functional as F

from opcase import assert_agrees


def test_rms_norm(randn):
    def reference(x, weight, eps):
        return F.rms_norm(x, weight.shape, weight, eps)

    x, weight = randn(6, 40), randn(40)
    assert_agrees(liger_rms_norm, reference, x, weight, 1e-6, grad=True, clobbers=["dy"])


@pytest.mark.xfail(
    reason="0.8.7 has a wrong gradient where the logits' last stride is not 1",
    raises=AssertionError,
    strict=True,
)
def test_cross_entropy(randn):
    logits = randn(6, 40)
    labels = torch.randint(40, (6,), device=logits.device)
    assert_agrees(liger_cross_entropy, F.cross_entropy, logits, labels, grad=True, clobbers=[0])
