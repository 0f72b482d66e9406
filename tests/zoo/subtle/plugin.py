"""Faults of about the size of 16-bit rounding, applied mechanically across ops.

Each op has one float32 formula, which takes a `Recipe` for the steps that can go wrong. The plain
recipe is the backend `subtle_sound`, and each fault is a backend with one step changed. Every one
has a twin, `<backend>_once`, that declares rounding="once".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import opcase

DTYPES = ("float32", "float16", "bfloat16")
TILE = 32
# A fault that shows only past the sizes that a quick test would try.
MANY = 1000
NARROWER = {
    "float32": np.float16,
    "float16": ml_dtypes.bfloat16,
    "bfloat16": ml_dtypes.float8_e4m3fn,
}


def rounded(x, dtype):
    return x.astype(dtype).astype(np.float32)


def truncated(y, dtype):
    nearest = y.astype(dtype)
    went_up = np.abs(nearest.astype(np.float32)) > np.abs(y)
    return (nearest.view(np.uint16) - went_up.astype(np.uint16)).view(dtype)


def biased(y, dtype):
    sizes = np.abs(y[np.isfinite(y)])
    return (y + np.float32(0.003) * (np.median(sizes) if sizes.size else 0)).astype(dtype)


def scaled(factor):
    return lambda y, dtype: (y * np.float32(factor)).astype(dtype)


def fast_exp(x):
    """2 to a power, with a straight line between whole powers."""
    power = np.maximum(x * np.float32(math.log2(math.e)), -150)
    return (1 + power - np.floor(power)) * np.exp2(np.floor(power))


@dataclass(frozen=True)
class Recipe:
    """How a kernel does each step. The defaults are right."""

    finish: Callable = lambda y, dtype: y.astype(dtype)
    exp: Callable = np.exp
    root: Callable = lambda variance, eps: np.sqrt(variance + eps)
    count: Callable = lambda n: n
    score_scale: float = 1.0
    gelu: str = ""
    narrow_total: bool = False
    narrow_intermediate: bool = False
    drops_last: bool = False

    def kept(self, terms):
        return terms - (self.drops_last and terms > MANY)

    def running(self, total, dtype):
        """What an accumulator holds after a tile."""
        if not self.narrow_total:
            return total
        return rounded(total, np.float16 if dtype == np.float32 else dtype)

    def stored(self, x, dtype):
        """What an intermediate holds."""
        return rounded(x, NARROWER[dtype.name]) if self.narrow_intermediate else x

    def total(self, x, dtype):
        """The sum of the last axis, with a running total for each lane."""
        x = x[..., : self.kept(x.shape[-1])]
        if not self.narrow_total:
            return x.sum(-1, keepdims=True)
        lanes = np.zeros((*x.shape[:-1], TILE), np.float32)
        for start in range(0, x.shape[-1], TILE):
            tile = x[..., start : start + TILE]
            lanes[..., : tile.shape[-1]] += tile
            lanes = self.running(lanes, dtype)
        return lanes.sum(-1, keepdims=True)

    def product(self, a, b, dtype):
        """a @ b, with a running total over tiles."""
        a, b = a[..., : self.kept(a.shape[-1])], b[..., : self.kept(a.shape[-1]), :]
        if not self.narrow_total:
            return a @ b
        total = a[..., :0] @ b[..., :0, :]
        for start in range(0, a.shape[-1], TILE):
            tile = a[..., start : start + TILE] @ b[..., start : start + TILE, :]
            total = self.running(total + tile, dtype)
        return total


def softmax(how, dtype, x, **_):
    weights = how.stored(how.exp(x - x.max(-1, keepdims=True, initial=-np.inf)), dtype)
    return weights / how.total(weights, dtype)


def rms_norm(how, dtype, x, weight, *, eps, **_):
    variance = how.total(x * x, dtype) / np.float32(how.count(x.shape[-1]))
    y = how.stored(x / how.root(variance, np.float32(eps)), dtype)
    return y if weight is None else y * weight


def layer_norm(how, dtype, x, weight, bias, *, eps, **_):
    y = rms_norm(how, dtype, x - how.total(x, dtype) / x.shape[-1], weight, eps=eps)
    return y if bias is None else y + bias


def gelu(how, dtype, x, *, approximate, **_):
    form = how.gelu or approximate
    if form == "sigmoid":
        return x / (1 + np.exp(np.float32(-1.702) * x))
    if form == "tanh":
        step = np.tanh(np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x))
    else:
        step = np.vectorize(math.erf, [np.float32])(x / np.float32(math.sqrt(2)))
    return x / 2 * (1 + step)


def matmul(how, dtype, a, b, c, *, is_trans_a, is_trans_b, **_):
    a, b = a.swapaxes(-1, -2) if is_trans_a else a, b.swapaxes(-1, -2) if is_trans_b else b
    return how.product(how.stored(a, dtype), b, dtype)


def attention(how, dtype, q, k, v, mask, kv_lengths, *, is_causal, scale, **_):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scale = (q.shape[-1] ** -0.5 if scale is None else scale) * how.score_scale
    scores = q @ k.swapaxes(2, 3) * np.float32(scale)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    weights = how.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    total = weights[..., : how.kept(k.shape[2])].sum(-1, keepdims=True)
    return how.product(how.stored(weights, dtype), v, dtype) / total


def cumsum(how, dtype, x, **_):
    y, carry = np.empty_like(x), np.zeros_like(x[..., :1])
    for start in range(0, x.shape[-1], TILE):
        y[..., start : start + TILE] = tile = carry + x[..., start : start + TILE].cumsum(-1)
        carry = how.running(tile[..., -1:], dtype)
    return y


# Each formula, and the part of its op that it covers.
FORMULAS = {
    softmax: {},
    rms_norm: {},
    layer_norm: {},
    gelu: {"params": {"approximate": ["none", "tanh"]}},
    matmul: {"params": {"is_trans_a": [False, True], "is_trans_b": [False, True]}},
    attention: {"where": "not mask.present and not kv_lengths.present"},
    cumsum: {},
}
EVERY = tuple(FORMULAS)
NORMS = (rms_norm, layer_norm)
FAULTS = {
    "truncates": (Recipe(finish=truncated), EVERY),
    "half_percent_large": (Recipe(finish=scaled(1.005)), EVERY),
    "one_percent_small": (Recipe(finish=scaled(0.99)), EVERY),
    "two_percent_large": (Recipe(finish=scaled(1.02)), EVERY),
    "biased": (Recipe(finish=biased), EVERY),
    "narrow_accumulator": (Recipe(narrow_total=True), (softmax, *NORMS, matmul, attention, cumsum)),
    "eps_too_large": (Recipe(root=lambda variance, eps: np.sqrt(variance + 10 * eps)), NORMS),
    "eps_too_small": (Recipe(root=lambda variance, eps: np.sqrt(variance + eps / 10)), NORMS),
    "eps_outside_root": (Recipe(root=lambda variance, eps: np.sqrt(variance) + eps), NORMS),
    "n_less_one": (Recipe(count=lambda n: max(n - 1, 1)), NORMS),
    "tanh_for_erf": (Recipe(gelu="tanh"), (gelu,)),
    "sigmoid_for_erf": (Recipe(gelu="sigmoid"), (gelu,)),
    "last_term_dropped": (Recipe(drops_last=True), (softmax, matmul, attention)),
    "wrong_score_scale": (Recipe(score_scale=1.03), (attention,)),
    "narrower_intermediate": (
        Recipe(narrow_intermediate=True),
        (softmax, *NORMS, matmul, attention),
    ),
    "linear_exp": (Recipe(exp=fast_exp), (softmax, attention)),
}


def register(formula, backend, how, dtypes, **declared):
    def kernel(*inputs, **params):
        dtype = inputs[0].dtype
        wide = [x if x is None else x.astype(np.float32, order="C") for x in inputs]
        with np.errstate(all="ignore"):
            return how.finish(np.asarray(formula(how, dtype, *wide, **params)), dtype)

    opcase.kernel(formula.__name__, backend, dtypes=dtypes, **FORMULAS[formula], **declared)(kernel)


# Every faulty kernel, as (dtype, op, backend).
PLANTED = []
for fault, (recipe, formulas) in {"sound": (Recipe(), EVERY), **FAULTS}.items():
    types = DTYPES[1:] if fault == "truncates" else DTYPES
    for each in formulas:
        register(each, f"subtle_{fault}", recipe, types)
        register(each, f"subtle_{fault}_once", recipe, types, rounding="once")
        if fault in FAULTS:
            PLANTED += [(dtype, each.__name__, f"subtle_{fault}") for dtype in types]
