"""The bundled cases, guards and audit, on every backend."""

import re
from pathlib import Path

import pytest

import opcase

CASES = Path(__file__).parent.parent / "cases"


@pytest.mark.parametrize(
    "backend",
    [
        "numpy",
        pytest.param("native", marks=pytest.mark.slow),
        pytest.param("reference", marks=pytest.mark.slow),
        pytest.param("torch", marks=pytest.mark.extras),
    ],
)
def test_cases_and_guards_pass(cli, backend):
    # The gradient check is of the op, so it runs on the one backend that every op has. Reruns are
    # kept for the kernels that handle their own memory.
    unchecked = {"reference": "reruns", "torch": "gradient,reruns"}.get(backend, "gradient")
    flags = ["--backend", backend, f"--no-check={unchecked}"]
    # The largest sweep varies only what the others do too, and the generated guards come from the
    # signature, which is the reference's own guard.
    left_out = {"torch": "*.conv3d_dilated*", "reference": "*.conv3d_dilated*:*.refusals_guard_*"}
    fewer = f"--gtest_filter=*-{left_out.get(backend, '')}"
    run = cli("run", CASES, "--fail-on-weak", *flags, fewer, timeout=1800)
    assert (run.code, run.failures) == (0, {})
    assert all("the fault is in an output" in str(run.tests[name]) for name in run.skipped)
    # The cases have had their like.
    guards = cli("guards", *flags, "--fail-on-skip", "--gtest_filter=*_valid/*:*_rank_up/*")
    assert (guards.code, guards.failures) == (0, {})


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
    assert cli("run", CASES / "softmax", "--plugin", write("wrong.py", unshifted)).code == 1
