"""A large output that is plainly wrong fails after few runs of the reference, and no other does."""

import numpy as np
import pytest

from judging import BFLOAT16, Trial, normal, uniform


def counted_trial(dtype, offset=8):
    runs = []

    def cancels(x):
        runs.append(None)
        return (x + offset) * 3 - 3 * offset

    return Trial(cancels, normal(600_000, dtype)), runs


def with_one_nan(x):
    return np.where(np.arange(x.size) == 77, np.nan, 3 * x.astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [(np.float32, lambda x: 3.001 * x), (np.float32, with_one_nan), (BFLOAT16, lambda x: 6 * x)],
)
def test_a_plain_failure_takes_few_runs(dtype, kernel):
    trial, runs = counted_trial(dtype)
    assert trial.result(kernel).cause == "values"
    assert len(runs) < 20


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1024), (BFLOAT16, 8)])
def test_a_kernel_that_cancels_as_the_reference_does_passes_in_few_runs(dtype, offset):
    trial, runs = counted_trial(dtype, offset)
    shift, three = np.array(offset, dtype), np.array(3, dtype)
    result = trial.result(lambda x: (x + shift) * three - three * shift, ["reruns", "drift"])
    assert result.status == "passed" and len(runs) <= 1 + 8  # Trial makes one of its own


def test_an_untraced_step_is_sampled_as_often_in_a_large_case():
    def shoulder(x):
        return x / 2 * (1 + np.tanh(np.asarray(x)))

    trial = Trial(shoulder, uniform(140_000, -3, -2, BFLOAT16))
    half, one = np.array(0.5, BFLOAT16), np.array(1, BFLOAT16)
    assert trial.passes(lambda x: x * half * (one + np.tanh(x)), unchecked=["reruns", "drift"])
