"""mluop_gtest's flags, and its verdict under --compat=mluop."""

import pytest

CRITERIA = " evaluation_criterion: DIFF1 evaluation_threshold: 0.003 "


@pytest.fixture
def suite(write, toy_plugin):
    for file in ("affine/a", "affine/b", "affine/invalid_c", "stunt/d"):
        write(f"suite/{file}.prototxt", f'op_name: "{file.partition("/")[0]}"{CRITERIA}')
    return toy_plugin


def test_finding_cases(cli, suite):
    assert len(cli("run", suite, "--cases_dir=suite", "--thread=2").passed) == 3
    only = cli("run", suite, "--cases_dir=suite", "--case_path=suite/stunt/d.prototxt")
    assert only.passed == ["stunt.d/toy"]
    sample = cli("run", suite, "--cases_dir=suite", "--rand_n=1").passed
    assert [name.partition(".")[0] for name in sample] == ["affine", "stunt"]
    assert cli("--cases_dir=nowhere").code == 2
    vendor = cli(suite, "--cases_dir=suite", "--enable_cnpapi")
    assert vendor.code == 0 and "--enable_cnpapi is ignored: it only makes sense on" in vendor.out


def test_cases_dir_takes_a_tree_of_links_and_no_case_twice(cli, suite, tmp_path):
    tree = tmp_path / "runfiles" / "affine"
    tree.mkdir(parents=True)
    (tree / "a.prototxt").symlink_to(tmp_path / "suite/affine/a.prototxt")
    assert cli("run", suite, "--cases_dir=runfiles").passed == ["affine.a/toy"]
    (tree / "generated.prototxt").write_text('op_name: "affine"')
    (tree / "latest.prototxt").symlink_to("generated.prototxt")
    run = cli("run", suite, "--cases_dir=runfiles")
    assert run.passed == ["affine.a/toy", "affine.generated/toy"]


def test_names_and_properties(cli, suite, write):
    write("suite/stunt/nameless.prototxt", CRITERIA)
    run = cli(
        "run",
        suite,
        "--cases_dir=suite",
        "--compat=mluop",
        "--perf_repeat=3",
        env={"MLUOP_GTEST_ALL_CRITERION": "ON"},
    )
    assert run.passed == [f"{op}/TestSuite.mluOp/{i}" for op in ("affine", "stunt") for i in (0, 1)]
    test = run.tests["affine/TestSuite.mluOp/1"]
    assert (test["value_param"], test["caseId"], test["theory_ops"]) == (
        '("affine", 1)',
        "b.prototxt",
        "70",
    )
    assert float(test["hardware_time_mlu"]) > 0 and float(test["y_error_diff3"]) == 0


def test_dump_data(cli, suite, write, tmp_path):
    case = write(
        "one.prototxt",
        'op_name: "affine" input { id: "x" shape { dims: [1, 2] } value_f: [1, 0.5] }',
    )
    cli("run", suite, case, env={"MLUOP_GTEST_DUMP_DATA": "1"})
    assert (
        (tmp_path / "baseline_y_0").read_text()
        == (tmp_path / "mlu_y_0").read_text()
        == "2.0\n1.0\n"
    )
    assert (tmp_path / "hex_x").read_text() == "3f800000\n3f000000\n"


def test_upstreams_verdict_and_seeds(cli, write, toy_plugin):
    wrong = 'op_name: "stunt" param { name: "act" strings: "wrong" }' + CRITERIA
    write(
        "cases/a_hidden.prototxt", wrong + 'input { id: "x" shape { dims: 2 } value_f: [-inf, 1] }'
    )
    write("cases/b_no_criteria.prototxt", 'op_name: "stunt"')
    write(
        "cases/c_seed.prototxt",
        f"""op_name: "stunt" device: GPU {CRITERIA}
        input {{ id: "x" shape {{ dims: 2 }} random_data {{}} }}
        output {{ id: "y" value_f: [-0.999639988, -0.949261725] }}""",
    )
    assert cli("run", toy_plugin).passed == ["stunt.b_no_criteria/toy"]
    theirs = cli("run", toy_plugin, "--compat=mluop")
    assert theirs.failed == ["stunt/TestSuite.mluOp/1"]
    assert "this test would fail" in theirs.tests["stunt/TestSuite.mluOp/0"]["warnings"]


@pytest.mark.extras
def test_a_forks_parameter_messages(cli, write):
    write(
        "fork/more.proto",
        'syntax = "proto2"; package mluoptest; enum Sign { PLUS = 0; MINUS = 1; }',
    )
    proto = write(
        "fork/ops.proto",
        """syntax = "proto2"; package mluoptest; import "more.proto";
        message ShiftParam { required float by = 1; optional Sign sign = 2 [default = PLUS]; }
        message Node { required string op_name = 5; optional ShiftParam shift_param = 7777; }""",
    )
    plugin = write(
        "shift.py",
        """
        import opcase

        @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})
        def shift(x, *, by, sign):
            return x + by if sign == "PLUS" else x - by

        opcase.kernel("shift", "mine")(lambda x: x - 3)
        """,
    )
    write("cases/text.prototxt", 'op_name: "shift" shift_param { by: 3 sign: MINUS }')
    assert cli("convert", "cases/text.prototxt", "cases/binary.pb", "--proto", proto).code == 0
    assert len(cli("run", "--plugin", plugin, "--proto", proto).passed) == 2
    refused = cli("convert", "cases/binary.pb")
    assert refused.code == 2 and "field 7777" in refused.out
