"""Each term of the bound, in a case where it is the largest, on both sides of its limit.

`Trial.limit` finds the error at which the verdict turns. The slopes are the largest of 16 normal
samples, about 2 and within 1.2 to 3.2 of the true slope, hence the ranges.
"""

import ml_dtypes
import numpy as np
import pytest

from judging import BFLOAT16, Trial, normal, uniform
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


def median_limit(trial, elements=range(5), **declared):
    return np.median([trial.limit(at, **declared) for at in elements])


def test_accumulation_is_8_roundings_for_each_of_at_least_root_16_terms():
    assert levels(1024, 1, 1, 1).limit() == about(8 * 4 * U * 1024)


def test_accumulation_in_float64_has_a_roundoff_of_its_own():
    assert levels(1024.1, 1, 1, 1, dtype=np.float64).limit() == about(32 * 2.0**-49 * 1024)


def test_accumulation_grows_with_the_root_of_the_terms():
    trial = Trial(lambda x: x.sum(1), uniform((4, 4096), 0, 1))
    assert trial.limit() == about(8 * 64 * U * trial.expected[0] + (64 + 16) * U * 2048, 0.15)


def test_accumulation_grows_with_the_number_of_terms_if_they_are_alike():
    trial = Trial(lambda x: x.sum(1), np.full((2, 65536), 0.1, np.float32))
    assert trial.limit() == about(8 * 65536 / 16 * U * 6553.6)


def test_accumulation_counts_the_slope_where_terms_cancel():
    x = np.tile(np.float32([1, -1]), (5, 1)) * np.float32(4096) + np.float32([1, 0])
    slope = 4096 * 2**0.5
    assert 1.2 < median_limit(Trial(lambda x: x.sum(1), x)) / (32 * U * slope) < 3.2


def test_the_floor_is_64_roundings_of_a_typical_value():
    assert levels(0, 2, 2, 2).limit() == about(64 * U * 2)


def test_the_floor_follows_the_small_values_where_they_span_decades():
    values = [0, *[1e3] * 5, *[1e9] * 10]
    assert levels(*values).limit() == about(64 * U * 8e3)


def test_underflow_is_the_smallest_normal_number():
    assert levels(0, 1e-40, 1e-40).limit() == about(2.0**-126)


def test_cancellation_is_8_roundings_of_the_formulas_own_steps():
    """Here the two steps that make x + 1024 and take 1024 off again. Float32 does both exactly."""
    trial = Trial(lambda x: x.round() + 1024 - 1024, np.float32([1.1] * 5))
    assert 1.2 < median_limit(trial) / (8 * U * 1024 * 2**0.5) < 3.2


def test_long_sums_that_cancel_may_each_be_added_in_order():
    """No input moves their difference, as none moves attention's gradient for a single key."""
    x = normal((16, 65536))
    trial = Trial(lambda x: x.sum(1) - x[:, ::-1].sum(1), x)
    assert trial.passes(lambda x: x.cumsum(1)[:, -1] - x[:, ::-1].cumsum(1)[:, -1])
    assert trial.cause(lambda x: x[:, 1:].sum(1) - x.sum(1)) == "values"


def untraced(x):
    return np.asarray(x) + 1024 - 1024


def test_unseen_cancellation_is_16_times_the_float32_references_error():
    """Adding 1024 rounds to 2^-13, so the worst error is 2^-14. Any element may have it."""
    assert Trial(untraced, uniform(500, 1, 2)).limit() == about(16 * 2 * 2.0**-14, 0.55)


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


def passes_as(got, value, others=(2.0**-10,) * 3, dtype=np.float16, **declared):
    """Whether a value of the type passes for another, which it need not hold."""
    return levels(value, *others, dtype=dtype).passes(lambda i: [got, *others], **declared)


def test_fused_allows_two_roundings_of_the_value_and_one_of_a_typical_value():
    v = 2.0**-11
    assert passes_as(1, 1 + 1.9 * v, rounding="fused")
    assert not passes_as(1, 1 + 2.1 * v, rounding="fused")
    assert levels(0, 2, 2, 2, dtype=np.float16).limit(rounding="fused") == about(2 * v)


def test_fused_allows_four_roundings_of_the_slope_up_to_the_largest_value():
    x = np.float16([[100, -100], [100, -90], [0.25, 0], [0.25, 0], [0.25, 0]])
    limit = Trial(lambda x: x.sum(1), x).limit(rounding="fused")
    assert limit == about(4 * 2.0**-11 * 10)


def test_stepwise_allows_four_times_the_error_of_rounding_each_step():
    """Adding 64 rounds to 2^-4, so a run errs by up to 2^-5."""
    trial = Trial(lambda x: x + 64 - 64, uniform(5, 0.1, 0.2, np.float16))
    assert median_limit(trial) == about(4 * 2.0**-5, 0.15)
    assert median_limit(trial, rounding="fused") < 2.0**-8


def test_stepwise_limits_the_errors_on_the_whole_to_those_of_rounding_each_step():
    trial = Trial(lambda x: x + 64 - 64, uniform(400, 0.1, 0.2, np.float16))
    signs = np.resize([1, -1], 400)
    assert trial.passes(lambda x: x + signs * 0.8 * 2.0**-5, unchecked=["drift"])
    message = trial.result(lambda x: x + signs * 1.4 * 2.0**-5).message
    assert "times what rounding each step explains" in message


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
    v = 2.0**-11
    assert passes_as(1, 1 + 2.9 * v, truncates=True, rounding="fused")
    assert not passes_as(1, 1 + 3.1 * v, truncates=True, rounding="fused")
    assert passes_as(1, 1 + 1.9 * v, truncates=True, rounding="once")
    assert not passes_as(1 + 2 * v, 1 + 0.9 * v, truncates=True, rounding="once")


def test_stored_values_err_as_much_as_the_kernel():
    stored = np.float32([1024, 1, 1, 1])
    assert levels(*stored, stored=stored).limit() == about(2 * 32 * U * 1024)


def test_a_hot_bin_has_its_own_number_of_terms_and_lends_nothing():
    bins = np.where(np.arange(40000) % 2, 0, np.arange(40000) // 20).astype(np.int32)
    trial = Trial(lambda x, bins: np.bincount(bins, x).astype(x.dtype), uniform(40000, 0, 1), bins)
    hot, cold = (trial.limit(at) / (8 * U * trial.expected[at]) for at in (0, 7))
    assert 20000**0.5 < hot < 250 and cold < 30


def test_a_coordinate_in_float32_is_rounding_and_a_shifted_one_is_not():
    def resize(x, dtype=np.float64, shift=0):
        source = np.arange(700, dtype=dtype) * dtype(999 / 700) + dtype(shift)
        low = source.astype(int)
        return x[low] * (1 - (source - low)) + x[low + 1] * (source - low)

    trial = Trial(lambda x: resize(x), normal(1000))
    assert trial.passes(lambda x: resize(x, np.float32))
    assert trial.cause(lambda x: resize(x, shift=2e-3)) == "values"


def test_a_scale_of_zero_has_no_code_so_nan_or_the_least_one_passes():
    trial = levels(0, 1, 2, dtype=ml_dtypes.float8_e8m0fnu)
    for first, passes in ((np.nan, True), (2.0**-127, True), (1, False)):
        assert trial.passes(lambda index, first=first: np.array([first, 1, 2])) == passes
    assert trial.cause(lambda index: np.array([np.nan, np.nan, 2])) == "values"
