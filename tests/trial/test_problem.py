"""A trial on its own: arrays in memory, with no file, Node or registered name."""

import numpy as np
import pytest

from opcase import TensorSpec
from opcase.findings import Blame
from opcase.judge.problem import Problem
from opcase.ops.call import Call
from opcase.ops.kernel import Kernel
from opcase.ops.op import Op
from opcase.ops.registry import registry
from opcase.trial.rules import Rules
from opcase.trial.trial import run


def cube(x, *, gain: float = 1.0):
    return gain * x**3


OP = Op(cube, name="unregistered", inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})


def result_of(function, keywords=("gain",), rules=None, x_dtype="float32", **declared):
    x = np.linspace(-2, 2, 9).astype(x_dtype)
    spec = {"x": TensorSpec((9,), x_dtype), "y": TensorSpec((9,), "float32")}
    problem = Problem(Call.of(OP, spec, {"gain": 2.0}), {"x": x})
    return run(problem, Kernel(OP, "mine", function, keywords, **declared), rules or Rules())


def test_a_right_kernel_passes():
    result = result_of(lambda x, gain: np.float32(gain) * x * x * x)
    assert (result.status, result.finding, result.warnings) == ("passed", None, [])
    assert result.scores["y"]["margin"] < 1
    assert registry.op("unregistered") is None


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_failure_is_data():
    def ignores_strides(x, gain):
        return np.float32(gain) * np.lib.stride_tricks.as_strided(x, x.shape, (4,)) ** 3

    finding = result_of(ignores_strides).finding
    assert (finding.cause, finding.tensor, finding.stage.rerun) == ("values", "y", "strided")
    assert finding.blame is Blame.KERNEL
    assert finding.describe().startswith("the first call was right, but on the rerun with strided")
    assert result_of(lambda x, gain: x * x * x).finding.patterns == ("scaled by 0.5",)
    assert result_of(lambda x, gain: x[99]).finding.kind == "IndexError"


def test_an_invalid_call_is_owed_a_refusal():
    finding = result_of(lambda x, gain: np.zeros(9, np.float32), x_dtype="int32").finding
    assert (finding.cause, finding.kind) == ("not-refused", "NOT_SUPPORTED")


def test_a_call_outside_the_declaration_is_skipped():
    assert result_of(lambda x, gain: x, where="n < 9").status == "skipped"


@pytest.mark.extras
def test_a_jax_kernel_does_not_pass_on_the_cpu_when_a_gpu_is_asked_for():
    result = result_of(lambda x, gain: gain * x**3, rules=Rules(device="cuda:99"), framework="jax")
    assert result.cause == "device" and "cannot run the kernel on --device cuda" in result.message
