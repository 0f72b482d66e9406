"""A Dask cluster runs the client's code, and its troubles end in a report."""

import json
import subprocess

import pytest

from waiting import wait_until

pytestmark = pytest.mark.extras

COPY = """
    #include <opcase.h>
    #include <gain.h>
    #include <bias.h>
    #ifndef ERROR
    #define ERROR 0
    #endif

    float zero(void);

    static OpcaseStatus run(OpcaseCall *call) {
      const float *x = (const float *)call->inputs[0]->data;
      float *y = (float *)call->outputs[0]->data;
      for (int64_t i = 0; i < opcase_size(call->inputs[0]); i++)
        y[i] = GAIN * x[i] + BIAS + ERROR + zero();
      return OPCASE_OK;
    }

    OPCASE_LIBRARY({"stunt", BACKEND, run})
"""


def wait_for_a_worker(address):
    import distributed

    with distributed.Client(address, set_as_default=False) as client:
        client.wait_for_workers(1, timeout=90)


def test_workers_compile_with_the_clients_flags(cli, stunts, write, toy_plugin, start_cluster):
    address, _, _ = start_cluster(env={"CFLAGS": "-DERROR=0", "CXXFLAGS": "-DERROR=1"})
    stunts(1)
    plain = COPY.replace("float zero(void);", "static float zero(void) { return 0; }")
    plain = plain.replace("<gain.h>", '"own/gain.h"').replace("<bias.h>", '"more/bias.h"')
    write("own/gain.h", "#define GAIN 1\n")
    write("more/bias.h", "#define BIAS 0\n")
    libraries = [
        write("wrong.c", plain.replace("BACKEND", '"wrong"')),
        write("right.cpp", plain.replace("BACKEND", '"right"')),
    ]
    flags = [toy_plugin, "--scheduler", address, "--no-check=reruns"]
    run = cli(
        "run",
        *flags,
        *(f"--library={library}" for library in libraries),
        "--backend=wrong",
        "--backend=right",
        env={"CFLAGS": "-DERROR=1"},
    )
    assert (run.failed, run.passed) == (["stunt.s_0/wrong"], ["stunt.s_0/right"]), run.out

    # The paths are relative, so the worker finds nothing unless it is sent.
    zero = write("zero.c", "float zero(void) { return 0; }")
    for command in (["cc", "-c", "-fPIC", "zero.c"], ["ar", "rc", "more/libzero.a", "zero.o"]):
        subprocess.run(command, cwd=zero.parent, check=True)
    write("linked.c", COPY.replace("BACKEND", '"linked"'))
    env = {"CFLAGS": "-isystem own -Lmore -lzero", "C_INCLUDE_PATH": "more"}
    run = cli("run", *flags, "--library=linked.c", "--backend=linked", env=env)
    assert run.passed == ["stunt.s_0/linked"], run.out


def test_workers_get_late_imports_and_no_other_modules(
    cli, stunts, write, toy_plugin, start_cluster
):
    address, _, _ = start_cluster()
    stunts(1)
    write(
        "plugins/entry.py",
        """
        import importlib, pathlib, sys, opcase

        sys.path.append(str(pathlib.Path(__file__).with_name("vendor")))

        @opcase.kernel("stunt", "late")
        def kernel(x):
            import beside, vendored, on_the_path
            from package import inner
            assert not pathlib.Path(__file__).parents[1].joinpath("private.py").exists()
            return x * importlib.import_module(f"for_{x.dtype}").GAIN + inner.BIAS
        """,
    )
    write("plugins/beside.py", "import second_hand")
    write("plugins/package/inner.py", "from .sibling import BIAS")
    write("plugins/package/sibling.py", "BIAS = 0")
    write("for_float32.py", "GAIN = 1")
    for empty in ("plugins/second_hand", "plugins/vendor/vendored", "src/on_the_path", "private"):
        write(f"{empty}.py", "pass")
    flags = [toy_plugin, "--plugin=plugins/entry.py", "--backend=late", "--scheduler", address]
    run = cli("run", *flags, env={"PYTHONPATH": "src"})
    assert run.passed == ["stunt.s_0/late"], run.out


def test_a_worker_has_its_own_memory_limit(cli, write, toy_plugin, start_cluster):
    address, _, _ = start_cluster(worker_flags=["--memory-limit=1000MiB"])
    write("cases/a.prototxt", 'op_name: "stunt" size { name: "n" ints: 1000000000000 }')
    (message,) = cli("run", toy_plugin, "--scheduler", address).failures.values()
    assert "over the limit of 900 MiB" in message


def test_an_adaptive_cluster_starts_from_no_workers(cli, stunts, toy_plugin, tmp_path):
    import distributed

    stunts(3)
    with distributed.LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        local_directory=str(tmp_path / "elsewhere"),
    ) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        run = cli("run", toy_plugin, "--scheduler", cluster.scheduler_address)
    assert (run.code, len(run.passed)) == (0, 3), run.out


@pytest.mark.parametrize(
    ("victim", "words"), [("worker", "had no worker for 2 s"), ("scheduler", "was lost")]
)
def test_a_lost_cluster_fails_the_rest_and_reports(
    background, stunts, toy_plugin, start_cluster, tmp_path, monkeypatch, victim, words
):
    address, scheduler, (worker,) = start_cluster()
    wait_for_a_worker(address)
    stunts(8, {5: "hang"})
    flags = ["--no-check=reruns", "--scheduler", address, "--gtest_output=json:r.json"]
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT", "2s")
    client = background("run", toy_plugin, *flags, calls=1)
    output, log = tmp_path / "output.txt", tmp_path / "calls.log"
    wait_until(lambda: "\n5 " in log.read_text() and "OK" in output.read_text())
    {"worker": worker, "scheduler": scheduler}[victim].kill()
    assert client.wait(40) == 1
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["tests"] == 8 and 0 < report["failures"] < 8
    printed = output.read_text()
    assert words in printed and "Traceback" not in printed, printed
    assert victim == "scheduler" or "waiting up to 2 s" in printed
