"""Cases that other projects wrote, unchanged."""

import junitparser
import pytest


def test_mutual_information_from_both_front_ends(cli, run_pytest, shared):
    cases = shared / "cases"
    paths = [*cases.glob("mlu-ops/mutual_information_*"), cases / "fast-rnnt", cases / "as-typed"]
    run = cli("run", *paths)
    assert (run.code, len(run.passed), run.skipped) == (0, 31, [])
    # Two of MLU-OPS' cases are mostly non-finite. Their names hold the op's name twice.
    weak = [name for name, test in run.tests.items() if "non-finite" in test.get("warnings", "")]
    assert [name.count("mutual_information_backward") for name in weak] == [2, 2]
    code, out = run_pytest("-p", "no:cacheprovider", *paths)
    assert code == 0 and "31 passed" in out


def test_every_malformed_file_fails_with_its_words(cli, run_pytest, shared, tmp_path):
    folder = shared / "cases" / "malformed"
    run = cli("run", folder)
    run_pytest("-p", "no:cacheprovider", folder, "--junitxml=r.xml")
    items = [
        case for suite in junitparser.JUnitXml.fromfile(str(tmp_path / "r.xml")) for case in suite
    ]
    files = list(folder.glob("*.prototxt"))
    assert len(run.failed) == len(items) == len(files) and "Traceback" not in run.out
    for file in files:
        words = file.read_text().splitlines()[0].partition(": ")[2].split()
        for texts in (run.failures.values(), [item.result[0].text for item in items]):
            (line,) = (
                line
                for text in texts
                for line in text.splitlines()
                if f"{file}:" in line and ": " in line
            )
            cause = line.partition(str(file))[2].partition(": ")[2]
            assert words and all(word in cause for word in words), line


def test_tensorflows_convolutions(cli, shared):
    run = cli("run", shared / "cases" / "tensorflow", "--backend=reference", "--backend=numpy")
    assert (run.code, len(run.passed), run.skipped) == (0, 42, [])


@pytest.mark.extras
def test_mlu_ops_cases_of_the_ops_that_have_kernels(cli, shared):
    run = cli(
        "run",
        shared / "cases" / "mlu-ops",
        "--backend=numpy",
        "--backend=torch",
        "--no-check=reruns",
    )
    assert (run.failures, len(run.passed), run.skipped) == ({}, 2 * 31, [])
    assert f"{2 * 84} tests deselected" in run.out
