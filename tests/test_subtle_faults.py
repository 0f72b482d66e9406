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


def passing(op, dtype, backends):
    """Those that fail no case. They take each case in turn, so that they share its reference."""
    for case in cases_of(op, dtype):
        backends = [backend for backend in backends if not fails(case, backend)]
    return backends


def fails(case, backend):
    verdict = case.run(backend)
    assert verdict.status != "failed" or verdict.cause in ("values", "drift"), verdict.message
    return verdict.status == "failed"


@pytest.mark.parametrize("dtype", DTYPES)
def test_nine_in_ten_are_caught_and_the_rest_if_the_kernel_rounds_once(planted, dtype):
    """The sound formulas pass meanwhile, although they too declare that they round once."""
    faults = [(op, backend) for each, op, backend in planted if each == dtype]
    sound, missed = "subtle_sound_once", []
    for op in dict.fromkeys(op for op, _ in faults):
        own = [backend for its_op, backend in faults if its_op == op]
        survivors = passing(op, dtype, [*own, sound])
        assert sound in survivors, f"a false alarm for {op}"
        survivors.remove(sound)
        assert passing(op, dtype, [f"{backend}_once" for backend in survivors]) == [], op
        missed += [(op, backend) for backend in survivors]
    assert len(faults) > 50 and len(missed) <= (1 - TARGET) * len(faults), missed
