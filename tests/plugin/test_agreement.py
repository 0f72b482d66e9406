"""pytest and the command line find the same tests and give them the same verdicts."""

import re

import pytest

from rerun_lines import rerun_arguments

SQRT = 'op_name: "sqrt"'
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
LATE = "# padding\n" * 30_000 + SQRT + " inptu {}"
NET = 'name: "LeNet"\nlayer { name: "conv1" type: "Convolution" }'
WRONG = 'import opcase\nopcase.kernel("sqrt", "mine")(lambda x: 0 * x)\n'


def named(outcome, out):
    return sorted(re.findall(rf"^{outcome} \S+::(\S+)", out, re.MULTILINE))


@pytest.mark.parametrize(
    ("folder", "arguments"),
    [("cases", []), ("suite", ["suite"]), ("listed", [])],
    ids=["by its name", "as an argument", "configured"],
)
def test_every_file_of_a_case_folder_is_a_case(run_pytest, cli, write, tmp_path, folder, arguments):
    write("pyproject.toml", '[tool.opcase]\ncases = ["listed"]')
    write(f"{folder}/good/a.prototxt", SQRT)
    for name, text in {"pointer.pb": POINTER, "empty.prototxt": "", "late.prototxt": LATE}.items():
        write(f"{folder}/bad/{name}", text)
    write(f"{folder}/bad/net.prototxt", NET)
    (tmp_path / folder / "bad" / "dead.prototxt").symlink_to("nowhere")
    for name, text in {"model.pb": POINTER, "empty.pbtxt": "", "net.prototxt": NET}.items():
        write(f"models/{name}", text)
    (tmp_path / "models" / "dead.pb").symlink_to("nowhere")
    code, out = run_pytest(*arguments)
    run = cli("run", folder)
    assert (code, named("FAILED", out), named("PASSED", out)) == (1, run.failed, run.passed)
    assert len(run.failed) == 5


def test_among_python_tests_only_what_may_be_a_case_is_one(run_pytest, write):
    write("tests/test_other.py", "def test_other(): pass")
    write("tests/data/model.pb", POINTER)
    write("tests/kernels/a.prototxt", SQRT)
    write("tests/kernels/net.prototxt", NET)
    write("tests/kernels/pointer.prototxt", POINTER)
    write("tests/more/late.prototxt", LATE)
    _, out = run_pytest("tests")
    assert named("FAILED", out) == ["invalid.pointer", "sqrt.late/numpy"]
    assert re.findall(r"PASSED \S+::(\S+)", out) == ["sqrt.a/numpy", "test_other"]


def test_a_kernel_in_one_folders_conftest_gets_every_case(run_pytest, cli, write):
    write("cases/a/first.prototxt", SQRT)
    write("cases/b/second.prototxt", SQRT)
    write("cases/b/conftest.py", WRONG)
    expected = cli("run", "--plugin=cases/b/conftest.py").failed
    assert expected == ["sqrt.first/mine", "sqrt.second/mine"]
    for more in (["-n1"], ["--lf", "--opcase-backend=mine"]):
        _, out = run_pytest("cases", *more)
        assert (named("FAILED", out), named("PASSED", out)) == (expected, [])


def test_colliding_stems_have_the_command_lines_names(run_pytest, cli, write):
    write("mine.py", WRONG)
    write(
        "pyproject.toml",
        """
        [tool.opcase]
        plugins = ["mine.py"]
        [[tool.opcase.setting]]
        match = "sqrt.same"
        skip = "which neither is called"
        [[tool.opcase.setting]]
        match = "sqrt.a_same"
        xfail = "known"
        """,
    )
    write("cases/a/same.prototxt", SQRT)
    write("cases/b/same.prototxt", SQRT)
    write("a_test.py", "def test_fails(): assert False")
    _, out = run_pytest()
    assert named("XFAIL", out) == ["sqrt.a_same/mine"]
    assert cli(*rerun_arguments(out)).failed == ["sqrt.b_same/mine"]
    assert named("FAILED", run_pytest("--lf")[1]) == ["sqrt.b_same/mine", "test_fails"]
    by_id = run_pytest("cases/b/same.prototxt::sqrt.b_same/mine")[1]
    assert named("FAILED", by_id) == ["sqrt.b_same/mine"]


@pytest.mark.parametrize("where", ["flag", "configuration"])
def test_a_timeout_applies_without_asking_for_workers(run_pytest, write, where):
    write(
        "conftest.py",
        """
        import time, numpy, opcase

        @opcase.kernel("sqrt", "mine")
        def slow(x):
            time.sleep(15)
            return numpy.sqrt(x)
        """,
    )
    write("cases/a.prototxt", SQRT)
    flags = ["--opcase-no-check=reruns"]
    if where == "flag":
        flags.append("--opcase-timeout=0.2")
    else:
        write("pyproject.toml", "[tool.opcase]\ntimeout = 0.2")
    code, out = run_pytest("cases", *flags)
    assert code == 1 and "within the timeout of 0.2 s" in out


def test_a_worker_never_stands_another_kernel_in_for_one_that_it_lacks(run_pytest, write):
    write(
        "conftest.py",
        """
        import opcase

        def pytest_configure():
            opcase.kernel("sqrt", "numpy")(lambda x: 0 * x)
        """,
    )
    write("cases/a.prototxt", SQRT)
    code, out = run_pytest("cases", "--opcase-workers")
    assert code == 1 and "a worker lacks the kernel" in out
    code, out = run_pytest("cases", "--opcase-timeout=100")
    assert code == 1 and "elements are wrong" in out and "the timeout does not apply" in out


def test_cases_that_norecursedirs_hides_are_named(run_pytest, write):
    write("cases/a.prototxt", SQRT)
    write("cases/dist/b.prototxt", SQRT)
    write("build/net.prototxt", NET)
    for more in ([], ["-n1"]):
        hidden = re.findall(r"norecursedirs hides the cases in (\S+),", run_pytest(*more)[1])
        assert hidden == ["cases/dist"]


@pytest.mark.parametrize(
    "files",
    [
        {"conftest.py": WRONG},
        {
            "cases/__init__.py": "",
            "cases/library.py": "def zeros(x): return 0 * x",
            "cases/conftest.py": "import opcase\nfrom .library import zeros\n"
            'opcase.kernel("sqrt", "mine")(zeros)',
        },
    ],
    ids=["its own", "from its package"],
)
def test_the_rerun_line_of_a_conftests_kernel_runs(run_pytest, cli, write, files):
    for name, text in {**files, "cases/a.prototxt": SQRT}.items():
        write(name, text)
    run = cli(*rerun_arguments(run_pytest("cases")[1]))
    assert (run.code, run.failed) == (1, ["sqrt.a/mine"])
