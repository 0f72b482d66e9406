"""One suite gives the same verdicts however it is spread out."""

import subprocess
from collections import Counter

import junitparser
import psutil
import pytest

from waiting import wait_until

ACTS = {3: "wrong", 20: "raise", 31: "segfault"}
EXPECTED = {f"stunt.s_{n}/toy": "failed" if n in ACTS else "passed" for n in range(60)} | {
    "stunt.data/toy": "passed",
    "stunt.broken/toy": "failed",
    "unique.other/toy": "skipped",
}


@pytest.fixture
def suite(stunts, write, repo):
    stunts(60, ACTS, seconds=0.01)
    write("cases/x.bin", bytes(range(8)))
    write(
        "cases/data.prototxt", 'op_name: "stunt" input { id: "x" shape { dims: 2 } path: "x.bin" }'
    )
    write("cases/broken.prototxt", 'op_name: "stunt"\ninptu {}')
    write("cases/other.prototxt", 'op_name: "unique" unique_param { anything: 1 }')
    write("plugins/helper.py", (repo / "tests" / "toy.py").read_text())
    write("plugins/entry.py", "import helper\n")
    return "--plugin=plugins/entry.py"


def verdicts(path):
    """Read as a CI system would. A test that appears twice is an error."""
    cases = [case for suite in junitparser.JUnitXml.fromfile(str(path)) for case in suite]
    names = [c.name if "." in c.name else f"{c.classname}.{c.name}" for c in cases]
    assert max(Counter(names).values()) == 1
    statuses = ["passed" if c.is_passed else "skipped" if c.is_skipped else "failed" for c in cases]
    return dict(zip(names, statuses, strict=True))


@pytest.mark.parametrize("jobs", [1, 2])
def test_on_one_machine(cli, suite, tmp_path, jobs):
    assert cli("run", suite, "-j", jobs, "--gtest_output=xml:r.xml").code == 1
    assert verdicts(tmp_path / "r.xml") == EXPECTED


def test_in_three_shards(cli, suite, tmp_path):
    for index in range(3):
        assert ("Incomplete" in cli("report").out) == (index > 0)
        run = cli("run", suite, env={"GTEST_TOTAL_SHARDS": "3", "GTEST_SHARD_INDEX": str(index)})
        assert len(run.tests) == 21
    assert cli("report", "--gtest_output=xml:r.xml").code == 1
    assert verdicts(tmp_path / "r.xml") == EXPECTED


def test_under_xdist(run_pytest, suite, tmp_path):
    flags = ["-n2", "--opcase-plugin=plugins/entry.py", "--opcase-workers", "--junitxml=r.xml"]
    run_pytest("cases", *flags)
    assert verdicts(tmp_path / "r.xml") == EXPECTED


@pytest.mark.extras
def test_on_dask_with_a_worker_killed_halfway(background, cli, suite, start_cluster, tmp_path):
    address, _, workers = start_cluster(workers=2)
    client = background("run", suite, "--scheduler", address, "--gtest_output=xml:r.xml", calls=100)
    wait_until(lambda: psutil.Process(workers[0].pid).children())
    shipped = {file.name for file in (tmp_path / "elsewhere").rglob("*")}
    assert {"entry.py", "helper.py", "s.prototxt", "x.bin"} <= shipped
    workers[0].kill()
    assert client.wait(120) == 1
    assert verdicts(tmp_path / "r.xml") == EXPECTED
    assert workers[1].poll() is None
    assert (
        "\n  cases/broken.prototxt:2: Node has no field inptu"
        in (tmp_path / "output.txt").read_text()
    )
    no_gpu = cli("run", suite, "--scheduler", address, "--device=cuda")
    assert no_gpu.code == 2 and "--resources GPU=1" in no_gpu.out


@pytest.mark.extras
def test_on_dask_over_tls(cli, stunts, toy_plugin, start_cluster, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    flags = [f"--tls-ca-file={certificate}", f"--tls-cert={certificate}", f"--tls-key={key}"]
    variables = {"CA_FILE": certificate, "CLIENT__CERT": certificate, "CLIENT__KEY": key}
    env = {f"DASK_DISTRIBUTED__COMM__TLS__{name}": str(path) for name, path in variables.items()}
    stunts(3, {1: "wrong"})
    address, _, _ = start_cluster("--protocol=tls", *flags)
    assert address.startswith("tls://")
    run = cli("run", toy_plugin, "--scheduler", address, env=env)
    assert (len(run.passed), run.failed) == (2, ["stunt.s_1/toy"]), run.out
    without = cli("run", toy_plugin, "--scheduler", address)
    assert without.code == 2 and "TLS" in without.out
