"""A run is green only if the user's own kernels ran, and on the device that was named."""

import importlib
import shutil
import sys

import numpy as np
import pytest

import opcase
from rerun_lines import rerun_arguments

SQRT, ABS = 'op_name: "sqrt"', 'op_name: "abs"'
RIGHT = 'import numpy, opcase\nopcase.kernel("sqrt", "mine")(lambda x: numpy.sqrt(x))\n'
WRONG = RIGHT.replace("sqrt(x)", "sqrt(x) + 1")
LISTING = '[tool.opcase]\nplugins = ["mine.py"]\n'
NEGATE = """
import opcase

@opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})
def negate(x):
    return -x
"""
BOARD = """
import numpy, opcase

@opcase.device("bench")
class Bench:
    def allocate(self, size): return numpy.empty(size, numpy.uint8)
    def free(self, handle): pass
    def copy_in(self, handle, data): handle[:] = data
    def copy_out(self, handle, data): data[:] = handle
    def synchronize(self): pass

opcase.kernel("sqrt", "mine", device="bench")(lambda x: numpy.sqrt(x.to_host()))
opcase.kernel("abs", "mine")(lambda x: numpy.abs(x) + WRONG)
"""


@pytest.fixture
def refused(cli, write):
    write("cases/a.prototxt", SQRT)

    def check(*arguments, saying, **how):
        run = cli(*arguments, **how)
        assert run.code == 2 and saying in run.out, run.out

    return check


@pytest.mark.parametrize(
    "table",
    [
        "tools.opcase",
        "opcase",
        "tool.OpCase",
        "tool.op-case",
        "tool.opcas",
        "tool.x.opcase",
    ],
)
def test_a_misspelt_table(refused, write, table):
    write("pyproject.toml", LISTING.replace("tool.opcase", table))
    refused("run", saying=f"[{table}] is not read; did you mean [tool.opcase]?")


def test_a_misspelt_table_under_pytest_and_beside_the_right_one(run_pytest, write):
    write("cases/a.prototxt", SQRT)
    write("pyproject.toml", '[tool.opcase]\ntimeout = 9\n[tool.opcaes]\nplugins = ["mine.py"]')
    code, out = run_pytest("cases")
    assert code == pytest.ExitCode.USAGE_ERROR and "[tool.opcaes] is not read" in out


def test_other_tools_tables_and_a_conftest_of_fixtures_are_no_kernels(cli, write):
    write("cases/a.prototxt", SQRT)
    write("pyproject.toml", '[tool.opencv]\nplugins = ["a"]\n[project.scripts]\nopcase = "b:c"')
    fixture = "@pytest.fixture\ndef mine():\n    opcase.kernel('sqrt', 'mine')(abs)\n"
    write("conftest.py", f"import opcase, pytest\n{fixture}")
    assert cli("run").passed == ["sqrt.a/numpy"]


@pytest.mark.parametrize(
    "files",
    [
        {"conftest.py": WRONG},
        {"cases/conftest.py": "from opcase import kernel\nkernel('sqrt', 'mine')(abs)"},
        {"tests/conftest.py": "import opcase\nopcase.load_library('k.c')"},
        {"conftest.py": "from pack import mine", "pack/mine.py": WRONG},
        {"conftest.py": "pytest_plugins = ['mine']", "mine.py": WRONG},
        {"pytest.ini": "[pytest]\naddopts = --opcase-plugin mine.py"},
        {"setup.cfg": "[tool:opcase]\nplugins = mine.py"},
        {"opcase.toml": "plugins = ['mine.py']"},
    ],
    ids=lambda files: "+".join(files),
)
def test_kernels_that_only_pytest_would_find_or_nothing_reads(refused, cli, write, files):
    for name, text in files.items():
        write(name, text)
    refused("run", saying=f"{next(iter(files))} ")


@pytest.mark.parametrize(
    "command", [["guards", "sqrt"], ["bench"], ["fuzz", "sqrt", "--count=1"]], ids=lambda c: c[0]
)
def test_every_command_that_calls_kernels_refuses(refused, cli, write, command):
    write("bare.py", "def sqrt(x): return x")
    refused(*command, "--plugin=bare.py", saying="no kernel is registered by bare.py")
    write("conftest.py", WRONG)
    refused(*command, saying="no kernel of yours is loaded")


def test_the_bundled_kernels_can_be_asked_for_and_cases_checked(cli, write):
    write("cases/a.prototxt", SQRT)
    write("conftest.py", WRONG)
    assert cli("run", "--backend=numpy").passed == ["sqrt.a/numpy"]
    assert cli("check").code == 0
    assert cli("run", "--plugin=conftest.py").failed == ["sqrt.a/mine"]


def test_pytest_refuses_a_plugin_that_registers_nothing(run_pytest, write):
    write("cases/a.prototxt", SQRT)
    code, out = run_pytest("cases", "--opcase-plugin", write("bare.py", ""))
    assert code == pytest.ExitCode.USAGE_ERROR and "no kernel is registered" in out


def test_an_op_whose_kernel_was_forgotten_beside_a_bundled_op(refused, write):
    write("cases/b.prototxt", 'op_name: "negate"')
    refused("run", "--plugin", write("op.py", NEGATE), saying="registered for your op negate")


def test_a_backend_with_a_bundled_name_has_only_the_users_kernels(cli, write):
    write("cases/a.prototxt", ABS)
    write("mine.py", RIGHT.replace("mine", "numpy"))
    assert cli("run", "--plugin=mine.py").code == 5
    assert cli("run", "--plugin=mine.py", "--backend=numpy").passed == ["abs.a/numpy"]


@pytest.fixture
def nested(write):
    write("ops/sqrt/cases/a.prototxt", SQRT)
    write("ops/sqrt/pyproject.toml", LISTING)
    write("ops/sqrt/mine.py", WRONG)


@pytest.mark.parametrize("how", [".", "--cases_dir=ops", "--case_path=ops/sqrt/cases/a.prototxt"])
def test_a_project_below_the_named_folder_is_the_one_tested(cli, nested, how):
    assert cli("run", how).failed == ["sqrt.a/mine"]


@pytest.mark.parametrize("command", [["run"], ["run", "abs"], ["guards", "abs"]], ids=" ".join)
def test_no_path_above_a_project_is_no_run_of_the_bundled_cases(cli, nested, command):
    run = cli(*command)
    assert run.code == 2 and "ops/sqrt/pyproject.toml lists some" in run.out


def test_two_projects_in_one_run(refused, write, nested):
    write("pyproject.toml", LISTING + 'cases = ["."]')
    write("mine.py", RIGHT)
    refused("run", saying="run each project's cases apart")


def test_a_nearer_table_without_plugins_does_not_hide_the_projects(refused, write):
    write("pyproject.toml", LISTING)
    write("cases/pyproject.toml", "[tool.opcase]\ntimeout = 5")
    refused("run", "cases", saying="pyproject.toml lists some")


def test_kernels_that_a_loop_registers_under_one_name(refused, write):
    loop = """
    import numpy, opcase
    for dtype in ("float32", "float16"):
        opcase.kernel("sqrt", "mine", dtypes=[dtype])(numpy.sqrt)
    """
    refused("run", "--plugin", write("mine.py", loop), saying="two kernels for the backend mine")


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_two_kernels_of_one_backend_in_a_library(refused, write):
    source = """
        #include <opcase.h>
        static OpcaseStatus run(OpcaseCall *call) { return OPCASE_OK; }
        OPCASE_LIBRARY({"sqrt", "c", run, "F == 'float32'"}, {"sqrt", "c", run, "F == 'float16'"})
    """
    refused("run", "--library", write("k.c", source), saying="two kernels for the backend c")


def test_an_op_that_is_declared_after_its_kernel(refused, cli, write):
    write("first.py", WRONG)
    write("second.py", NEGATE.replace("negate", "sqrt") + RIGHT.replace("mine", "other"))
    flags = ["--plugin=first.py", "--plugin=second.py"]
    refused("run", *flags, saying="is declared after its mine kernel in")
    assert "sqrt.a/mine" in cli("run", *reversed(flags)).tests


def test_a_module_that_is_run_again_replaces_its_own(write, monkeypatch):
    text = NEGATE.replace("negate", "again") + 'opcase.kernel("again", "mine")(lambda x: ANSWER)'
    monkeypatch.syspath_prepend(write("reloaded_ops.py", text.replace("ANSWER", "x + 0")).parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = importlib.import_module("reloaded_ops")
    write("reloaded_ops.py", text.replace("ANSWER", "-x"))
    importlib.reload(module)
    assert opcase.make_case("again", x=np.arange(9, dtype="f4")).run("mine")


@pytest.fixture
def on_bench(write):
    write("cases/a.prototxt", SQRT)
    write("cases/b.prototxt", ABS)
    write("pyproject.toml", LISTING + 'device = "bench"')
    return lambda wrong: write("mine.py", BOARD.replace("WRONG", str(wrong)))


def test_tests_on_the_host_do_not_make_a_run_on_a_device_green(cli, refused, on_bench):
    on_bench(wrong=0)
    run = cli("run")
    assert run.code == 0 and "1 test passed on the host" in run.out
    run = cli("run", "-k", "abs")
    assert run.code == 5 and run.failed == ["opcase.incomplete"]
    assert cli("report").code == 1
    for command in (["run", "abs"], ["bench", "abs"], ["fuzz", "abs"], ["run", "--backend=numpy"]):
        refused(*command, saying="none of these kernels would run on the device bench")


def test_nor_under_pytest(run_pytest, on_bench):
    on_bench(wrong=0)
    assert run_pytest("cases")[0] == 0
    assert run_pytest("cases", "-k", "abs")[0] == pytest.ExitCode.NO_TESTS_COLLECTED
    assert run_pytest("cases/b.prototxt")[0] == pytest.ExitCode.USAGE_ERROR


def test_the_rerun_line_of_a_kernel_on_the_host_works(cli, on_bench):
    on_bench(wrong=1)
    assert cli(*rerun_arguments(cli("run").out)).failed == ["abs.b/mine"]
