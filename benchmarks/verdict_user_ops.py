"""Twenty ops that are not bundled, declared as a user would, with PyTorch's own as their kernels.

No op has a hook about accuracy, and no kernel declares anything but its dtype.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

import opcase

DTYPES = ("float32", "float16", "bfloat16")
# The ops on which the verdict's rules were worked out, and those that were kept aside.
TUNED, HELD_OUT = [], []


def declare(half, inputs, outputs, kernel, **keywords):
    def decorate(reference):
        opcase.op(inputs=inputs, outputs=outputs, dtypes={"F": DTYPES}, **keywords)(reference)
        half.append(reference.__name__)
        for dtype in DTYPES:
            opcase.kernel(reference.__name__, f"aten_{dtype}", framework="torch", dtypes=[dtype])(
                kernel
            )
        return reference

    return decorate


def gradient_of(function):
    def kernel(x, dy):
        leaf = x.detach().clone().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(function(leaf), leaf, dy.contiguous())[0]

    return kernel


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


X, Y = {"x": "F[m, n]"}, {"y": "F[m, n]"}
PAIR, ROWS = {"x": "F[m, n]", "t": "F[m, n]"}, {"y": "F[m]"}
BACKWARD = {"x": "F[m, n]", "dy": "F[m, n]"}, {"dx": "F[m, n]"}
WIDE = {"x": lambda rng, shape: rng.normal(0, 2, shape)}
SOME = ["m >= 1 and n >= 1"]


@declare(TUNED, *BACKWARD, gradient_of(torch.tanh), data=WIDE)
def tanh_gradient(x, dy):
    return dy * (1 - np.tanh(x) ** 2)


@declare(HELD_OUT, *BACKWARD, gradient_of(torch.sigmoid), data=WIDE)
def sigmoid_gradient(x, dy):
    y = sigmoid(x)
    return dy * y * (1 - y)


@declare(TUNED, *BACKWARD, gradient_of(F.gelu), data=WIDE)
def gelu_gradient(x, dy):
    erf = np.vectorize(math.erf, [x.dtype])(x / math.sqrt(2))
    return dy * ((1 + erf) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


@declare(HELD_OUT, *BACKWARD, gradient_of(F.silu), data=WIDE)
def silu_gradient(x, dy):
    return dy * sigmoid(x) * (1 + x * (1 - sigmoid(x)))


@declare(TUNED, X, Y, lambda x: F.log_softmax(x, -1), data=WIDE, where=SOME)
def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@declare(HELD_OUT, *BACKWARD, gradient_of(lambda x: F.log_softmax(x, -1)), data=WIDE, where=SOME)
def log_softmax_gradient(x, dy):
    return dy - np.exp(log_softmax(x)) * dy.sum(-1, keepdims=True)


@declare(TUNED, X, Y, lambda x: F.softplus(x))
def softplus(x):
    return np.logaddexp(0, x)


@declare(HELD_OUT, X, Y, lambda x: F.mish(x))
def mish(x):
    return x * np.tanh(softplus(x))


@declare(TUNED, X, ROWS, lambda x: torch.logsumexp(x, -1), where=SOME)
def logsumexp(x):
    peak = x.max(-1)
    return peak + np.log(np.exp(x - peak[:, None]).sum(-1))


@declare(HELD_OUT, X, ROWS, lambda x: torch.std(x, -1), where=["m >= 1 and n >= 2"])
def deviation(x):
    return x.std(-1, ddof=1)


@declare(TUNED, X, Y, lambda x: F.normalize(x, dim=-1, eps=1e-4), where=SOME)
def l2_normalize(x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-4)


@declare(HELD_OUT, PAIR, ROWS, lambda x, t: F.cosine_similarity(x, t, eps=1e-4), where=SOME)
def cosine_similarity(x, t):
    return (l2_normalize(x) * l2_normalize(t)).sum(-1)


@declare(TUNED, PAIR, {"y": "F[]"}, lambda x, t: F.huber_loss(x, t), where=SOME)
def huber_loss(x, t):
    gap = np.abs(x - t)
    return np.where(gap < 1, gap * gap / 2, gap - 0.5).mean()


@declare(
    HELD_OUT,
    PAIR,
    Y,
    lambda x, t: F.kl_div(x, t, reduction="none"),
    data={"t": lambda rng, shape: rng.uniform(0.01, 1, shape)},
)
def kl_divergence(x, t):
    return t * (np.log(t) - x)


def lstm_kernel(gates, c):
    i, f, g, o = gates.unbind(1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


@declare(
    TUNED, {"gates": "F[m, 4, n]", "c": "F[m, n]"}, {"h": "F[m, n]", "c2": "F[m, n]"}, lstm_kernel
)
def lstm_cell(gates, c):
    i, f, g, o = gates.swapaxes(0, 1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


@declare(
    HELD_OUT,
    {"x": "F[m, k]", "w": "F[n, k]", "b": "F[n]"},
    Y,
    lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"),
)
def linear_gelu(x, w, b):
    z = x @ w.T + b
    return z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))


def resized(x, axis, length):
    source = np.maximum((np.arange(length) + 0.5) * x.shape[axis] / length - 0.5, 0)
    low = source.astype(int)
    high = np.minimum(low + 1, x.shape[axis] - 1)
    share = (source - low).reshape(-1, *[1] * (-1 - axis))
    return x.take(low, axis) * (1 - share) + x.take(high, axis) * share


@declare(
    TUNED,
    {"x": "F[c, h, w]"},
    {"y": "F[c, p, q]"},
    lambda x, *, spec: F.interpolate(x[None], spec["y"].shape[1:], mode="bilinear")[0],
    where=["c >= 1 and h >= 1 and w >= 1 and p >= 1 and q >= 1"],
)
def bilinear_resize(x, *, spec):
    _, rows, columns = spec["y"].shape
    return resized(resized(x, -2, rows), -1, columns)


@declare(
    HELD_OUT,
    {"x": "F[c, w]"},
    {"y": "F[c, q]"},
    lambda x, *, spec: F.interpolate(
        x[None], spec["y"].shape[1], mode="linear", align_corners=True
    )[0],
    where=["c >= 1 and w >= 1 and q >= 1"],
)
def linear_resize(x, *, spec):
    source = np.linspace(0, x.shape[1] - 1, spec["y"].shape[1])
    low = np.floor(source).astype(int)
    high = np.minimum(low + 1, x.shape[1] - 1)
    return x[:, low] + (x[:, high] - x[:, low]) * (source - low)


@declare(
    TUNED,
    {"x": "F[b, 2 * c, n]", "w": "F[2 * c]", "bias": "F[2 * c]"},
    {"y": "F[b, 2 * c, n]"},
    lambda x, w, bias: F.group_norm(x.contiguous(), 2, w.contiguous(), bias.contiguous()),
    where=["b >= 1 and c >= 1 and n >= 2"],
)
def group_norm(x, w, bias):
    groups = x.reshape(len(x), 2, -1)
    centred = groups - groups.mean(-1, keepdims=True)
    unit = centred / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    return unit.reshape(x.shape) * w[:, None] + bias[:, None]


@declare(
    HELD_OUT,
    {"x": "F[c, 3 * h, 3 * w]"},
    {"y": "F[c, h, w]"},
    lambda x: F.avg_pool2d(x, 3),
    where=["c >= 1 and h >= 1 and w >= 1"],
)
def average_pool(x):
    channels, rows, columns = x.shape
    return x.reshape(channels, rows // 3, 3, columns // 3, 3).mean((2, 4))
