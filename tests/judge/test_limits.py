"""Where the verdict turns, for each declaration and for the limits that need no run."""

import ml_dtypes
import numpy as np
import pytest

from judging import BFLOAT16, Trial, uniform
from opcase.ops.accuracy import Criterion

U = 2.0**-24


def about(value, within=0.1):
    return pytest.approx(value, rel=within, abs=0)


def levels(*values, dtype=np.float32, **keywords):
    """An op that looks up these values, which have no slope and no steps."""
    table = np.array(values, float)
    return Trial(
        lambda index: table[index], np.arange(len(values), dtype=np.int32), dtype=dtype, **keywords
    )


def test_an_element_may_be_off_by_12_standard_errors():
    """With no steps, that is 7 roundings of its own size and of a typical one."""
    assert levels(1024, *[1] * 400).limit() == about(12 * 7 * U * 1025)
    assert levels(0, *[2] * 400).limit() == about(12 * 7 * U * 2)


def test_the_root_mean_square_may_be_one_and_a_half():
    trial = levels(*np.linspace(1, 1.01, 4096), dtype=np.float64)
    errors = np.resize([1, -1], 4096) * 7 * 2.0**-49 * 2
    assert trial.passes(lambda index: trial.expected + 1.4 * errors)
    result = trial.result(lambda index: trial.expected + 2.01 * errors)
    assert (
        result.cause == "values" and "errors are 2 times what rounding explains" in result.message
    )


def test_a_typical_value_follows_the_small_ones_where_they_span_decades():
    values = [0, *[1e3] * 50, *[1e9] * 100]
    assert levels(*values).limit() == about(12 * 7 * U * 8e3)


def test_the_limit_grows_with_the_root_of_the_terms_and_with_their_number_if_they_are_alike():
    def share(x):
        trial = Trial(lambda x: x.sum(1), x)
        return trial.limit() / trial.expected[0]

    short, long = (share(uniform((64, terms), 0, 1)) for terms in (256, 16384))
    assert 3 < long / short < 16
    assert 16384 * U < share(np.full((64, 16384), 0.1, np.float32)) < 8 * 16384 * U


def test_one_huge_or_steep_element_does_not_excuse_its_row():
    x = uniform(256, 1, 2, np.float16)
    x[0] = 30000
    assert Trial(lambda x: x * 1.1, x).limit(5) < 0.05
    x[0] = 1.571
    assert Trial(lambda x: np.tan(x * 1.0001), x / np.float16([1] + [4] * 255)).limit(5) < 0.1


def test_a_jump_is_allowed_within_16_roundings_and_for_its_own_element_alone():
    def cause(roundings):
        x = np.float32([1 - roundings * U, 0.5, 1.5, 2.5])
        return Trial(lambda x: np.floor(x), x).off_by(1).cause

    assert cause(12) == "" and cause(56) == "values"
    trial = Trial(lambda x: np.floor(x), np.float32([1 - U, 0.5, 1.5, 2.5]))
    assert trial.limit() == about(1) and trial.limit(1) < 1e-4


def test_once_is_half_an_ulp():
    def cause(value):
        return levels(value, dtype=BFLOAT16).cause(lambda i: [1.0], rounding="once")

    assert cause(1 + 0.99 * 2.0**-8) == "" and cause(1 + 1.01 * 2.0**-8) == "values"
    assert cause(1 - 0.99 * 2.0**-9) == "" and cause(1 - 1.01 * 2.0**-9) == "values"


def test_stepwise_limits_the_errors_on_the_whole_to_those_of_rounding_each_step():
    """Adding 64 rounds to 2^-4, which errs by 2^-4/√12 in the root mean square."""
    trial = Trial(lambda x: x + 64 - 64, uniform(400, 0.1, 0.2, np.float16))
    errors = np.resize([1, -1], 400) * 2.0**-4 / 12**0.5
    assert trial.passes(lambda x: x + errors, unchecked=["drift"])
    assert trial.cause(lambda x: x + errors, rounding="fused") == "values"
    assert "times what rounding explains" in trial.result(lambda x: x + 1.7 * errors).message


def test_stepwise_reaches_a_reference_that_cannot_be_traced():
    trial = Trial(lambda x: np.asarray(x) + 64 - 64, uniform(400, 1, 2, np.float16))
    assert trial.result(lambda x: x + 64 - 64).extras["rounding"] == {"y": "stepwise"}
    offset = np.float16(256)  # NumPy 1 would add the integer in float32
    assert trial.cause(lambda x: x + offset - offset) == "values"


def test_tf32_is_two_truncations_of_the_value():
    assert levels(1, 2.0**-20, 2.0**-20).limit(precision="tf32") == about(2 * 2.0**-10)


def test_tf32_is_four_truncations_of_the_slope_up_to_the_largest_value():
    x = np.float32([[100, -100], [100, -90], [1, 0]])
    assert Trial(lambda x: x.sum(1), x).limit(precision="tf32") == about(4 * 2.0**-10 * 10)


def test_a_narrow_accumulator_is_one_of_its_roundings_for_each_of_root_n_terms():
    assert levels(1, 2.0**-8, 2.0**-8).limit(precision="bfloat16") == about(4 * 2.0**-8)


@pytest.mark.parametrize(("threshold", "counted"), [(1e-3, 1e-3), (0.5, 0.03)])
def test_a_threshold_counts_five_times_up_to_a_limit(threshold, counted):
    criteria = (Criterion("DIFF1", threshold, threshold),)
    trial = levels(1, *[2.0**-10] * 8, 1e3, criteria=criteria)
    assert trial.limit() == about(5 * counted)


def test_an_absolute_threshold_counts_up_to_a_quarter_of_the_largest_value():
    assert levels(0, 8, criteria=(Criterion("DIFF3_2", 100, 100),)).limit() == about(2)


def test_extra_error_adds_to_the_bound():
    trial = levels(2, 0, 0)
    assert trial.limit(extra_atol=1e-3) == about(1e-3)
    assert trial.limit(extra_rtol=1e-3, extra_atol=1e-3) == about(3e-3)
    assert trial.limit(extra_atol=1e-9) == about(trial.limit())


def test_declared_truncation_is_one_rounding_more():
    v, trial = 2.0**-11, levels(1, *[2.0**-10] * 400, dtype=np.float16)
    more = trial.limit(truncates=True, rounding="fused") - trial.limit(rounding="fused")
    assert 0 <= more <= 2.1 * v

    def passes_as(got, value):
        trial = levels(value, *[2.0**-10] * 3, dtype=np.float16)
        return trial.passes(lambda i: [got, *[2.0**-10] * 3], truncates=True, rounding="once")

    assert passes_as(1, 1 + 1.9 * v) and not passes_as(1 + 2 * v, 1 + 0.9 * v)


def test_stored_values_err_as_much_as_the_kernel():
    stored = np.float32([1024, *[1] * 400])
    assert levels(*stored, stored=stored).limit() == about(2 * levels(*stored).limit())


def test_a_scale_of_zero_has_no_code_so_nan_or_the_least_one_passes():
    trial = levels(0, 1, 2, dtype=ml_dtypes.float8_e8m0fnu)
    for first, passes in ((np.nan, True), (2.0**-127, True), (1, False)):
        assert trial.passes(lambda index, first=first: np.array([first, 1, 2])) == passes
    assert trial.cause(lambda index: np.array([np.nan, np.nan, 2])) == "values"
