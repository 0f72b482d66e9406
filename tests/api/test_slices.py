"""A reference whose intermediates do not fit is run in slices, with the same verdicts."""

import subprocess
import sys

import numpy as np
import pytest

import opcase

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.extras


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def attention(q, k, v, reach=0):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + reach)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


def wide(function, **keywords):
    def kernel(*inputs):
        return function(*(x.float() for x in inputs), **keywords).to(inputs[0].dtype)

    return kernel


def verdict(*arguments, **options):
    try:
        return "", round(opcase.assert_agrees(*arguments, **options).margin, 1)
    except AssertionError as error:
        return error.cause, str(error).splitlines()[1].partition(":")[0]


@pytest.fixture
def budget(monkeypatch):
    """Lets no product of the reference take more than so many bytes."""

    def limit(size):
        monkeypatch.setattr("opcase.arrays.adapters.torch_mode.machine_memory", lambda: 4 * size)

    return limit


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("key_heads", [8, 4])
def test_the_verdicts_are_the_same_under_a_small_budget(budget, grad, key_heads):
    inputs = randn(2, 8, 96, 16), *(randn(2, key_heads, 96, 16, seed=seed) for seed in (1, 2))
    kernels, seen = (wide(attention), attention, wide(attention, reach=1)), set()

    def reference(q, k, v):
        result = attention(q, k, v)
        seen.add((q.dtype, *q.shape[:2]) if q.shape[2] == 96 else (None, 0, 0))
        return result

    whole = [verdict(kernel, reference, *inputs, grad=grad) for kernel in kernels]
    seen.clear()
    budget(2 * 96 * 96 * 8)
    sliced = [verdict(kernel, reference, *inputs, grad=grad) for kernel in kernels]
    assert [cause for cause, _ in sliced] == [cause for cause, _ in whole] == ["", "", "values"]
    assert sliced[2] == whole[2] and sliced[1][1] == pytest.approx(whole[1][1], rel=0.4)
    assert max(batch * heads for dtype, batch, heads in seen if dtype == torch.float64) == 2


def test_a_gradient_that_is_summed_over_the_slices(budget):
    def layer(x, w):
        return (x @ w).tanh() @ w.T

    inputs = randn(1024, 16) / 4, randn(16, 256, seed=1) / 2
    budget(128 * 256 * 8)
    opcase.assert_agrees(wide(layer), layer, *inputs, grad=True)

    def loses_rows(x, w):
        return torch.cat([wide(layer)(x[:-64], w), wide(layer)(x[-64:], w.detach())])

    assert verdict(loses_rows, layer, *inputs, grad=True) == ("values", "dw")


def test_a_reference_with_no_such_axis_says_what_it_needed(budget):
    def mixes_all(x):
        return (x @ x.T).flatten().softmax(0).view(len(x), -1) @ x.cumsum(1)

    budget(1 << 20)
    with pytest.raises(MemoryError, match=r"no axis was found.* 2.* MiB.* was free"):
        opcase.assert_agrees(wide(mixes_all), mixes_all, randn(512, 16) / 8)


def test_positions_that_count_rule_an_axis_out():
    def reference(x):
        if x.size > 6000:
            raise MemoryError("too large")
        return x * (np.arange(len(x))[:, None] // 100) + x[::-1]

    def kernel(x):
        return (x * (np.arange(len(x))[:, None] // 100) + x[::-1]).astype(x.dtype)

    x = np.random.default_rng(0).normal(size=(500, 40))
    opcase.assert_agrees(kernel, reference, x)
    assert verdict(lambda x: kernel(x) + x, reference, x)[0] == "values"


def test_memory_that_really_runs_out(write):
    script = """
        import resource
        import numpy as np
        import opcase

        def nearest(a, b):
            return np.sqrt(((a[:, None] - b) ** 2).sum(-1)).min(1)

        def kernel(a, b):
            return np.concatenate([nearest(rows, b) for rows in np.split(a, 40)])

        a, b = np.random.default_rng(0).normal(size=(2, 800, 16)).astype(np.float32)
        opcase.assert_agrees(nearest, nearest, a[:9], b[:9])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (60 << 20), -1))
        opcase.assert_agrees(kernel, nearest, a, b, unsupported=["fresh-data"])
        try:
            opcase.assert_agrees(lambda a, b: kernel(a, b[50:]), nearest, a, b)
        except AssertionError as error:
            print(error.cause)
    """
    done = subprocess.run([sys.executable, write("a.py", script)], capture_output=True, text=True)
    assert done.stdout == "values\n", done.stderr
