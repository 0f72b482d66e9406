"""The rules of the verdict whose witnesses need PyTorch or JAX; see judge/test_witnesses.py."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import opcase
from opcase.judge import bound, checker, extremes, loans
from opcase.judge.measure import jumps, noise, own_runs, weak_steps
from opcase.judge.measure.sizes import Sizes
from opcase.pairs.example_variations import ExampleVariations

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.extras


def randn(*shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def cause(candidate, reference, *inputs, **options):
    try:
        opcase.assert_agrees(candidate, reference, *inputs, **options)
    except AssertionError as error:
        return error.cause
    return ""


def test_a_relu_after_a_split_product(monkeypatch):
    def reference(x, a, c, b):
        return torch.relu(x @ a + c) @ b

    def split(x, a, c, b, slope=1):
        return torch.relu(x[:, :32] @ a[:32] + x[:, 32:] @ a[32:] + c) @ b * slope

    shapes = (32, 64), (64, 128), (128,), (128, 16)
    calls = [[randn(*s, seed=10 * seed + at) for at, s in enumerate(shapes)] for seed in range(8)]
    for inputs in calls:
        opcase.assert_agrees(split, reference, *inputs, grad=True)
    assert cause(lambda *x: split(*x, 1.03), reference, *calls[0], grad=True) == "values"
    monkeypatch.setattr(jumps, "with_tipping_steps", lambda *arguments: {})
    assert any(cause(split, reference, *inputs, grad=True) == "values" for inputs in calls)


def in_float32(function):
    return lambda *inputs: function(*(x.float() for x in inputs)).to(inputs[0].dtype)


def test_eager_steps(monkeypatch):
    def slope(x):
        return 1 - x.tanh() * x.tanh()

    x = 2 * randn(2000)
    opcase.assert_agrees(slope, in_float32(slope), x)
    monkeypatch.setattr(noise, "is_rounded_step", lambda origin: False)
    assert cause(slope, in_float32(slope), x) == "values"


def test_a_decay_in_16_bits(monkeypatch):
    def scan(x, gate, held=torch.float32):
        state, states = 0, []
        for value, decay in zip(x.float(), (-gate.float().exp()).exp().to(held), strict=True):
            states.append(state := decay * state + value)
        return torch.stack(states).to(x.dtype)

    def rounds(x, gate):
        return scan(x, gate, torch.bfloat16)

    inputs = randn(96, 40), randn(96, 40, seed=1) - 6
    with pytest.raises(AssertionError, match=r'computes in float32.*declare rounding="stepwise"'):
        opcase.assert_agrees(rounds, scan, *inputs)
    assert cause(rounds, scan, *inputs, rounding="stepwise", unsupported=["fresh-data"]) == ""
    monkeypatch.setattr(own_runs, "computes_wide", lambda oracle: False)
    assert cause(rounds, scan, *inputs, unsupported=["fresh-data"]) == ""


def test_weights_that_are_transformed(monkeypatch):
    """As Winograd's are. Here the product is taken by sums and differences of two halves."""
    layer = torch.nn.Linear(128, 64, bias=False, dtype=torch.bfloat16)
    layer.weight.data = randn(64, 128, seed=1)

    def transformed(x):
        (a, b), (v, w) = x.float().chunk(2, 1), layer.weight.float().chunk(2, 1)
        mixed = (v + 3 * w).bfloat16().float()
        return (a @ mixed.T + (b - 3 * a) @ w.T).bfloat16()

    assert cause(transformed, layer, randn(64, 128)) == ""
    monkeypatch.setattr(ExampleVariations, "movable_weights", lambda self: [])
    assert cause(transformed, layer, randn(64, 128)) == "drift"


def test_subnormal_steps(monkeypatch):
    def product(x, w):
        return x * w * 4000

    inputs = [(randn(2000, seed=seed) / 1000).half() for seed in (0, 1)]
    opcase.assert_agrees(product, in_float32(product), *inputs, rounding="stepwise")
    monkeypatch.setattr(noise, "_underflows", lambda grid: False)
    assert cause(product, in_float32(product), *inputs, rounding="stepwise") == "values"


def test_a_scatter_rounds_only_what_it_touches():
    def rows_by_turns(x):
        total = torch.zeros_like(x)
        for row in torch.arange(len(x))[:, None]:
            total.index_add_(0, row, x[row] * 1.1)
        return total

    x, errors = randn(200, 64), 1 + randn(200, 64, seed=1).float() / 100
    opcase.assert_agrees(lambda x: x * 1.1, in_float32(rows_by_turns), x)
    assert cause(lambda x: (x * 1.1 * errors).to(x.dtype), in_float32(rows_by_turns), x) == "values"


def test_the_references_own_accumulator(monkeypatch):
    def norm(x, weight, bias):
        return torch.nn.functional.layer_norm(x, (24,), weight, bias)

    inputs = randn(8000, 24), randn(24, seed=1), randn(24, seed=2)
    opcase.assert_agrees(norm, norm, *inputs, grad=True)
    monkeypatch.setattr(own_runs, "own_errors", lambda *arguments: None)
    assert cause(norm, norm, *inputs, grad=True) == "values"


def test_a_wide_result_of_narrow_steps(monkeypatch):
    def reference(x):
        return (x.sigmoid() + 1).float().prod()

    def other_steps(x):
        return ((x / 2).tanh() / 2 + 1.5).float().prod()

    def failures():
        return sum(bool(cause(other_steps, reference, randn(40, seed=seed))) for seed in range(12))

    assert failures() == 0
    assert cause(lambda x: reference(x) * 1.2, reference, randn(40)) == "values"
    monkeypatch.setattr(own_runs, "narrow_steps", lambda oracle: {})
    assert failures() > 0


def test_zeros_for_a_norm_that_overflows(monkeypatch):
    def norm(x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)

    one_large_row = randn(512, 64).half()
    one_large_row[7] *= 300
    assert cause(norm, norm, one_large_row, unsupported=["fresh-data"]) == "values"
    for x in ((300 * randn(8, 64)).half(), 1e20 * randn(8, 64).float()):
        opcase.assert_agrees(lambda x: norm(x.double()).to(x.dtype), norm, x)
        assert cause(torch.zeros_like, norm, x, unsupported=["fresh-data"]) == "values"
    monkeypatch.setattr(own_runs, "overflows", lambda *arguments: False)
    assert not cause(torch.zeros_like, norm, x, unsupported=["fresh-data"])


def test_ties_in_top_k(monkeypatch):
    def shuffled(x, payload, last=3):
        order = torch.randperm(x.shape[1], generator=torch.Generator().manual_seed(1))
        chosen = order[x[:, order].sort(descending=True, stable=True)[1][:, [0, 1, 2, last]]]
        return chosen.int(), payload.gather(1, chosen)

    def reference(x, payload, **options):
        chosen = x.topk(4, **options)[1]
        return chosen.int(), payload.gather(1, chosen)

    def stable(x, payload):
        chosen = x.argsort(descending=True, stable=True)[:, :4]
        return chosen.int(), payload.gather(1, chosen)

    inputs = (4 * randn(64, 64)).round(), randn(64, 64, seed=1)
    opcase.assert_agrees(shuffled, reference, *inputs)
    assert cause(lambda *x: shuffled(*x, last=4), reference, *inputs) == "values"
    assert cause(lambda *x: shuffled(*x, last=2), reference, *inputs) == "values"
    assert cause(lambda *x: (shuffled(*x)[0], stable(*x)[1]), reference, *inputs) == "values"
    assert cause(shuffled, stable, *inputs) == "values"

    def backwards(*x):
        return tuple(y.flip(1) for y in shuffled(*x))

    assert cause(backwards, reference, *inputs) == "values"
    opcase.assert_agrees(backwards, lambda *x: reference(*x, sorted=False), *inputs)
    monkeypatch.setattr(checker, "with_other_ties", lambda *arguments: ())
    assert cause(shuffled, reference, *inputs) == "values"


@pytest.mark.parametrize(
    "top",
    [
        lambda x, **kind: np.argsort(-x, **kind)[:, :3],
        lambda x, **kind: x.argsort(**kind)[:, ::-1][:, :3],
        lambda x, **kind: np.argsort(x, **kind)[:, -3:],
    ],
)
def test_ties_in_numpys_sorts(top):
    x = np.random.default_rng(0).integers(0, 9, (30, 40)).astype(np.float32)
    order = np.random.default_rng(1).permutation(40)

    def shuffled(x):
        return order[top(x[:, order], kind="stable")]

    opcase.assert_agrees(shuffled, lambda x: top(x), x)
    assert cause(shuffled, lambda x: top(x, kind="stable"), x) == "values"
    assert cause(lambda x: shuffled(x)[:, [0, 0, 1]], lambda x: top(x), x) == "values"


def test_xlas_lgamma(monkeypatch):
    import jax

    def failures():
        kernel, reference = jax.jit(jax.lax.lgamma), np.vectorize(math.lgamma)
        points = np.linspace(1.3, 1.6, 24, dtype=np.float32)[:, None]
        return sum(bool(cause(kernel, lambda x: reference(x).astype(x.dtype), x)) for x in points)

    assert failures() == 0
    monkeypatch.setattr(bound, "_CHANCES_IF_WIDE", bound._CHANCES)
    assert failures() > 0


def test_a_tanh_from_a_sigmoid(monkeypatch):
    inputs = lambda x: 2 * (2 * x).sigmoid() - 1, torch.tanh, randn(9, 40, dtype=torch.float32)
    assert not cause(*inputs)
    monkeypatch.setattr(extremes, "_NEGLIGIBLE", 0)
    assert cause(*inputs) == "values"


def test_an_overflow_that_the_reference_has_too():
    def plain(x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()

    def wide(x):
        return plain(x.float()).to(x.dtype)

    x = randn(9, 64, dtype=torch.half)
    assert not cause(plain, plain, x)
    assert cause(plain, wide, x) == "values"


def test_operands_that_float16_cannot_hold(monkeypatch):
    def reference(a, b):
        return torch.tanh((a.float() * a.float()) @ b.float() / 64).to(a.dtype)

    def on_tensor_cores(a, b):
        return torch.tanh((a * a).float() @ b.float() / 64).to(a.dtype)

    inputs = on_tensor_cores, reference, *(randn(32, 32, seed=n, dtype=torch.half) for n in (1, 2))
    assert not cause(*inputs)
    monkeypatch.setattr(extremes, "PRODUCTS", ())
    assert cause(*inputs) == "values"


def test_a_float16_sum_that_is_stored():
    def stored(x):
        return x.abs().sum() / x.numel()

    inputs = stored, lambda x: x.abs().mean(), randn(300, dtype=torch.half)
    assert not cause(*inputs)
    with pytest.raises(AssertionError, match="x times 1024"):
        opcase.assert_agrees(*inputs, thorough=True, unsupported=["sizes"])


def test_scores_that_are_computed_twice(monkeypatch):
    def reference(q, k, v):
        return (q @ k.mT / 32**0.5).softmax(-1) @ v

    flash = torch.nn.functional.scaled_dot_product_attention
    inputs = flash, reference, *(randn(2, 2, 19, 32, seed=n).float() for n in range(3))
    assert not cause(*inputs, grad=True)
    monkeypatch.setattr(weak_steps, "_USUAL_SCORE", math.inf)
    assert cause(*inputs, grad=True) == "values"


def causal_scores(q, k):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(hidden, -math.inf)


def causal_attention(q, k, v):
    return causal_scores(q, k).softmax(-1) @ v


class Flash(torch.autograd.Function):
    """All in float32, except that the backward pass reads the output as it was stored."""

    @staticmethod
    def forward(ctx, q, k, v):
        y = causal_attention(q.float(), k.float(), v.float()).to(q.dtype)
        ctx.save_for_backward(q, k, v, y)
        return y

    @staticmethod
    def backward(ctx, dy):
        q, k, v, y, dy = (each.float() for each in (*ctx.saved_tensors, dy))
        weights = causal_scores(q, k).softmax(-1)
        scores = weights * (dy @ v.mT - (dy * y).sum(-1, keepdim=True)) / q.shape[-1] ** 0.5
        return scores @ k, scores.mT @ q, weights.mT @ dy


def attention_spelt_out(q, k, v):
    scores = causal_scores(q, k)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def test_steep_first_rows(monkeypatch):
    inputs = Flash, attention_spelt_out, *(randn(128, 24, 128, seed=seed) for seed in (27, 28, 29))
    options = {"grad": True, "strides": False, "unsupported": ["fresh-data"]}
    assert not cause(*inputs, **options)
    monkeypatch.setattr(Sizes, "by_place", lambda self, deviations, across: deviations.min())
    assert cause(*inputs, **options) == "values"


def test_the_first_rows_of_a_causal_gradient(monkeypatch):
    def whole_runs():
        heads = []
        inputs = (randn(32, 256, 64, seed=seed) for seed in range(3))

        def reference(q, k, v):
            heads.append(len(q) * (q.dtype == torch.float64))
            return causal_attention(q, k, v)

        opcase.assert_agrees(Flash, reference, *inputs, grad=True, strides=False)
        return heads.count(32)

    assert whole_runs() == 2
    monkeypatch.setattr(loans, "_MAY_BE_STEEP", math.inf)
    assert whole_runs() > 2


def test_rows_that_cancel_do_not_excuse_the_others(monkeypatch):
    def centred(x):
        return 3 * x - 3 * x.mean(-1, keepdim=True)

    def scaled(x):
        return centred(x) * (1 + 2**-13)

    x = randn(8, 256, 256, dtype=torch.float32)
    x[-1] += 4096
    assert cause(centred, centred, x) == "" and cause(scaled, centred, x) == "values"
    monkeypatch.setattr(loans, "_ALIKE", math.inf)
    assert cause(scaled, centred, x) == ""


def test_a_place_does_not_excuse_a_few_small_values():
    def leaky(x):
        y = x.float().softmax(-1)
        y[1, 2, :8] = y[1, 2, :8].clamp(min=2e-4)
        return y.bfloat16()

    assert cause(leaky, lambda x: x.softmax(-1), 4 * randn(4, 32, 64)) == "values"


def test_float16_inside_a_mean():
    def mean(x, w):
        return (x @ w).mean(1).logsumexp(1)

    def wrong(x, w):
        return mean(x.half().float(), w)

    inputs = randn(8, 2400, 32, dtype=torch.float32).sigmoid(), randn(32, 10, seed=1).float() / 8
    assert cause(mean, mean, *inputs) == "" and cause(wrong, mean, *inputs) == "values"
    assert cause(wrong, mean, *inputs, unsupported=["low-bits"]) == ""


@pytest.mark.filterwarnings("ignore:opcase")
def test_a_threshold_that_masks_with_infinity(monkeypatch):
    def top_p(x, share=0.9):
        ordered, order = x.sort(descending=True, stable=True)
        chances = ordered.softmax(-1)
        is_dropped = chances.cumsum(-1) - chances >= share
        return x.masked_fill(is_dropped.scatter(1, order, is_dropped), -math.inf)

    calls = [randn(8, 50, seed=seed) * 2 for seed in range(3)]
    assert [cause(top_p, top_p, x) for x in calls] == [""] * 3
    assert cause(lambda x: top_p(x, 0.8), top_p, calls[0]) == "values"
    monkeypatch.setattr(jumps, "math", SimpleNamespace(inf=0.0))
    assert any(cause(top_p, top_p, x) for x in calls)


def test_a_scale_from_weights_alone(monkeypatch):
    """As weight normalisation has. It is rounded once, and so leans the same way in every call."""

    def causes():
        for seed in range(6):
            w = randn(64, seed=seed + 1)
            yield cause(
                lambda x, w=w: x * w.square().sum().rsqrt(),
                lambda x, w=w: (x.float() / w.float().norm()).to(x.dtype),
                randn(64, 64),
            )

    assert not any(causes())
    monkeypatch.setattr(ExampleVariations, "movable_weights", lambda self: [])
    assert "drift" in causes()


def test_a_filter_on_a_row_of_zeros(monkeypatch):
    def gates(x):
        kept = x.topk(3).indices
        return torch.zeros_like(x).scatter(1, kept, x.sigmoid().gather(1, kept))

    def from_the_middle(x):
        return gates(x.roll(7, 1)).roll(-7, 1)

    x = randn(16, 24, dtype=torch.float32)
    assert cause(from_the_middle, gates, x) == ""
    monkeypatch.setattr(extremes, "_hides_its_ties", lambda *_: False)
    assert cause(from_the_middle, gates, x) == "values"
