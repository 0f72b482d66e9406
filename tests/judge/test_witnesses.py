"""Each rule of the verdict, with a kernel that gets the wrong verdict without it.

The code names its witness beside each rule. A test here judges its kernel twice: as things are,
and with that one rule switched off. Those that need PyTorch are in tests/api/test_witnesses.py.
"""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import opcase
from judging import BFLOAT16, Trial, normal, uniform, wide
from opcase.arrays.disturbance import Notes
from opcase.judge import allowance, bound, overflow, recurrence, search
from opcase.judge.measure import coordinates, growth, jumps, noise, own_runs, samples, weak_steps

F32 = np.float32


@pytest.fixture
def needs(monkeypatch):
    """Asserts that a kernel passes, and fails once an attribute has been replaced."""

    def check(reference, inputs, kernel, without, dtype=None, **declared):
        result = Trial(reference, *inputs, dtype=dtype).result(kernel, **declared)
        assert result.status == "passed", result.message
        for patch in without if isinstance(without, list) else [without]:
            monkeypatch.setattr(*patch)
        cause = Trial(reference, *inputs, dtype=dtype).cause(kernel, **declared)
        assert cause in ("values", "drift")

    return check


def nothing(*arguments):
    return {}


def roundings_without(**fields):
    original = allowance.Allowance.roundings
    return (
        allowance.Allowance,
        "roundings",
        lambda self, level: original(self, level)._replace(**fields),
    )


def rounded(x, dtype=BFLOAT16):
    return F32(x.astype(dtype))


def in_order(x):
    return np.cumsum(x, -1, dtype=F32)[..., -1]


def test_every_witness_that_the_code_names_is_a_test():
    source = " ".join(path.read_text() for path in Path(opcase.__file__).parent.rglob("*.py"))
    lists = re.findall(r"[Ww]itness(?:es)?: ([^.\n]*)", source)
    named = {name for words in lists for name in re.findall(r"[a-z0-9]+(?:_[a-z0-9]+)+", words)}
    tests = Path(__file__).parent.parent.glob("*/test_witnesses.py")
    found = {name for path in tests for name in re.findall(r"def test_(\w+)", path.read_text())}
    assert len(named) > 25 and named <= found


def test_a_long_sum(needs):
    off = growth.Growth, "of_a_step", 1
    needs(lambda x: x.sum(1), [uniform((32, 1 << 16), 0, 1)], in_order, off)


def test_a_sum_over_two_axes(needs):
    def kernel(x):
        return in_order(x.reshape(len(x), -1))

    off = weak_steps.WeakSteps, "_follows", lambda self, kind: False
    needs(lambda x: x.sum(2).sum(1), [uniform((32, 256, 256), 0, 1)], kernel, off)


def test_a_fault_beside_a_long_sum(monkeypatch):
    """Every element depends on the norm, and few of its digits do."""

    def step(x, rate=1e-3):
        return x - rate * x / np.sqrt((x * x).sum())

    x = normal(1 << 16)
    assert Trial(lambda x: step(x), x).cause(lambda x: step(x) * F32(1 + 2**-17)) == "values"
    monkeypatch.setattr(Notes, "has_left_the_trace", True)
    assert Trial(lambda x: step(x), x).passes(lambda x: step(x) * F32(1 + 2**-17))


def test_a_sum_of_alike_terms(needs):
    off = growth, "alike_share", lambda oracle: 0
    needs(lambda x: x.sum(1), [np.full((2, 1 << 17), 0.1, F32)], in_order, off)


def test_a_hot_bin(needs):
    bins = np.where(np.arange(2_000_000) % 2, 0, np.arange(2_000_000) // 20).astype(np.int32)

    def scatter(x, bins):
        total = np.zeros(bins.max() + 1, x.dtype)
        np.add.at(total, bins, x)
        return total

    off = growth, "_most_repeated_index", lambda oracle: 0
    needs(lambda x, bins: np.bincount(bins, x), [uniform(2_000_000, 0, 1), bins], scatter, off)


def test_long_sums_that_cancel(needs):
    """No input moves their difference, as none moves attention's gradient for a single key."""

    def difference(x):
        return x.sum(1) - x[:, ::-1].sum(1)

    def kernel(x):
        return in_order(x) - in_order(x[:, ::-1])

    x = normal((16, 1 << 16))
    assert Trial(difference, x).cause(lambda x: x[:, 1:].sum(1) - x.sum(1)) == "values"
    needs(difference, [x], kernel, (growth.Growth, "of_a_step", 1))


def test_an_fft(needs):
    """The small end of a convolution gets the error of its typical values."""

    def by_fft(x, w):
        x, w = (np.fft.fft(each, 1024).astype(np.complex64) for each in (x, w))
        return np.fft.ifft(x * w).astype(np.complex64).real[:1023]

    bell = F32(np.hanning(512))
    inputs = normal(512) * bell, normal(512, seed=1) * bell
    off = [(allowance, "_WIDE_ROUNDINGS", 1e-9), (allowance.Sizes, "typical", 1e-30)]
    needs(lambda x, w: np.convolve(x, w), inputs, by_fft, off)


def test_flushing_to_zero(needs):
    def kernel(x):
        y = x * F32(1e-20)
        return np.where(np.abs(y) < 2.0**-126, 0, y)

    needs(lambda x: x * 1e-20, [normal(500) * F32(1e-18)], kernel, (allowance, "_FLUSHED", 1e-50))


def test_untraced_cancellation(needs):
    def shoulder(x):
        return 1 + np.tanh(np.asarray(x))

    off = own_runs, "own_errors", lambda *arguments: None
    needs(shoulder, [uniform(500, -6, -4)], shoulder, off)


def test_coordinates_in_float32(needs):
    def resize(x, dtype=np.float64, shift=0):
        source = np.arange(700, dtype=dtype) * dtype(999 / 700) + dtype(shift)
        low = source.astype(int)
        return x[low] * (1 - (source - low)) + x[low + 1] * (source - low)

    x = normal(1000)
    assert Trial(lambda x: resize(x), x).cause(lambda x: resize(x, shift=2e-3)) == "values"
    needs(lambda x: resize(x), [x], lambda x: resize(x, F32), (coordinates, "_SHARE_OF_EXTENT", 0))


def test_betas_as_floats(needs):
    def kernel(mean, g):
        return F32(0.9999) * mean + (1 - F32(0.9999)) * g

    inputs = normal(500) * F32(1e-5), normal(500, seed=1)
    off = noise, "_is_complement", lambda *arguments: False
    needs(lambda mean, g: 0.9999 * mean + (1 - 0.9999) * g, inputs, kernel, off)


def test_a_range_of_floats(judge, monkeypatch):
    @opcase.op(inputs={}, outputs={"y": "float32[400]"})
    def waves(*, rate: float = 7.3):
        return np.sin(np.arange(400) * rate)

    def kernel(*, rate):
        return np.sin(np.arange(400, dtype=F32) * F32(rate))

    assert judge('op_name: "waves"', kernel)
    monkeypatch.setattr(samples, "_params", lambda *arguments: None)
    assert judge('op_name: "waves" seed: 1', kernel).cause == "values"


def test_a_threshold_in_float32(needs):
    def kernel(x):
        return np.floor(np.exp(np.log(x) - np.log(F32(3))))

    x = F32(3 * np.arange(1, 50) * (1 - 2.0**-22))
    needs(lambda x: np.floor(x / 3), [x], kernel, (jumps, "on_near_inputs", nothing))


def test_an_overflow_in_float32(needs):
    def ratio(x):
        return np.exp(x) * np.exp(x) / np.exp(x)

    off = overflow.Overflow, "_as_in_float32", lambda self, single, got, *rest: got != got
    needs(ratio, [F32([1, 2, 60])], ratio, off)


def test_a_stable_softplus(needs):
    def textbook(x):
        return np.log1p(np.exp(x))

    x = F32([-3, 0.5, 4, 800])
    result = Trial(textbook, x).result(lambda x: np.logaddexp(0, x))
    assert "any finite value passes there" in result.warnings[0]
    assert Trial(lambda x: np.exp(x), x).cause(lambda x: np.exp(x.clip(max=80))) == "values"
    assert Trial(lambda x: np.log(x), x.clip(0)).cause(lambda x: np.log(x + 1e-30)) == "values"
    needs(textbook, [x], lambda x: np.logaddexp(0, x), (overflow, "_saturated", nothing))


def test_a_reference_that_casts_to_float32(needs):
    def centred(x):
        return x - x.mean(1, keepdims=True)

    x = normal((6, 200), np.float64)
    off = [(module, "loses_precision", lambda oracle: False) for module in (search, samples)]
    off.append((opcase.judge.doubts, "loses_precision", lambda oracle: False))
    needs(lambda x: centred(np.asarray(x, F32)), [x], centred, off)


def test_untraced_eager_steps(needs):
    def shifted(x):
        return np.asarray(x) + 64 - 64

    offset = np.float16(64)
    off = allowance, "float32_errors", nothing
    needs(shifted, [uniform(400, 1, 2, np.float16)], lambda x: x + offset - offset, off)


def test_a_prescaled_operand(needs):
    def kernel(x):
        return np.exp2(rounded(F32(x) * F32(math.log2(math.e))))

    x, off = uniform(2000, 8, 30, BFLOAT16), roundings_without(inputs=False)
    needs(lambda x: np.exp(x), [x], kernel, off, rounding="fused")


def test_partial_sums_in_16_bits(needs):
    def split(x):
        parts = rounded(F32(x).reshape(len(x), 2, -1).sum(-1))
        return rounded(rounded(parts.sum(-1)) * F32(0.7))

    off = allowance, "_LAST_ROUNDINGS", {"fused": 0, "stepwise": 0}
    x = uniform((4000, 64), 0, 1, BFLOAT16)
    needs(lambda x: x.sum(1) * 0.7, [x], split, off, rounding="fused")


def test_a_sum_in_stages(needs):
    def staged(x):
        for _ in range(4):
            x = rounded(F32(x).reshape(-1, 4, x.shape[1]).sum(1))
        return x[0]

    x = normal((256, 500), BFLOAT16)
    assert Trial(lambda x: x.sum(0), x).cause(lambda x: sum(x[1:], x[0])) == "values"
    needs(
        lambda x: x.sum(0),
        [x],
        staged,
        [(noise, "_OF_PARTIAL_SUMS", 0), roundings_without(inputs=False)],
    )


def test_one_rounded_row_sum(monkeypatch):
    def norm(x):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True))

    def eager(x):
        return x * rounded(1 / rounded(np.sqrt(rounded(np.mean(F32(x) ** 2)))))

    def failures():
        rows = (normal((1, 512), BFLOAT16, sigma=1 + seed / 600, seed=seed) for seed in range(90))
        return sum(not Trial(norm, x).passes(eager, rounding="fused") for x in rows)

    assert failures() == 0
    monkeypatch.setattr(bound, "_CHANCES", 0)
    assert failures() > 0


def test_a_float32_state(needs):
    def recurrent(k, v, decay):
        state = 0
        for key, value, kept in zip(k, v, decay, strict=True):
            state = state * kept + key[:, None] * value
        return state

    def chunked(k, v, decay):
        left = np.prod(F32(decay)) / np.cumprod(F32(decay))
        return rounded(F32(k) * left[:, None]).T @ F32(v)

    inputs = normal((24, 16), BFLOAT16), normal((24, 32), BFLOAT16, seed=1), uniform(24, 0.9, 1)
    stored = Trial(recurrent, *inputs, dtype=F32).result(lambda *x: rounded(chunked(*x)))
    assert "was it stored in 16 bits" in stored.message
    plain = Trial(lambda k, v: k[:, :1] + v * 1.3, *inputs[:2], dtype=F32)
    assert plain.cause(lambda k, v: F32(k[:, :1]) + rounded(F32(v) * F32(1.3))) == "values"
    needs(recurrent, inputs, chunked, roundings_without(products=frozenset()), dtype=F32)


def test_the_terms_of_a_loss_are_no_product():
    def entropy(x):
        return (np.exp(x - 1) * (x - 1)).sum(1)

    trial = Trial(entropy, normal((64, 32), BFLOAT16), dtype=F32)
    assert trial.passes(lambda x: entropy(F32(x)))
    assert trial.cause(lambda x: rounded(np.exp(F32(x) - 1) * (F32(x) - 1)).sum(1)) == "values"


def test_a_quantiser_by_reciprocal(needs):
    scale = F32(uniform(200, 1, 2, BFLOAT16))
    x = scale * F32(np.arange(200) % 100 + 0.5)
    off = noise.Tipping, "operand", lambda self, values, at, step: values
    needs(lambda x, s: np.rint(x / s), [x, scale], lambda x, s: np.rint(x * (1 / s)), off, np.int8)


def absorbing(x, w):
    one = np.ones((), x.dtype)
    return w * (one + x - one)


def test_a_sum_that_absorbs_a_term(needs):
    """Every term is just under half a unit, so every error is as large as one can be."""
    inputs = uniform(2000, 4.5e-4, 4.8e-4, np.float16), normal(2000, np.float16)
    needs(absorbing, inputs, absorbing, (own_runs, "run_rounded", lambda *a, **k: {}))


def test_a_saturating_function(needs):
    inputs = uniform(2000, 2.5e-4, 3.5e-4, np.float16), normal(2000, np.float16)
    needs(absorbing, inputs, absorbing, (recurrence, "_rounded_runs", lambda *arguments: [None]))


def test_a_scale_that_hides_in_rounding(monkeypatch):
    def attend(q, k, v, scale=0.25):
        weights = np.exp(q[:, :8] @ k[:, :8].T * scale + q[:, 8:] @ k[:, 8:].T / 4)
        return weights / weights.sum(1, keepdims=True) @ v

    def skewed(q, k, v):
        return attend(*map(wide, (q * np.repeat([1, 0.992], 8), k, v)), 0.252)

    inputs = [normal((64, 16), BFLOAT16, seed=seed) for seed in range(3)]
    trial = Trial(lambda q, k, v: attend(q, k, v), *inputs)
    assert trial.passes(lambda *x: attend(*map(wide, x)))
    result = trial.result(skewed)
    assert result.cause == "drift" and "comes back" in result.message
    monkeypatch.setattr(recurrence, "_LIMIT", 99)
    assert trial.passes(skewed)


def test_a_state_in_16_bits(monkeypatch):
    def total(x):
        return sum(x[1:], x[0])

    x = normal((200, 500), BFLOAT16)
    assert Trial(total, x).cause(total) == "values"
    monkeypatch.setattr(noise, "_MOST_ROUNDED_ADDITIONS", 1000)
    assert Trial(total, x).passes(total)
