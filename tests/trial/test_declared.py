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


@pytest.mark.parametrize("alignment", [48, 512, 4096, 1 << 14])
@pytest.mark.parametrize("framework", ["numpy", pytest.param("torch", marks=pytest.mark.extras)])
def test_every_buffer_has_the_declared_alignment(judge, framework, alignment):
    addresses = []

    def negates(x, *, out):
        addresses.extend(np.asarray(each).ctypes.data for each in (x, *out))
        out[0][...] = -x

    opcase.op(name="aligned", **VECTOR)(lambda x: -x)
    assert judge('op_name: "aligned"', negates, framework=framework, alignment=alignment)
    assert len(addresses) > 2 and {address % alignment for address in addresses} == {0}


@pytest.mark.parametrize("alignment", ["16", -16, 1.5])
def test_an_alignment_is_a_number_of_bytes(alignment):
    with pytest.raises(opcase.UsageError, match="alignment takes a number of bytes"):
        opcase.kernel("abs", "crooked", alignment=alignment)(lambda x: x)


@pytest.mark.extras
def test_a_skip_is_no_pass_of_a_test_that_is_expected_to_fail(load):
    opcase.op(name="square", framework="torch", differentiable=["x"], **VECTOR)(lambda x: x * x)
    _, backward = load('op_name: "square" setting { xfail: "it is not written yet" }')
    verdict = backward.run(lambda x: (x * x).detach(), framework="torch")
    assert verdict.status == "skipped" and "no backward pass" in verdict.message


def test_another_ops_parameter_message_gets_a_warning(load):
    (case,) = load('op_name: "softmax" convolution_forward_param { group_count: 3 }')
    (warning,) = case.run().warnings
    assert warning.startswith("convolution_forward_param has no effect, since softmax reads only")


def test_a_kernel_declares_parameters_as_they_are_written(load):
    def status(text, **declared):
        (case,) = load(text)
        return case.run(lambda *inputs: None, **declared).status

    adam = 'op_name: "adam_w" adamw_param { beta1: 0.9 }'
    assert status(adam, params={"beta1": [0.9]}) == "failed"
    assert status(adam, params={"beta1": [0.9000001]}) == "skipped"
    conv = 'op_name: "convolution_forward" convolution_forward_param { stride: [2, 1] }'
    assert status(conv, params={"stride": [[2, 1]]}) == "failed"
    assert status(conv, params={"stride": [[2], [1, 2]]}) == "skipped"
    assert status(conv, where=["N < 0 or N > 0", "stride[0] == 2"]) == "failed"
    assert status(conv, where=["N > 0 or N < 0", "stride[0] == 1"]) == "skipped"


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"inputs": ["x"]}, "inputs takes types by name"),
        ({"outputs": {"y": np.float32}}, "outputs takes types by name"),
        ({"dtypes": {"F": "float32"}}, "dtypes takes lists by name"),
        ({"dtypes": {"F": []}}, "dtypes takes lists by name"),
        ({"invariants": print}, "invariants takes a list"),
        ({"data": {"x": 3}}, "3 stands where a function"),
    ],
)
def test_an_ops_keyword_of_the_wrong_form_is_named(keywords, words):
    with pytest.raises(opcase.UsageError, match=words):
        opcase.op(name="misshapen", **VECTOR | keywords)(lambda x: x)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"op": abs}, "by its name, as a string"),
        ({"backend": 3}, "a backend's name"),
        ({"dtypes": None}, "take lists, not None"),
        ({"params": ["axis"]}, "params takes lists of values by name"),
        ({"refusals": {"ValueError": opcase.BadParam}}, "refusals takes a mapping"),
    ],
)
def test_a_kernels_keyword_of_the_wrong_form_is_named(keywords, words):
    with pytest.raises(opcase.UsageError, match=words):
        opcase.kernel(**{"op": "softmax", "backend": "misshapen"} | keywords)(lambda x: x)


def test_a_skip_points_out_a_misspelt_choice(judge):
    verdict = judge('op_name: "tunable"', lambda x: x, params={"mode": ["plane"]})
    assert verdict.status == "skipped"
    assert "never 'plane'; did you mean plain?" in verdict.message
