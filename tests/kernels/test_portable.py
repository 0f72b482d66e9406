"""The bundled references that run on a device, tried on PyTorch's CPU tensors."""

from pathlib import Path

import numpy as np
import pytest

import opcase
from opcase.arrays.disturbance import Disturbance
from opcase.arrays.dtypes import widened
from opcase.ops.declare import find_op

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.extras

CASES = Path(__file__).parents[2] / "cases"
PORTABLE = [path.name for path in sorted(CASES.iterdir()) if path.is_dir()]
PORTABLE = [name for name in PORTABLE if find_op(name).stated.portable]
# Every so many of an op's cases are tried.
MOST_CASES = 40


def small_cases(op):
    cases = [case for case in opcase.load(CASES / op) if not case.expects_refusal]
    cases = [c for c in cases if sum(tensor.size for tensor in c.spec.values() if tensor) < 1 << 18]
    return cases[:: len(cases) // MOST_CASES + 1]


def refuse(*arguments, **keywords):
    raise AssertionError("a tensor was turned into a NumPy array, which fails on a device")


@pytest.mark.parametrize("op", PORTABLE)
def test_tensors_give_what_arrays_do(op, monkeypatch):
    expected = [case.expected() for case in small_cases(op)]
    monkeypatch.setattr("opcase.ops.reference.framework_on", lambda device: "torch")
    monkeypatch.setattr(torch.Tensor, "__array__", refuse)
    for case, arrays in zip(small_cases(op), expected, strict=True):
        for name, values in case.expected().items():
            ours, theirs = widened(values), widened(arrays[name])
            room = 1e-10 * np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=room, err_msg=case.name)
        oracle = case._valid_problem().oracle
        assert oracle.run(oracle.copies(), disturbance=Disturbance()), case.name
        assert all(isinstance(values, torch.Tensor) for values in oracle.exact.values())
        verdict = case.run("numpy")
        assert verdict.status != "failed", verdict.message
