"""Choosing tests by op and by keyword, and paths that are awkward to name."""

import random
import shlex

import numpy as np
import pytest

from opcase.commands.keyword_filter import keyword_matcher
from opcase.errors import UsageError
from rerun_lines import rerun_arguments

WRONG_ABS = 'import opcase\nopcase.kernel("abs", "mine")(lambda x: x + 0)\n'


@pytest.fixture
def two_ops(write):
    write("cases/a.prototxt", 'op_name: "abs" sweep { name: "dims" ints: [8, 9, 10] }')
    write("cases/b.prototxt", 'op_name: "sqrt"')


def test_an_ops_name_and_keywords_choose_tests(cli, two_ops):
    assert list(cli("run", "sqrt").tests) == ["sqrt.b/numpy"]
    run = cli("run", "abs", "-k", "DIMS and not (dims_8 or 10/)")
    assert list(run.tests) == ["abs.a_dims_9/numpy"]
    run = cli("run", "-k", "absent")
    assert run.code == 5 and "-k 'absent' matches none" in run.out


def test_a_name_that_chooses_nothing_is_misuse(cli, two_ops):
    for name, words in (("sqtr", "did you mean sqrt?"), ("softmax", "try --bundled")):
        run = cli("run", name)
        assert run.code == 2 and f"{name} does not exist" in run.out and words in run.out


def test_an_unreadable_case_is_not_lost_by_naming_an_op(cli, two_ops, write):
    write("cases/c.prototxt", "version https://git-lfs.github.com/spec/v1")
    assert cli("run", "sqrt").failed == ["invalid.c"]


def test_a_bundled_failure_has_a_short_rerun_line(cli, write):
    write("mine.py", WRONG_ABS)
    run = cli("run", "abs", "--plugin=mine.py", "--gtest_fail_fast")
    rerun = rerun_arguments(run.out)
    assert rerun[:4] == ["run", "abs", "--bundled", "--backend=mine"]
    assert len(shlex.join(["opcase", *rerun])) < 150
    assert cli(*rerun).failed == run.failed


def test_keywords_agree_with_python_or_are_refused():
    rng, answered = random.Random(0), 0
    for _ in range(3000):
        words = rng.choices(["a", "b", "c", "and", "or", "not", "(", ")"], k=rng.randint(1, 7))
        try:
            matches = keyword_matcher(" ".join(words))
        except UsageError:
            continue
        answered += 1
        assert matches("A.b") == eval(" ".join(words), {"a": True, "b": True, "c": False})
    assert answered > 200


@pytest.mark.parametrize(
    "expression", ["a b", "a and", "()", "a (b)", "(" * 5000, "not " * 5000 + "a"], ids=range(6)
)
def test_a_malformed_expression_is_misuse(expression):
    with pytest.raises(UsageError, match="-k takes words"):
        keyword_matcher(expression)("a")


def test_paths_may_start_with_a_dash(cli, write):
    write("-a.prototxt", 'op_name: "abs"')
    write("-mine.py", WRONG_ABS)
    # The fixture would put its flag for the report last, where it would be a path.
    report = "--gtest_output=json:cli-report.json"
    run = cli("run", report, "--plugin=-mine.py", "--", "-a.prototxt")
    assert cli(*rerun_arguments(run.failures["abs._a/mine"])).failed == run.failed


def test_a_source_file_may_start_with_a_dash(cli, write, repo):
    write("-k.c", (repo / "examples" / "c_kernel" / "kernel.c").read_bytes())
    plugin = repo / "examples" / "new_op" / "scaled_norm.py"
    run = cli("guards", "--library=-k.c", f"--plugin={plugin}", "-k", "valid")
    assert run.code == 0 and run.passed, run.out


def test_paths_need_not_be_ascii_under_the_c_locale(cli, write, tmp_path):
    write("données/é.prototxt", 'op_name: "abs" input { id: "x" path: "größe.npy" }')
    write("données/ü.prototxt", 'op_name: "abs" reuse: "é.prototxt"')
    np.save(tmp_path / "données" / "größe.npy", np.linspace(-1, 1, 9, dtype=np.float32))
    write("kérnel.py", 'import opcase\nopcase.kernel("abs", "mine")(lambda x: abs(x))\n')
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = ["--plugin=kérnel.py", "--html=ré.html", "--gtest_install_failure_signal_handler"]
    run = cli("run", "données", *flags, env=ascii_only)
    assert run.code == 0 and "abs.é/mine" in run.passed, run.out
    assert (tmp_path / "ré.html").exists()


def test_a_rerun_line_names_no_file_of_another_op(cli, write):
    for op in ("abs", "sqrt", "log"):
        write(f"cases/{op}/sizes.prototxt", f'op_name: "{op}"')
    write("mine.py", WRONG_ABS)
    (message,) = cli("run", "--plugin=mine.py").failures.values()
    assert "rerun: opcase run cases/abs/sizes.prototxt --backend=mine" in message
