"""No report is green for results that are missing, or that other code or cases gave."""

import json
import signal

import pytest

SIZES = 'op_name: "sqrt" sweep { name: "dims" ints: [8, 33] }'
KERNEL = 'import numpy, opcase\nopcase.kernel("sqrt", "{}")(lambda x: numpy.sqrt(x) + ({}))\n'
RUN = ("run", "--plugin=mine.py")


@pytest.fixture
def project(write):
    write("cases/a.prototxt", SIZES)
    return lambda error="0": write("mine.py", KERNEL.format("mine", error))


def says_incomplete(run, words):
    return run.code == 1 and "Incomplete: " in run.out and words in run.out


def failures_in(report):
    suites = json.loads(report.read_text())["testsuites"]
    return [f["failure"] for s in suites for t in s["testsuite"] for f in t.get("failures", ())]


@pytest.mark.parametrize("edited", ["mine.py", "cases/b.prototxt", "cases/x.bin"])
def test_an_edit_since_the_run(cli, write, project, edited):
    project()
    write("cases/a.prototxt", 'op_name: "sqrt" reuse: "b.prototxt"')
    write("cases/b.prototxt", 'op_name: "abs" input { id: "x" shape { dims: 1 } path: "x.bin" }')
    write("cases/x.bin", b"\0\0\x80\x40")
    assert cli(*RUN, "cases/a.prototxt").code == cli("report").code == 0
    write(edited, "# 2\n")
    assert says_incomplete(cli("report"), f"{edited} has changed since")


def test_a_project_that_has_moved_is_checked_where_it_is(cli, write, tmp_path):
    write("first/cases/a.prototxt", SIZES)
    assert cli("run", cwd=tmp_path / "first").code == 0
    moved = (tmp_path / "first").rename(tmp_path / "second")
    assert cli("report", cwd=moved).code == 0
    write("second/cases/a.prototxt", SIZES + " seed: 1")
    assert says_incomplete(cli("report", cwd=moved), "cases/a.prototxt has changed")


@pytest.mark.parametrize("second", ["--plugin=other.py", "--plugin=mine.py --no-check=bound"])
def test_shards_that_ran_different_kernels_or_checks(cli, write, project, second):
    def shard(index, flags):
        sharding = ["--gtest_total_shards=2", f"--gtest_shard_index={index}"]
        assert cli("run", *sharding, *flags.split()).code == 0

    project("x.size == 33")
    write("other.py", KERNEL.format("mine", "x.size == 8"))
    shard(0, "--plugin=mine.py")
    shard(1, second)
    assert says_incomplete(cli("report"), "ran different plugins, libraries or checks")


def test_shards_of_two_checkouts_whose_late_module_differs(cli, write, tmp_path):
    for index in (0, 1):
        write(f"{index}/cases/a.prototxt", SIZES)
        write(f"{index}/mine.py", KERNEL.format("mine", "__import__('late').ERROR"))
        write(f"{index}/late.py", f"ERROR = 0  # {index}")
        sharding = ["--gtest_total_shards=2", f"--gtest_shard_index={index}"]
        cli(*RUN, *sharding, f"--journal=../{index}.jsonl", cwd=tmp_path / str(index))
    assert says_incomplete(cli("report", "0.jsonl", "1.jsonl"), "different versions of late.py")


@pytest.mark.parametrize("command", [["audit"], ["guards", "abs"], ["bench", "--seconds=0"]])
def test_a_failed_run_outlasts_another_command(cli, project, command):
    project("1")
    assert cli(*RUN).code == 1
    assert cli(*command).code == 0
    assert cli("report").code == 1


def test_the_last_run_may_have_had_a_journal_of_its_own(cli, project):
    project("1")
    assert cli("run").code == 0
    assert cli(*RUN, "--journal=night.jsonl").code == cli("report").code == 1


def test_check_alone_gives_no_report(cli, project):
    assert cli("check").code == 0
    assert cli("report").code == 2


@pytest.mark.parametrize(
    "choice", ["cases/b.prototxt", "abs", "--backend=numpy", "--gtest_filter=*_8*", "--tag=t"]
)
def test_resuming_some_tests_keeps_the_failure_of_another(cli, write, project, choice):
    project("x.size == 33")
    write("cases/b.prototxt", 'op_name: "abs" setting { tags: "t" }')
    write("more.py", 'import numpy, opcase\nopcase.kernel("abs", "mine")(numpy.abs)')
    assert cli(*RUN, "--plugin=more.py").code == 1
    assert cli(*RUN, "--plugin=more.py", "--resume", choice).code == 0
    assert "sqrt.a_dims_33/mine" in cli("report").out
    assert "with 3 results kept" in cli(*RUN, "--plugin=more.py", "--resume").out


def test_a_pass_that_was_not_chosen_goes_with_its_code(cli, project):
    project()
    assert cli(*RUN).code == 0
    project("x.size == 33")
    assert cli(*RUN, "--resume", "-k", "dims_8").code == 0
    assert says_incomplete(cli("report"), "lacks 1 result")


def test_a_test_that_no_longer_exists_is_not_kept(cli, write, project):
    project("x.size == 33")
    assert cli(*RUN).code == 1
    write("cases/a.prototxt", SIZES.replace("33", "9"))
    assert cli(*RUN, "--resume").code == cli("report").code == 0


def test_an_interrupted_run_shows_it_in_every_report(background, stunts, toy_plugin, tmp_path):
    stunts(50, seconds=0.05)
    outputs = [f"--gtest_output={kind}:out.{kind}" for kind in ("xml", "json", "md", "html")]
    process = background("run", toy_plugin, "--no-check=reruns", *outputs, calls=2)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    for kind in ("xml", "json", "md", "html"):
        assert "the run was interrupted, with " in (tmp_path / f"out.{kind}").read_text()
    assert len(failures_in(tmp_path / "out.json")) == 1


def test_a_killed_run_leaves_no_earlier_green_report(cli, background, stunts, toy_plugin, tmp_path):
    stunts(50, seconds=0.05)
    flags = ["run", toy_plugin, "--no-check=reruns", "--gtest_output=json:out.json"]
    assert cli(*flags, "-k", "s_49").code == 0
    background(*flags, calls=1).kill()
    assert "was killed" in failures_in(tmp_path / "out.json")[0]


def test_a_failure_in_an_early_iteration_stays_in_the_report(cli, project):
    project("x.size == 8 and not (seen := vars(numpy).setdefault('n', [])) and not seen.append(1)")
    run = cli(*RUN, "--gtest_repeat=2", "--no-check=history")
    assert (run.code, run.failed) == (1, ["sqrt.a_dims_8/mine"])
