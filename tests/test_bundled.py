"""The bundled cases, guards and audit, on every backend."""

import re
from pathlib import Path

import pytest

import opcase

CASES = Path(__file__).parent.parent / "cases"


def assert_cases_and_guards_pass(cli, backends, unchecked, left_out=""):
    """The backends of one run share each case's inputs and reference outputs."""
    flags = [*(f"--backend={backend}" for backend in backends), f"--no-check={unchecked}"]
    run = cli("run", CASES, "--fail-on-weak", *flags, f"--gtest_filter=*-{left_out}", timeout=1800)
    assert (run.code, run.failures) == (0, {})
    assert all("the fault is in an output" in str(run.tests[name]) for name in run.skipped)
    # The bundled refusal cases generate the other guards, so two kinds are enough for the command.
    guards = cli("guards", *flags, "--fail-on-skip", "--gtest_filter=*_valid/*:*_rank_up/*")
    assert (guards.code, guards.failures) == (0, {})
    for done in (run, guards):
        assert {name.rpartition("/")[2] for name in done.passed} == set(backends)


@pytest.mark.slow
def test_numpy_and_native_pass_with_every_rerun(cli):
    # The gradient check is of the op, so it runs with the one backend that every op has.
    assert_cases_and_guards_pass(cli, ["numpy", "native"], unchecked="gradient")


@pytest.mark.slow
@pytest.mark.extras
def test_torch_and_the_references_pass_with_the_gradient_check(cli):
    # Reruns are for the kernels that handle their own memory. The largest sweep varies only what
    # the others do too. The generated guards come from the signature, which guards the reference.
    left_out = "*.conv3d_dilated*:*.refusals_guard_*/reference"
    assert_cases_and_guards_pass(cli, ["torch", "reference"], "reruns", left_out)


@pytest.mark.slow
def test_no_case_is_weak(cli):
    run = cli("audit", CASES, timeout=1800)
    assert (run.code, run.failures) == (0, {})


def test_every_op_has_cases_and_refusals_are_marked(cli):
    ops = {line.partition("(")[0] for line in cli("ops").out.splitlines()}
    assert ops == {folder.name for folder in CASES.iterdir()}
    for file in CASES.rglob("*.prototxt"):
        text = file.read_text()
        if re.search(r"^[^#]*(expect_error|REFUSE|guards)", text, re.MULTILINE):
            assert "conformance: true" in text, file


def test_a_thousand_tests_come_from_few_lines():
    folders = [*CASES.glob("mutual_information_*"), *CASES.glob("convolution_*")]
    sweeps = [f for d in folders for f in d.iterdir() if "expect_error" not in f.read_text()]
    assert len(opcase.load(*sweeps)) > 1000
    assert sum(len(file.read_text().splitlines()) for file in sweeps) < 400


def test_a_ten_line_softmax_is_tested_from_any_folder(cli, write):
    source = """
        import numpy as np
        import opcase

        @opcase.kernel("softmax", backend="mine")
        def softmax(x, **params):
            wide = x.astype(np.promote_types(x.dtype, np.float32))
            e = np.exp(wide - wide.max(-1, keepdims=True, initial=-np.inf))
            return (e / e.sum(-1, keepdims=True)).astype(x.dtype)
    """
    run = cli("run", "--plugin", write("mine.py", source))
    assert run.code == 0 and len(run.passed) > 20
    assert all(name.startswith("softmax.") for name in run.tests)
    unshifted = source.replace(" - wide.max(-1, keepdims=True, initial=-np.inf)", "")
    flags = ["--plugin", write("wrong.py", unshifted), "--gtest_fail_fast"]
    assert cli("run", CASES / "softmax", *flags).code == 1
