"""The backward pass of a per-token cross entropy scales every row by the first token's upstream
gradient. Where the upstream gradients differ, as under a loss mask, the other rows are wrong.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/NVIDIA/TransformerEngine/pull/2139"


def reference(logits, target, grad_loss):
    """The gradient of the logits."""
    if logits.ndim != 2 or not logits.numel() or not logits.isfinite().all():
        raise ValueError("logits is a finite [tokens, vocabulary] matrix")
    if not target.shape == grad_loss.shape == logits.shape[:1]:
        raise ValueError("each token has a target and an upstream gradient")
    if target.min() < 0 or target.max() >= logits.shape[1]:
        raise ValueError("a target is out of range")
    hot = F.one_hot(target.long(), logits.shape[1]).to(logits.dtype)
    return ((logits.softmax(-1) - hot) * grad_loss[:, None]).to(logits.dtype)


def _backward(logits, target, grad_loss, grad_stride):
    rows = torch.arange(len(logits))
    grad = (logits.float() - logits.float().amax(1, keepdim=True)).exp()
    grad /= grad.sum(1, keepdim=True)
    grad[rows, target.long()] -= 1
    return (grad * grad_loss[rows * grad_stride].float()[:, None]).to(logits.dtype)


def wrong(logits, target, grad_loss):
    return _backward(logits, target, grad_loss, grad_stride=0)


def right(logits, target, grad_loss):
    return _backward(logits, target, grad_loss, grad_stride=1)


def example():
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(16, 128, generator=rng)
    return logits, torch.randint(128, (16,), generator=rng), torch.ones(16)


def trigger():
    logits, target, grad_loss = example()
    grad_loss[:4] = 0
    return logits, target, grad_loss
