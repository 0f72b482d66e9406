"""What a run says about many failures, about slow tests, and on a CI page."""

from opcase.records import Result
from opcase.report.groups import failure_groups


def described(fails):
    results = [
        Result(
            "",
            "op",
            "mine",
            "",
            "failed" if fails(n, F) else "passed",
            "values",
            point={"n": str(n), "F": F},
        )
        for n in range(6)
        for F in "abc"
        for _ in range(3)
    ]
    (group,) = failure_groups(lambda: results)
    return group.describe().removesuffix(": values")


def test_a_group_claims_no_more_than_is_true():
    assert described(lambda n, F: F == "b") == "18 failed, all and only those with F b"
    assert (
        described(lambda n, F: (n, F) == (2, "a"))
        == "3 failed, all and only those with F a and n 2"
    )
    assert (
        described(lambda n, F: n < 2 and F == "a") == "6 failed of the 18 with F a, and no others"
    )
    assert described(lambda n, F: n < 2) == "18 failed of 54"
    assert described(lambda n, F: True) == "54 failed, all that ran"


def test_a_trait_that_failures_could_share_by_chance_is_not_named(cli, write):
    kernel = "lambda x: abs(x) + (x.size < 4 and x.dtype == 'float32')"
    write("mine.py", f"import opcase\nopcase.kernel('abs', 'mine')({kernel})")
    sizes = 'op_name: "abs" sweep { name: "dims" ints: [1, 2, 3, 4, 5, 6] }'
    write("cases/a.prototxt", sizes)
    write("cases/b.prototxt", sizes.replace(", 3, 4, 5, 6", ""))
    write("cases/c.prototxt", 'op_name: "abs" input { id: "x" dtype: DTYPE_HALF }')
    for number in range(6):  # these have no dtype, rather than another one
        write(f"cases/d{number}.prototxt", 'op_name: "abs" input { id: "x" dtype: DTYPE_BOOL }')
    assert "abs/mine: 5 failed of 15: values in y" in cli("run", "--plugin=mine.py").out


def test_failures_are_grouped_across_files_and_in_a_merged_report(cli, write):
    write(
        "mine.py",
        """
        import opcase

        @opcase.op(inputs={"x": "float32[n]", "shift": "I[n]"}, outputs={"y": "float32[n]"},
                   dtypes={"I": ["int32", "int64"]})
        def shifted(x, shift):
            return x + shift

        @opcase.kernel("shifted", "mine")
        def kernel(x, shift):
            if shift.dtype == "int64":
                raise opcase.NotSupported("no")
            return x + shift.astype(x.dtype)
        """,
    )
    sizes = 'op_name: "shifted" sweep { name: "n" ints: [8, 9, 10] } '
    write("cases/a.prototxt", sizes + 'sweep { name: "I" dtypes: [DTYPE_INT32, DTYPE_INT64] }')
    write("cases/b.prototxt", sizes + 'input { id: "shift" dtype: DTYPE_INT64 }')
    line = "shifted/mine: 6 failed, all and only those with shift int64: refused (NOT_SUPPORTED)"
    assert cli("run", "--plugin=mine.py").out.rstrip().endswith(line)
    assert line in cli("report").out


def test_the_markdown_summary_keeps_a_kernels_words_as_text(cli, stunts, toy_plugin, tmp_path):
    from markdown_it import MarkdownIt

    attack = "raise ```\\n# heading <img src=x>"
    stunts(4, {1: "wrong", 2: attack})
    assert cli("run", toy_plugin, "--gtest_output=md:summary.md").code == 1
    page = MarkdownIt().enable("table").render((tmp_path / "summary.md").read_text())
    assert "<h2>opcase: 2 failed, 2 passed, 0 skipped</h2>" in page
    assert page.count("<h3>stunt/toy: 1 failed of 4") == page.count("rerun: opcase run") == 2
    assert "&lt;img" in page and "<img" not in page and "<h1>" not in page
    assert "<td>stunt</td>" in page


def test_a_slow_test_says_what_it_is_doing(cli, stunts, toy_plugin):
    stunts(1, seconds=6)
    run = cli("run", toy_plugin, "--no-check=reruns")
    assert run.code == 0 and f"... {run.passed[0]} has run for" in run.out
    assert " s: in the kernel, on the first call" in run.out


def test_a_run_that_skips_everything_ends_with_the_reason(cli, write):
    write("mine.py", "import opcase\nopcase.kernel('abs', 'mine', device='opencl')(lambda x: x)")
    write("cases/a.prototxt", 'op_name: "abs"')
    run = cli("run", "--plugin=mine.py", "--gtest_brief=1")
    assert run.code == 5 and "all were skipped with: the kernel needs --device opencl" in run.out
