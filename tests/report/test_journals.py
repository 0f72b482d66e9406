"""`opcase report` and --failed account for every test."""

import json
import signal
import sys

import pytest

from opcase.commands.rerun_lines import RerunCommands
from opcase.options import Options
from opcase.records import Test as Described
from rerun_lines import rerun_arguments

RIGHT = 'op_name: "stunt"'
WRONG = RIGHT + ' param { name: "act" strings: "wrong" }'
SLOW = RIGHT + ' param { name: "seconds" floats: 1000 }'


@pytest.fixture
def run(cli, toy_plugin):
    return lambda *flags, **how: cli("run", toy_plugin, *flags, **how)


def shard(index):
    return "--gtest_total_shards=2", f"--gtest_shard_index={index}"


def test_only_a_later_pass_of_the_same_file_replaces_a_failure(run, cli, write, tmp_path):
    write("a/same.prototxt", WRONG)
    write("b/same.prototxt", RIGHT)
    run("a", "--journal=1.jsonl")
    run("b", "--journal=2.jsonl")
    assert cli("report", "1.jsonl", "2.jsonl", "--gtest_output=json:r.json").code == 1
    tests = json.loads((tmp_path / "r.json").read_text())["testsuites"][0]["testsuite"]
    assert {test["file"] for test in tests} == {"a/same.prototxt", "b/same.prototxt"}
    elsewhere = write("other/a/same.prototxt", RIGHT).parents[1]
    run("a", "--journal=../3.jsonl", cwd=elsewhere)
    write("a/same.prototxt", RIGHT + ' setting { skip: "for now" }')
    run("a", "--journal=4.jsonl")
    assert cli("report", "1.jsonl", "3.jsonl", "4.jsonl").code == 1
    write("a/same.prototxt", RIGHT)
    run("./a", "--journal=0.jsonl")
    assert cli("report", "0.jsonl", "1.jsonl").code == 0


def test_shards_of_different_lists_are_no_whole(run, cli, write):
    write("cases/b.prototxt", RIGHT)
    write("cases/c.prototxt", WRONG)
    run(*shard(0))
    write("cases/a.prototxt", RIGHT)
    run(*shard(1))
    report = cli("report")
    assert report.code == 1 and "no journal from the same list of tests" in report.out
    run(*shard(0))
    report = cli("report")
    assert "Incomplete" not in report.out and "FAILED  ] stunt.c/toy" in report.out


def test_a_killed_resume_leaves_none_of_what_it_rejected(run, cli, background, write, toy_plugin):
    write("cases/a.prototxt", RIGHT)
    write("cases/b.prototxt", RIGHT)
    run(env={"TOY_LOG": str(log := write("calls.log", ""))})
    log.unlink()
    write("cases/b.prototxt", SLOW)
    process = background("run", toy_plugin, "--resume", calls=1)
    process.kill()
    process.wait()
    report = cli("report")
    assert report.code == 1 and "lacks 1 result" in report.out


def test_a_failure_outlasts_later_iterations(cli, write):
    flaky = """
        import itertools, numpy, opcase
        calls = itertools.count()
        opcase.kernel("sqrt", "mine")(lambda x: numpy.sqrt(x) + (next(calls) == 0))
    """
    write("cases/a.prototxt", 'op_name: "sqrt"')
    command = ["run", "--plugin", write("flaky.py", flaky)]
    assert cli(*command, "--gtest_repeat=3").failed == ["sqrt.a/mine"]
    report = cli("report")
    assert report.code == 1 and "1 FAILED TEST" in report.out
    assert list(cli(*command, "--failed").tests) == ["sqrt.a/mine"]


def test_an_empty_journal_is_a_gap(run, cli, write, tmp_path):
    write("cases/a.prototxt", RIGHT)
    run("--journal=whole.jsonl")
    for content in ("", '{"opcase_jou'):
        report = cli("report", "whole.jsonl", write("empty.jsonl", content))
        assert report.code == 1 and "empty.jsonl is empty" in report.out
    (tmp_path / "artifacts").mkdir()
    report = cli("report", "whole.jsonl", "artifacts")
    assert report.code == 2 and "no journal in artifacts" in report.out


def test_failures_outlast_an_interrupted_run(run, background, write, toy_plugin):
    write("cases/a.prototxt", WRONG)
    write("cases/b.prototxt", WRONG)
    run()
    write("cases/a.prototxt", SLOW)
    process = background("run", toy_plugin, "--failed", calls=1)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    write("cases/a.prototxt", RIGHT)
    again = run("--failed")
    assert (again.passed, again.failed) == (["stunt.a/toy"], ["stunt.b/toy"])


def test_a_failure_is_remembered_until_that_test_passes(run, cli, write):
    write("cases/a/same.prototxt", WRONG)
    write("cases/same/same.prototxt", WRONG)
    write("cases/c.prototxt", WRONG)
    pasted = rerun_arguments(run().failures["stunt.c/toy"])
    write("cases/c.prototxt", RIGHT)
    assert cli(*pasted).code == 0
    # Without its namesake, the test has another name.
    write("cases/same/same.prototxt", RIGHT)
    assert run("cases/same").passed == ["stunt.same/toy"]
    assert list(run("--failed").tests) == ["stunt.a_same/toy"]


def test_failures_beside_a_second_run_are_remembered(run, background, write, toy_plugin):
    write("cases/a.prototxt", WRONG)
    process = background("run", toy_plugin, write("slow.prototxt", SLOW), calls=1)
    run()
    process.kill()
    process.wait()
    assert run("--failed").failed == ["stunt.a/toy"]


@pytest.mark.parametrize("alias", ["", "abs/TestSuite.mluOp/0"], ids=["ours", "mluop"])
def test_rerun_lines_take_work_in_proportion_to_their_number(alias):
    def calls_for(count):
        files = [f"cases/{number}/case_0.prototxt" for number in range(count)]
        tests = [Described("abs", "case_0", "numpy", file, alias=alias) for file in files]
        events, profiler = [], sys.getprofile()
        sys.setprofile(lambda *event: events.append(None))
        try:
            commands = RerunCommands(Options(), 300, files, tests)
            lines = [commands.command(test) for test in tests]
        finally:
            sys.setprofile(profiler)
        assert lines[0].startswith("opcase run cases --")
        return len(events)

    assert calls_for(200) <= 12 * calls_for(20)
