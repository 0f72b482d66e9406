import numpy as np
import pytest

import opcase
from opcase.judge.scores import score

ALL = ("DIFF1", "DIFF2", "DIFF3", "DIFF3_2", "DIFF4", "DIFF_KL")
CASE = 'op_name: "identity" size { name: "dims" ints: 2000 }\n'


@pytest.mark.parametrize("size", [2000, 100_000])
def test_scores_follow_their_formulas(size):
    rng = opcase.Rng(size)
    baseline = rng.normal(0, 1, size).astype(np.float32)
    baseline[:5] = 1e-7
    got = (baseline + rng.normal(0, 1e-3, size)).astype(np.float32)
    a, b = got.astype(float), baseline.astype(float)
    error, differ = np.abs(a - b), a != b
    p, q = (np.maximum(np.abs(x), 1e-10) / np.maximum(np.abs(x), 1e-10).sum() for x in (a, b))
    pairs = set(zip(a[differ], b[differ], strict=True))
    expected = {
        "DIFF1": error.sum() / (np.abs(b).sum() + 1e-9),
        "DIFF2": np.sqrt((error**2).sum() / ((b**2).sum() + 1e-9)),
        "DIFF3": np.where(np.abs(b) < 1e-6, error, error / (np.abs(b) + 1e-9)).max(),
        "DIFF3_2": error.max(),
        "DIFF4": np.mean([x < y for x, y in pairs]),
        "DIFF_KL": ((p - q) * np.log(p / q)).sum() / 2,
    }
    assert {k: v for k, (v,) in score(got, baseline, ALL).items()} == pytest.approx(
        expected, rel=1e-5
    )


def test_small_tensors_ignore_the_statistical_criteria():
    assert score(np.ones(50), np.zeros(50), ["DIFF4", "DIFF_KL"]) == {
        "DIFF4": (-1,),
        "DIFF_KL": (-1,),
    }


def test_complex_parts_are_scored_apart():
    baseline = np.full(4, 1 + 2j, np.complex64)
    assert score(baseline + 1j, baseline, ["DIFF1"])["DIFF1"] == pytest.approx((0, 0.5))


@pytest.mark.parametrize(("dtype", "large"), [("float32", 1e30), ("float64", 1e300)])
def test_large_values_do_not_overflow_the_sums(dtype, large):
    baseline = np.full(70_000, large, dtype)
    assert score(baseline * 1.5, baseline, ["DIFF2"])["DIFF2"] == pytest.approx((0.5,))


@pytest.mark.parametrize(
    "thresholds",
    [
        (
            "test_param {{ error_func: DIFF1 error_threshold: {} }} "
            "evaluation_criterion: DIFF2 evaluation_threshold: 1"
        ),
        "evaluation_criterion: [MAPE, DIFF1] evaluation_threshold: [{}, 1]",
        (
            'evaluation_criterion: DIFF1 output {{ id: "y" '
            "thresholds {{ evaluation_threshold: {} }} }}"
        ),
        (
            "evaluation_criterion: DIFF1 evaluation_threshold: 1 setting {{ "
            "evaluation_criterion: DIFF1 evaluation_threshold: {} }}"
        ),
    ],
)
def test_each_way_to_give_a_threshold_decides_a_verdict(judge, thresholds):
    def kernel(x):
        return x * np.float32(1.001)

    assert judge(CASE + thresholds.format(1.1e-3), kernel).scores["y"]["DIFF1"] == pytest.approx(
        1e-3, rel=1e-2
    )
    assert judge(CASE + thresholds.format(1.1e-3), kernel)
    assert "DIFF1 is" in judge(CASE + thresholds.format(0.9e-3), kernel).message


def test_diff4_fails_a_bias_that_is_within_the_bound(judge):
    text = CASE + "evaluation_criterion: DIFF4 evaluation_threshold: 1"
    assert "same sign" in judge(text, lambda x: np.nextafter(x, np.float32(9))).message


def test_a_matching_infinity_does_not_excuse_the_finite_values(judge):
    text = """op_name: "identity" input { id: "x" shape { dims: 3 } value_f: [-inf, nan, 1] }
        evaluation_criterion: DIFF1 evaluation_threshold: 0.003"""
    assert judge(text, lambda x: x.copy())
    assert judge(text, lambda x: x * 2).scores["y"]["DIFF1"] == pytest.approx(1)
    assert judge(text, lambda x: np.abs(x)).cause == "values"
    assert judge(text, lambda x: np.nan_to_num(x, neginf=-np.inf)).cause == "values"
