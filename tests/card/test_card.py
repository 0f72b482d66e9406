"""On a second device, a tensor that is left on the host is an error, and memory can be counted."""

import subprocess
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.extras

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built, torchs = tmp_path_factory.mktemp("card") / "libcard.so", Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torchs / 'include'}", f"-L{torchs / 'lib'}"]
    subprocess.run(
        ["g++", *flags, HERE / "card.cpp", "-lc10", "-ltorch_cpu", "-o", built], check=True
    )
    return built


@pytest.fixture(autouse=True)
def card_is_named(library, monkeypatch):
    monkeypatch.setenv("CARD_LIBRARY", str(library))


def test_the_one_line(run_pytest, repo):
    code, output = run_pytest(HERE / "one_line.py", "-p", "no:cacheprovider", cwd=repo)
    assert code == 0, output


def test_case_files(cli, repo):
    plugin = f"--plugin={HERE / 'plugin.py'}"
    run = cli("run", repo / "cases/rms_norm", "--backend=torch", "--device=card", plugin)
    assert run.code == 0 and len(run.passed) > 20, run.out
