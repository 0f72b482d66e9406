"""What an op, a kernel or a case declares is honoured, or its misuse is named."""

import numpy as np
import pytest

import opcase

VECTOR = {"inputs": {"x": "float32[n]"}, "outputs": {"y": "float32[n]"}}


@pytest.mark.parametrize(
    ("accept", "cause"),
    [
        (lambda out, expected: np.abs(out["y"] - expected["y"]), "reference"),
        (lambda: 1e-3, "reference"),
        (lambda: 2, "reference"),
        (lambda out: out["y"] == 0, ""),
        (lambda out: np.where(out["y"] == 0, 1, 0), ""),
        (lambda: None, "values"),
    ],
)
def test_accept_must_give_a_mask(judge, accept, cause):
    opcase.op(name="lenient", accept={"y": accept}, **VECTOR)(lambda x: -x)
    verdict = judge('op_name: "lenient"', lambda x: np.zeros_like(x))
    assert verdict.cause == cause
    assert ("must give a mask" in verdict.message) == (cause == "reference")


def test_an_invariant_that_the_reference_misses_is_reported(judge):
    def sums_to_ten(out):
        return out["y"].sum(), 10.0, 1e-3

    opcase.op(name="mistaken", invariants=[sums_to_ten], **VECTOR)(lambda x: -x)
    verdict = judge('op_name: "mistaken"', lambda x: -x)
    assert verdict and "sums_to_ten was not applied" in verdict.warnings[0]


@pytest.mark.parametrize("declaration", [{"dtypes": ["float16"]}, {"where": "cols > 100"}])
def test_a_case_is_not_called_on_a_kernel_that_rules_it_out(load, declaration):
    (case,), backend = load('op_name: "affine"'), f"by_{next(iter(declaration))}"
    opcase.kernel("affine", backend, **declaration)(lambda x, bias: 2 * x)
    with pytest.raises(opcase.NotSupported, match="the kernel declares"):
        case.call(backend)


def test_a_weak_case_does_not_turn_an_unexpected_pass_into_a_pass(cli, write):
    constant = """op_name: "abs" setting { xfail: "a known bug" }
        input { id: "x" shape { dims: 16 } random_data { lower_bound: 1 upper_bound: 1 } }"""
    run = cli("run", write("a.prototxt", constant), "--fail-on-weak")
    assert (run.code, run.tests["abs.a/numpy"].get("cause")) == (1, "xpass")
