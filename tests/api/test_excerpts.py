"""After a large call, further runs of the reference take some rows only, with the same verdicts."""

import warnings
from functools import partial

import numpy as np
import pytest

import opcase

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.extras
F = torch.nn.functional

ROWS, WIDTH = 2048, 256


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def wide(function):
    return lambda *inputs: function(*(x.float() for x in inputs)).bfloat16()


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        opcase.assert_agrees(*arguments, **options)
    return str(caught.value)


def work_of(kernel, reference, *inputs, **options):
    """The runs of the reference in float64 that gave a result, each by its share of the call."""
    shares = []

    def counted(*given):
        result = reference(*given)
        if given[0].dtype == torch.float64:
            shares.append(given[0].numel() / inputs[0].numel())
        return result

    opcase.assert_agrees(kernel, counted, *inputs, **options)
    return shares


def norm(x, w, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * w


def attention(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    hidden = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def flash(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def rotated(x, cos, sin):
    return x * cos[:, None] + x.roll(x.shape[-1] // 2, -1) * sin[:, None]


def swish_gate(x, gate):
    return F.silu(gate) * x


def gated(x, up, down):
    return F.silu(x @ up) @ down


def gated_in_two_kernels(x, up, down):
    return wide(torch.mm)(F.silu(x.float() @ up.float()).bfloat16(), down)


@pytest.mark.parametrize(
    ("kernel", "reference", "shapes", "grad"),
    [
        (wide(norm), norm, [(ROWS, WIDTH), (WIDTH,)], False),
        (wide(norm), norm, [(2, 512, 512), (512,)], False),
        (wide(torch.mm), torch.mm, [(640, 640)] * 2, False),
        (flash, attention, [(1, 32, 128, 128), *[(1, 8, 128, 128)] * 2], False),
        (wide(swish_gate), swish_gate, [(2, 16, 128, 128)] * 2, True),
        (wide(rotated), rotated, [(1, 512, 16, 64), (512, 64), (512, 64)], False),
        (gated_in_two_kernels, gated, [(4099, 128), (128, 192), (192, 128)], False),
    ],
)
def test_only_the_call_itself_gets_a_whole_run(kernel, reference, shapes, grad):
    inputs = [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    shares = work_of(kernel, reference, *inputs, grad=grad)
    assert shares.count(1) == 1 + grad and len(shares) > 3
    assert all(share < 0.14 for share in shares if share != 1)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x.softmax(0).softmax(1),
        lambda x: x / x.abs().amax(),
        lambda x: x.cumsum(0).cumsum(1) / 1024,
    ],
)
def test_rows_that_depend_on_others_are_run_whole(reference):
    x = randn(ROWS, WIDTH)
    x[100, 100] = 8
    assert work_of(wide(reference), reference, x).count(1) > 1


def test_rows_that_seem_apart_only_in_the_example_give_no_false_alarm():
    def reference(x):
        return x / x[:, 0].abs().amax()

    x = randn(ROWS, WIDTH) / 8
    x[::32, 0] = 1  # so that any stretch of rows has the largest, until other data is drawn
    shares = work_of(wide(reference), reference, x)
    assert 0.125 in shares


def test_thorough_judges_variations_whole():
    options = {"thorough": True, "unsupported": ["sizes", "concurrency", "thread-counts"]}
    assert work_of(wide(torch.tanh), torch.tanh, randn(ROWS, WIDTH), **options).count(1) > 1


@pytest.mark.parametrize("row", [0, 100, 1000, ROWS - 1])
def test_one_wrong_row_fails_wherever_it_is(row):
    def kernel(x, up, down):
        y = gated_in_two_kernels(x, up, down)
        y[row] *= 1.125
        return y

    inputs = randn(ROWS, WIDTH), randn(WIDTH, 64, seed=1), randn(64, WIDTH, seed=2)
    message = failure(kernel, gated, *inputs)
    assert f"[{row}, " in message and "variation" not in message


def test_a_plain_failure_takes_one_more_whole_run():
    inputs, sizes = [randn(1, 16, 256, 128, seed=seed) for seed in range(3)], []

    def reference(q, k, v):
        sizes.append(q.shape[1] * (q.dtype == torch.float64))
        return attention(q, k, v)

    assert "scaled by 1.02" in failure(lambda *x: flash(*x) * 1.02, reference, *inputs)
    assert sizes.count(16) == 2


def test_an_overflow_that_is_honest_is_excused_on_the_excerpt():
    def cubic(x):
        return x * x * x / 64 / 64

    shares = work_of(cubic, cubic, randn(ROWS, WIDTH).half())
    assert shares.count(1) == 1


def test_a_long_vector_sends_no_index_to_its_device(monkeypatch):
    sizes, from_numpy = [], torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda x: sizes.append(x.size) or from_numpy(x))
    assert work_of(wide(torch.tanh), torch.tanh, randn(1 << 21)).count(1) == 1
    assert max(sizes) < 1 << 16


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.bool, torch.cfloat])
def test_rows_of_any_dtype(dtype):
    def reference(x, other):
        return x * other.to(dtype if dtype.is_complex else x.dtype).abs().to(x.dtype)

    other = (randn(ROWS, WIDTH, seed=1) * 3).abs().round().to(dtype)
    assert min(work_of(reference, reference, randn(ROWS, WIDTH), other)) < 0.14


def test_an_error_that_comes_back_only_beside_the_excerpt():
    def kernel(x, up, down):
        y = F.silu(x.float() @ up.float()).bfloat16().float() @ down.float()
        y[:7] += 0.36 * (-1) ** torch.arange(WIDTH)  # about the size of its rounding errors
        return y.bfloat16()

    inputs = randn(8, 256, WIDTH), randn(WIDTH, 64, seed=1), randn(64, WIDTH, seed=2)
    assert "comes back on other data" in failure(kernel, gated, *inputs)


def without_eps(x, w):
    return wide(lambda x, w: norm(x, w, eps=1e-12))(x, w)


def with_a_kept_weight(kept):
    return lambda x, w: wide(norm)(x, kept.setdefault("w", w.clone()))


def with_nan_in_the_next_row(x, w):
    y = wide(norm)(x, w)
    return y + 0 * y.roll(1, 0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: without_eps, "1/1024 of the size in row"),
        (lambda: with_a_kept_weight({}), "other data at the same addresses"),
        (lambda: with_nan_in_the_next_row, "NaN in row"),
    ],
)
def test_faults_that_only_other_data_shows(make, words):
    assert words in failure(make(), norm, randn(ROWS, WIDTH), randn(WIDTH, seed=1))


@pytest.mark.parametrize("batch", [3, 12, 32])
def test_the_eps_of_a_norm_over_several_axes(batch):
    def grouped(x, eps=1e-6):
        return F.group_norm(x, 8, eps=eps)

    x = randn(batch, 32, 40, 40)
    opcase.assert_agrees(wide(grouped), grouped, x)
    assert "1/1024 of the size in x[" in failure(wide(partial(grouped, eps=1e-5)), grouped, x)


def test_a_capacity_that_only_a_large_call_can_exceed():
    def routed(x, gains, experts, capacity=None):
        y = torch.zeros_like(x)
        for expert, gain in enumerate(gains):
            tokens = torch.nonzero(experts == expert)[:capacity, 0]
            y[tokens] = x[tokens] * gain
        return y

    experts = torch.randint(8, (ROWS,), generator=torch.Generator().manual_seed(0))
    inputs = randn(ROWS, 64), randn(8, 64, seed=1), experts
    opcase.assert_agrees(routed, routed, *inputs)
    assert "every row of experts" in failure(partial(routed, capacity=1024), routed, *inputs)


def test_nan_beside_the_excerpt_fails():
    given = randn(ROWS, WIDTH)

    def kernel(x):
        y = wide(torch.tanh)(x)
        y[100, 3] += 0 if torch.equal(x[100], given[100]) else torch.nan
        return y

    assert "[100, 3]" in failure(kernel, torch.tanh, given)


def test_what_an_example_of_ones_hides_is_judged_whole():
    def kernel(x, scales):
        scales = scales.clone()
        scales[100:110] = 1
        return x * scales

    scales = torch.ones(ROWS, 1, dtype=torch.bfloat16)
    assert "other values than 1" in failure(kernel, torch.mul, randn(ROWS, WIDTH), scales)


def test_values_that_the_reference_refuses_beside_the_excerpt_are_not_owed():
    given = randn(ROWS, WIDTH)

    def reference(x):
        if len(x) == ROWS and not torch.equal(x[100].bfloat16(), given[100]):
            raise ValueError("row 100 is fixed")
        return x.tanh()

    def kernel(x):
        return wide(torch.tanh)(x) * (1 if torch.equal(x[100], given[100]) else 2)

    opcase.assert_agrees(kernel, reference, given)


def test_a_wrong_guess_of_the_rows_gives_no_warning():
    def reference(x, w):
        if len(w) != 1024:
            warnings.warn("w is short", stacklevel=1)
        return x * w

    with warnings.catch_warnings(record=True, action="always") as seen:
        assert work_of(torch.mul, reference, randn(1024, 1024), randn(1024, seed=1)).count(1) == 1
    assert not seen


def test_a_reference_that_may_hand_out_pointers_keeps_its_shapes():
    def filling(x):
        return torch.tanh(x, out=torch.empty_like(x))

    assert set(work_of(wide(torch.tanh), filling, randn(ROWS, WIDTH))) == {1}
    shapes = set()
    x = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
    opcase.assert_agrees(np.tanh, lambda x: shapes.add(x.shape) or np.tanh(x), x)
    assert shapes == {x.shape}
