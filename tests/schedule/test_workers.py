import json
import os
import signal

import pytest

from waiting import wait_until

WORDS = {
    "segfault": "crashed with SIGSEGV",
    "abort": "crashed with SIGABRT",
    "exit": "exited the process, with exit status 0",
    "sys_exit": "raised SystemExit",
    "kill": "SIGKILL",
    "hang": "timeout of 2 s",
}


def logged(tmp_path, column):
    return [line.split()[column] for line in (tmp_path / "calls.log").read_text().splitlines()]


def test_exactly_the_planted_tests_of_a_thousand_fail(cli, stunts, toy_plugin):
    acts = {
        0: "segfault",
        1: "abort",
        250: "hang",
        251: "exit",
        600: "kill",
        601: "sys_exit",
        999: "segfault",
    }
    stunts(1000, acts)
    run = cli("run", toy_plugin, "-j2", "--timeout=2")
    assert (run.code, len(run.tests), len(run.passed)) == (1, 1000, 993)
    for number, act in acts.items():
        failure = run.failures[f"stunt.s_{number}/toy"]
        assert WORDS[act] in failure and f"about to {act}" in failure
        assert ("in stunt_kernel" in failure) == (act not in ("exit", "kill"))


def test_a_crash_outside_any_kernel_names_the_test_before_it(cli, write):
    plugin = write(
        "late.py",
        """
        import os, opcase

        damaged = []

        @opcase.op(inputs={"x": "float32[n]"}, outputs={"y": "float32[n]"})
        def copy(x):
            return os.abort() if damaged and len(x) == 2 else x

        @opcase.kernel("copy", "damaging")
        def kernel(x):
            damaged.append(True)
            return x.copy()
        """,
    )
    write("cases/a.prototxt", 'op_name: "copy" sweep { name: "n" ints: [1, 2] }')
    (message,) = cli("run", "--plugin", plugin).failures.values()
    assert "the test before this one was copy.a_n1/damaging" in message


def test_workers_are_long_lived_and_share_the_cores(cli, stunts, toy_plugin, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    stunts(40, seconds=0.02)
    assert cli("run", toy_plugin, "-j2", env={"TOY_LOG": "calls.log"}).code == 0
    assert len(set(logged(tmp_path, 1))) == 2
    assert set(logged(tmp_path, 2)) == {str(max(len(os.sched_getaffinity(0)) // 2, 1))}


def test_in_process_needs_no_worker(background, stunts, toy_plugin, tmp_path):
    stunts(1)
    process = background("run", toy_plugin, "--in-process", calls=1)
    assert process.wait() == 0
    assert set(logged(tmp_path, 1)) == {str(process.pid)}


def test_a_worker_is_replaced_after_an_overrun(cli, write, toy_plugin):
    plugin = write(
        "overrun.py",
        """
        import os, numpy as np, opcase

        @opcase.kernel("identity", "overrun")
        def kernel(x, *, out):
            print("pid", os.getpid())
            np.lib.stride_tricks.as_strided(out[0], (x.size + 1,), (4,))[-1] = 0
        """,
    )
    write("cases/a.prototxt", 'op_name: "identity" sweep { name: "seed" ints: [1, 2, 3] }')
    failures = cli("run", toy_plugin, "--plugin", plugin, "--backend=overrun").failures.values()
    assert len({failure.partition("pid ")[2].split()[0] for failure in failures}) == 3


def test_tests_too_large_to_share_the_memory_run_alone(cli, write, toy_plugin, tmp_path):
    write(
        "cases/a.prototxt",
        """op_name: "stunt" size { name: "n" ints: 15000 } param { name: "seconds" floats: 0.02 }
        sweep { name: "number" range { stop: 6 } }""",
    )
    run = cli("run", toy_plugin, "-j2", "--max-memory=1M", env={"TOY_LOG": "calls.log"})
    assert len(run.passed) == 6
    assert len(set(logged(tmp_path, 1))) == 1


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_reports_what_ran(background, stunts, toy_plugin, tmp_path, interrupt):
    stunts(5, {2: "hang"})
    process = background(
        "run", toy_plugin, "--no-check=reruns", "--gtest_output=json:r.json", calls=3
    )
    wait_until(lambda: "s_2/toy" in (tmp_path / "output.txt").read_text())
    process.send_signal(interrupt)
    assert process.wait(30) == 130
    suites = json.loads((tmp_path / "r.json").read_text())["testsuites"]
    assert [(s["name"], s["tests"], s["failures"]) for s in suites] == [
        ("stunt", 2, 0),
        ("opcase", 1, 1),
    ]
    assert "3 tests not run" in (tmp_path / "output.txt").read_text()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise RuntimeError('boom')", "RuntimeError: boom"),
        ("def broken(:", "SyntaxError"),
        ("import no_such_package", "needs the package no_such_package"),
        ("import os; os.abort()", "SIGABRT"),
        ("import os; os._exit(0)", "exit status 0"),
        ("import opcase; opcase.kernel('softmax', 'mine')(lambda: 0)", "must take 1 input"),
    ],
)
def test_a_plugin_that_cannot_load_is_one_message(cli, write, stunts, source, words):
    stunts(3)
    run = cli("run", "--plugin", write("bad.py", source), "-j2")
    assert run.code == 2
    assert run.out.count("opcase: error") == 1 and words in run.out and "bad.py" in run.out
    assert "Traceback" not in run.out


def test_a_killed_run_resumes_with_only_what_is_missing_or_changed(
    background, cli, stunts, write, repo, tmp_path
):
    plugin = write("kernels.py", (repo / "tests" / "toy.py").read_text())
    command = ["run", "--plugin", plugin, "--no-check=reruns"]
    stunts(10, {1: "wrong"}, name="cases/a.prototxt")
    stunts(10, seconds=0.1, name="cases/b.prototxt")
    journal, log = tmp_path / ".opcase" / "run.jsonl", tmp_path / "calls.log"

    def calls(*flags):
        log.write_text("")
        run = cli(*command, *flags, env={"TOY_LOG": str(log)})
        return run, len(logged(tmp_path, 0))

    process = background(*command, calls=12)
    process.kill()
    process.wait()
    journal.write_bytes(journal.read_bytes()[:-20])
    kept = journal.read_text().count("\n") - 1
    assert "lacks" in cli("report").out
    run, count = calls("--resume")
    assert (run.code, len(run.tests), run.failed, count) == (1, 20, ["stunt.a_1/toy"], 20 - kept)
    assert calls("--resume")[1] == 0
    stunts(10, {2: "wrong"}, name="cases/a.prototxt")
    run, count = calls("--resume")
    assert (run.failed, count) == (["stunt.a_2/toy"], 10)
    plugin.write_text(plugin.read_text() + "# edited\n")
    assert calls("--resume")[1] == 20
    run, count = calls("--failed")
    assert (list(run.tests), count) == (["stunt.a_2/toy"], 1)


def test_a_journal_never_replaces_another_file(cli, stunts, toy_plugin, write):
    stunts(1)
    notes = write("notes.txt", "mine\n")
    run = cli("run", toy_plugin, "--journal", notes)
    assert (run.code, notes.read_text()) == (2, "mine\n")
