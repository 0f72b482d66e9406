"""What a kernel does to its process stays with its own test."""

import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from opcase.options import Options
from opcase.schedule.executor import Schedule, start
from waiting import wait_until

# Each test's `act` is a statement for the kernel to run.
UNRULY = """
    import ctypes, os, subprocess, sys, threading, time
    import numpy as np, opcase

    kept = []

    @opcase.kernel("stunt", "unruly")
    def kernel(x, *, act, number):
        if log := os.environ.get("TOY_LOG"):
            with open(log, "a") as calls:
                print(number, os.getpid(), file=calls)
        y = x.copy()
        exec(act)
        return y
"""
WRONG = "print('my words'); y += 1"


@pytest.fixture
def unruly(write, toy_plugin):
    return [toy_plugin, f"--plugin={write('unruly.py', UNRULY)}", "--backend=unruly"]


def numbers(names):
    return sorted(int(name.partition("_")[2].partition("/")[0]) for name in names)


@pytest.mark.parametrize("flags", [[], ["--in-process"]], ids=["worker", "in-process"])
def test_a_kernel_that_forks_answers_once(cli, stunts, unruly, flags):
    returns = "os.fork() and os.wait()"
    exits = "assert os.waitstatus_to_exitcode(os.wait()[1]) == 7 if os.fork() else sys.exit(7)"
    stunts(4, {0: returns, 1: exits, 3: WRONG})
    run = cli("run", *unruly, *flags)
    assert (run.code, numbers(run.passed), numbers(run.failed)) == (1, [0, 1, 2], [3]), run.out
    assert run.out.count("[==========]") == 2


def test_a_kernel_may_do_as_it_likes_with_the_low_descriptors(cli, stunts, unruly):
    acts = [
        "os.close(1)",
        "os.close(0 if os.path.exists('/dev/fd/0') else 2)",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 1)",
        "os.dup2(os.pipe()[1], 1)",
        "sys.stdout.close()",
        "sys.stdout = None",
        "for n in range(3, 10): ctypes.CDLL(None).write(n, b'stray bytes', 11)",
        "os.closerange(3, 10)",
    ]
    stunts(2 * len(acts), dict(enumerate(step for act in acts for step in (act, WRONG))))
    run = cli("run", *unruly)
    assert (run.code, numbers(run.passed)) == (1, list(range(0, 2 * len(acts), 2))), run.out
    assert all("my words" in failure for failure in run.failures.values())


def test_closing_every_descriptor_fails_that_test_alone(cli, stunts, unruly):
    stunts(3, {1: "os.closerange(3, 1000)"})
    run = cli("run", *unruly)
    assert (run.code, numbers(run.passed)) == (1, [0, 2]), run.out
    assert "descriptors were closed" in run.failures["stunt.s_1/unruly"]


@pytest.mark.parametrize(
    "leak",
    [
        "kept.append(np.ones(200 << 20, np.uint8))",
        "kept.extend(os.dup(0) for _ in range(300))",
        "for _ in range(70 + 4 * os.cpu_count()): threading.Timer(60, print).start()",
    ],
    ids=["memory", "descriptors", "threads"],
)
def test_a_leaking_worker_is_replaced(cli, stunts, unruly, tmp_path, leak):
    stunts(5, {2: f"time.sleep(0.05)\\n{leak}"})
    run = cli("run", *unruly, "--no-check=reruns", "--max-memory=512M", env={"TOY_LOG": "log"})
    assert len(run.passed) == 5
    pids = (tmp_path / "log").read_text().split()[1::2]
    assert pids[0] == pids[1] == pids[2] != pids[3] == pids[4]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGHUP], ids=["SIGKILL", "SIGHUP"])
def test_no_process_outlives_the_runner(background, stunts, unruly, ending):
    spawn = "[subprocess.Popen(['sleep', '60'], start_new_session=own) for own in (False, True)]"
    stunts(2, {0: spawn, 1: "ctypes.PyDLL(None).sleep(60)"})
    runner = background("run", *unruly, "--no-check=reruns", calls=2)
    family = psutil.Process(runner.pid).children(recursive=True)
    assert [process.name() for process in family].count("sleep") == 2
    runner.send_signal(ending)
    try:
        wait_until(lambda: all(map(is_gone, family)), 10)
    finally:
        for process in family:
            if not is_gone(process):
                process.kill()


@pytest.mark.skipif(0 < resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048, reason="few files")
def test_a_runner_with_over_a_thousand_open_files(stunts, toy_plugin, executable, tmp_path):
    stunts(2)
    launcher = """if True:
        import os, resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        for _ in range(1100):
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
        os.execv(sys.argv[1], sys.argv[1:])"""
    command = [sys.executable, "-c", launcher, executable, "run", toy_plugin]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "[  PASSED  ] 2 tests" in done.stdout, done.stderr


def test_xfail_covers_a_crash_and_a_timeout_of_its_own_test(cli, write, toy_plugin):
    write(
        "cases/a.prototxt",
        """op_name: "stunt"
        variant { name: "a" param { name: "act" strings: "segfault" } setting { xfail: "known" } }
        variant { name: "unmarked" param { name: "act" strings: "segfault" } }
        variant { name: "hang" param { name: "act" strings: "hang" } setting { xfail: "" } }""",
    )
    run = cli("run", toy_plugin, "--timeout=1")
    assert (run.failed, len(run.passed)) == (["stunt.a_unmarked/toy"], 2), run.out
    assert "expected failure: known" in run.out


def test_a_crash_is_a_finding_with_its_signal_and_stage(stunts, write, repo):
    case = stunts(1, {0: "kept.append(1); len(kept) == 2 and os.abort()"})
    plugins = (str(repo / "tests" / "toy.py"), str(write("unruly.py", UNRULY)))
    with start(Options(plugins=plugins, backends=("unruly",)), Schedule()) as executor:
        (test,), _ = executor.list_tests([os.fspath(case)])
        finding = executor.run_one(test).finding
    assert (finding.cause, finding.kind, finding.stage.rerun) == ("crash", "SIGABRT", "repeat")
