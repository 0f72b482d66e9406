"""The backward pass of a fused linear cross entropy scales all gradients by one upstream value,
the first. With per-token losses that are weighted or masked, the gradients are wrong or zero.
"""

import torch

ADDRESS = "https://github.com/linkedin/Liger-Kernel/issues/968"


def reference(x, weight, target, grad_loss):
    """The gradients of x and weight. A target of -100 is ignored."""
    if x.ndim != 2 or weight.ndim != 2 or x.shape[1] != weight.shape[1] or not len(weight):
        raise ValueError("x is [tokens, hidden] and weight is [vocab, hidden]")
    if not target.shape == grad_loss.shape == x.shape[:1]:
        raise ValueError("target and grad_loss are [tokens]")
    live = target != -100
    if not ((target[live] >= 0) & (target[live] < len(weight))).all():
        raise ValueError("a target is a class or -100")
    hot = target.long()[:, None] == torch.arange(len(weight))
    grad = ((x @ weight.T).softmax(1) - hot.to(x.dtype)) * grad_loss[:, None].to(x.dtype)
    grad = torch.where(live[:, None], grad, 0)
    return grad @ weight, grad.T @ x


def _backward(x, weight, target, upstream):
    grad = (x.float() @ weight.float().T).softmax(1)
    rows = (target != -100).nonzero()[:, 0]
    grad[rows, target[rows].long()] -= 1
    grad = (grad * upstream.float()[:, None]).masked_fill((target == -100)[:, None], 0)
    return (grad @ weight.float()).to(x.dtype), (grad.T @ x.float()).to(weight.dtype)


def wrong(x, weight, target, grad_loss):
    return _backward(x, weight, target, grad_loss[:1])


def right(x, weight, target, grad_loss):
    return _backward(x, weight, target, grad_loss)


def example():
    rng = torch.Generator().manual_seed(0)
    x, weight = torch.randn(16, 32, generator=rng), torch.randn(50, 32, generator=rng) / 6
    return x, weight, torch.randint(50, (16,), generator=rng), torch.ones(16)


def trigger():
    x, weight, target, grad_loss = example()
    target[:3], grad_loss[:3] = -100, 0
    return x, weight, target, grad_loss
