import pytest


@pytest.fixture
def plugin(toy_plugin):
    return toy_plugin.replace("--", "--opcase-", 1)


def test_items_have_the_command_lines_verdicts_and_messages(
    run_pytest, cli, stunts, write, plugin, toy_plugin
):
    stunts(4, {1: "wrong", 2: "raise"})
    write(
        "cases/known.prototxt",
        'op_name: "stunt" param { name: "act" strings: "wrong" } setting { xfail: "known" }',
    )
    write("cases/other.prototxt", 'op_name: "unique"')
    code, out = run_pytest("cases", plugin)
    assert code == 1 and "2 failed, 2 passed, 1 skipped, 1 xfailed" in out
    assert "runner/" not in out and "Traceback" not in out
    message = cli("run", toy_plugin).failures["stunt.s_1/toy"].partition("\n")[2]
    assert message.partition("the kernel printed")[0] in out
    assert "2 failed" in run_pytest("cases", plugin, "--lf")[1].splitlines()[-1]
    assert (
        "2 passed, 10 deselected"
        in run_pytest(
            "cases", plugin, "--opcase-backend=toy", "--opcase-backend=reference", "-k", "s_3"
        )[1]
    )


def test_unrelated_files_are_left_alone_and_nothing_heavy_is_imported(run_pytest, write):
    write(
        "net.prototxt", 'name: "LeNet"\ninput: "data"\nlayer { name: "conv1" type: "Convolution" }'
    )
    write("config.pbtxt", 'name: "model"\ninput [ { name: "x" data_type: TYPE_FP32 dims: [3] } ]')
    write("graph.pbtxt", 'node { name: "a" op: "Const" metadata { op_name: "inner" } }')
    write("model.pb", b"\x08\x07\x12\x07pytorch\x28\x01\x3a\x02\x12\x00")
    write(
        "test_light.py",
        """
        import sys

        def test_light():
            assert not {"numpy", "google.protobuf", "opcase.ops"} & sys.modules.keys()
        """,
    )
    code, out = run_pytest()
    assert code == 0 and "collected 1 item" in out


def test_binary_cases_are_collected(run_pytest, cli, write, plugin):
    write("a.prototxt", 'op_name: "affine" size { name: "rows" ints: 2 }')
    cli("convert", "a.prototxt", "cases/a.pb")
    assert "1 passed" in run_pytest("cases", plugin)[1]


def test_cases_run_after_another_test_has_changed_folder(run_pytest, stunts, write, plugin):
    stunts(1)
    write("a_test.py", "import os\ndef test_moves(tmp_path): os.chdir(tmp_path)")
    write("cases/typo.prototxt", 'opname: "stunt"')
    assert "1 failed, 2 passed" in run_pytest("a_test.py", "cases", plugin)[1]


def test_misuse_is_pytests_usage_error(run_pytest, stunts):
    stunts(1)
    code, out = run_pytest("cases", "--opcase-backend=nunpy")
    assert code == 4 and "did you mean numpy" in out and "Traceback" not in out
    code, out = run_pytest("cases", "--opcase-backend=nunpy", "-n2")
    assert code != 0 and "did you mean numpy" in out and "INTERNALERROR" not in out


def test_guards(run_pytest, write):
    write(
        "conftest.py",
        """
        import numpy as np, opcase
        opcase.kernel("sqrt", "unguarded")(lambda x: np.sqrt(x))
        """,
    )
    code, out = run_pytest("--opcase-guards", "-n2")
    assert code == 1
    assert "PASSED opcase_guards::sqrt.guard_valid/unguarded" in out
    assert "FAILED opcase_guards::sqrt.guard_x_dtype/unguarded" in out


def test_a_compiled_kernels_crash_fails_one_item(run_pytest, write):
    write(
        "k.c",
        """
        #include <opcase.h>
        static OpcaseStatus run(OpcaseCall *call) {
          if (opcase_size(call->inputs[0])) *(volatile int *)8 = 1;
          return OPCASE_OK;
        }
        OPCASE_LIBRARY({"abs", "c", run})
        """,
    )
    write("conftest.py", "import opcase\nopcase.load_library('k.c')\n")
    write("cases/a.prototxt", 'op_name: "abs" sweep { name: "dims" ints: [1, 0] }')
    code, out = run_pytest("cases")
    assert code == 1 and "1 failed, 1 passed" in out and "SIGSEGV" in out


def test_a_users_function_is_parametrized_over_cases(run_pytest, write):
    write("suite/a.prototxt", 'op_name: "sqrt" sweep { name: "dims" ints: [1, 9] }')
    write("suite/b.prototxt", 'op_name: "sqrt" expect_error { status: BAD_PARAM }')
    write(
        "test_mine.py",
        """
        import numpy as np, opcase, pytest

        @opcase.parametrize("suite")
        def test_sqrt(case):
            if case.expects_refusal:
                pytest.skip()
            x = case.inputs()["x"]
            case.check(np.sqrt(x) if x.size == 1 else x)
        """,
    )
    _, out = run_pytest("test_mine.py")
    assert "PASSED test_mine.py::test_sqrt[sqrt.a_dims_1]" in out
    assert "1 failed, 1 passed, 1 skipped" in out and "9 of 9 elements are wrong" in out


def test_a_projects_configuration_applies_from_the_folder_above(run_pytest, cli, write):
    write("kern/pyproject.toml", '[tool.opcase]\nplugins = ["mine.py"]')
    write("kern/mine.py", 'import opcase; opcase.kernel("sqrt", "mine")(lambda x: 0 * x)')
    write("kern/cases/a.prototxt", 'op_name: "sqrt"')
    assert cli("run", "kern/cases").failed == ["sqrt.a/mine"]
    for arguments in ([], ["kern/cases"]):
        assert "FAILED kern/cases/a.prototxt::sqrt.a/mine" in run_pytest(*arguments)[1]
    write("other/pyproject.toml", "[tool.opcase]")
    assert "run each project's cases apart" in cli("run", "kern", "other").out


def test_a_run_of_skips_says_that_nothing_was_tested(run_pytest, write):
    write("cases/a.prototxt", 'op_name: "unique"')
    assert "no kernel was tested" in run_pytest("cases")[1]
    write("cases/b.prototxt", 'op_name: "sqrt"')
    assert "no kernel was tested" not in run_pytest("cases")[1]
