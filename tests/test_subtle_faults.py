"""The bundled cases catch faults of about the size of 16-bit rounding, in each dtype alone."""

import math
import runpy
from functools import cache

import pytest

import opcase
from faults import ZOO

pytestmark = pytest.mark.slow

TARGET = 0.9
DTYPES = ("float32", "float16", "bfloat16")


@pytest.fixture(scope="module")
def planted():
    return runpy.run_path(str(ZOO / "subtle" / "plugin.py"))["PLANTED"]


def elements(case):
    return sum(tensor.size for tensor in case.spec.values() if tensor)


@cache
def cases_of(op, dtype):
    """Those of a middling size come first, which only saves time."""
    files = sorted((ZOO.parent.parent / "cases" / op).glob("*.prototxt"))
    cases = opcase.load(*(file for file in files if file.stem != "refusals"))
    cases.sort(key=lambda case: abs(math.log((1 + elements(case)) / 8000)))
    return [case for case in cases if next(iter(case.spec.values())).dtype == dtype]


def fails(op, dtype, backend):
    verdicts = (case.run(backend) for case in cases_of(op, dtype))
    failure = next((verdict for verdict in verdicts if verdict.status == "failed"), None)
    assert failure is None or failure.cause in ("values", "drift"), failure.message
    return failure is not None


@pytest.mark.parametrize("dtype", DTYPES)
def test_nine_in_ten_are_caught_and_the_rest_if_the_kernel_rounds_once(planted, dtype):
    faults = [(op, backend) for each, op, backend in planted if each == dtype]
    missed = [(op, backend) for op, backend in faults if not fails(op, dtype, backend)]
    assert len(faults) > 50 and len(missed) <= (1 - TARGET) * len(faults), missed
    assert [fault for fault in missed if not fails(fault[0], dtype, f"{fault[1]}_once")] == []


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_sound_formulas_pass_even_so(planted, dtype):
    ops = {op for _, op, _ in planted}
    assert [op for op in ops if fails(op, dtype, "subtle_sound_once")] == []
