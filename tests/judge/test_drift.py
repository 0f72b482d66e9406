"""The check for systematic error."""

import numpy as np
import pytest

from judging import BFLOAT16, Trial, normal, truncated, uniform, wide


def rms_norm(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6)


def exact(x):
    return rms_norm(wide(x))


def cut(x):
    return truncated(exact(x))


@pytest.fixture(scope="module")
def norm():
    return Trial(rms_norm, normal((8, 256), BFLOAT16))


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (cut, "ulp toward zero: truncation?"),
        (lambda x: exact(x) * 1.005, "ulp away from zero: a scale or an eps that is off by 0.5"),
        (lambda x: exact(x) - 0.002, "ulp downward: a bias?"),
    ],
)
def test_a_drift_fails_with_its_size_and_sign(norm, kernel, words):
    result = norm.result(kernel)
    assert (result.cause, result.finding.tensor, result.finding.stage.rerun) == ("drift", "y", "")
    assert words in result.message
    assert norm.passes(kernel, unchecked=["drift"])


@pytest.mark.parametrize("columns", [768, 4096, 5120])
def test_truncation_is_caught_in_a_single_row_of_a_models_width(columns):
    result = Trial(rms_norm, normal((1, columns), BFLOAT16, sigma=1.3)).result(cut)
    assert float(result.message.split("systematic, ")[1][:4]) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(("ulps", "passes"), [(0.15, True), (0.27, False)])
def test_the_limit_is_a_fifth_of_an_ulp(ulps, passes):
    trial = Trial(lambda x: np.sqrt(x), uniform(20000, 1.2, 3.9), dtype=BFLOAT16)
    assert trial.passes(lambda x: np.sqrt(x) + ulps * 2.0**-7) == passes


def test_a_kernel_may_say_that_it_truncates_and_gains_nothing_else(norm):
    assert norm.passes(cut, truncates=True) and norm.passes(cut, truncates=True, rounding="once")
    assert norm.result(lambda x: exact(x) * 1.003, truncates=True).cause == "drift"
    assert norm.result(lambda x: cut(x) * np.float32(0.995), truncates=True).cause == "drift"


def test_one_rounded_row_sum_moves_a_whole_row_and_is_no_drift():
    calls = []

    def stepwise(x):
        calls.append(x)
        return x * (1 / np.sqrt(np.mean(wide(x) ** 2) + 1e-6)).astype(BFLOAT16)

    for seed in range(12):
        trial = Trial(rms_norm, normal((1, 4096), BFLOAT16, sigma=0.9, seed=seed))
        assert trial.passes(stepwise)
    # Some rows look like a drift, and take further calls to clear.
    assert 12 + 4 < len(calls) < 12 * 8


def test_a_rounded_constant_is_no_drift_unless_the_kernel_rounds_once():
    gain = 1 + 0.9 * 2.0**-8
    trial = Trial(lambda x: x * gain, uniform(4000, 1.5, 1.9), dtype=BFLOAT16)
    assert trial.passes(lambda x: x)
    assert trial.result(lambda x: x * gain**2).cause == "drift"
    assert trial.cause(lambda x: x, rounding="once") == "values"


def test_a_rounded_count_is_no_drift():
    trial = Trial(lambda x: x.mean(1), uniform((400, 257), 1.5, 2, BFLOAT16))
    assert trial.passes(lambda x: wide(x).sum(1) / 256)
    assert trial.result(lambda x: wide(x).sum(1) / 258).cause == "drift"


def test_a_right_kernel_is_called_once_and_a_plain_drift_four_times(norm):
    for kernel, count in ((exact, 1), (lambda x: exact(x) * 1.005, 4)):
        calls = []
        norm.result(lambda x, kernel=kernel, calls=calls: calls.append(x) or kernel(x))
        assert len(calls) == count


def test_a_drift_that_cannot_be_confirmed_only_warns(norm):
    def picky(x):
        if not np.array_equal(x, norm.inputs[0]):
            raise ValueError("only these values")
        return cut(x)

    def presuming(x):
        return cut(x) if np.array_equal(x, norm.inputs[0]) else 0 * x

    unconfirmed = [norm.result(picky), norm.result(presuming)]
    for result in (*unconfirmed, norm.result(cut, unchecked=["reruns"])):
        assert result.status == "passed" and "no other call could confirm" in result.warnings[-1]


def test_fresh_data_leaves_counts_whole():
    def kernel(x, counts):
        assert np.array_equal(counts, np.round(counts))
        return truncated(wide(x) / counts)

    trial = Trial(lambda x, counts: x / counts, normal(999, BFLOAT16), np.float32(range(1, 1000)))
    assert trial.result(kernel).cause == "drift"


def test_declared_error_widens_the_limit(norm):
    assert norm.passes(lambda x: exact(x) * 1.005, extra_rtol=0.005)
    assert norm.cause(lambda x: exact(x) * 1.005, extra_rtol=0.001) == "drift"


def test_outputs_that_are_handed_in_get_a_warning(load):
    (case,) = load(
        'op_name: "affine" input { id: "x" dtype: DTYPE_BFLOAT16 shape { dims: [9, 99] } } '
        'param { name: "scale" floats: 1.25 }'
    )
    with pytest.warns(UserWarning, match="systematic"):
        case.check((case.expected()["y"] * 1.006).astype(BFLOAT16))


def test_the_constant_inside_a_library_function_may_be_rounded():
    trial = Trial(lambda x: np.log2(x), uniform(4000, 2, 900, BFLOAT16))
    ln2 = float(BFLOAT16.type(np.log(2)))
    assert trial.passes(lambda x: np.log(wide(x)) / ln2)
    assert trial.result(lambda x: np.log2(wide(x)) * 1.005).cause == "drift"
