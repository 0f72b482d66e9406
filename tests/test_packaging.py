import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import opcase


@pytest.mark.slow
def test_a_wheel_and_a_git_install_run_the_bundled_cases_anywhere(repo, tmp_path):
    def run(*command):
        return subprocess.run(
            command, cwd=empty, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    empty, environment = tmp_path / "empty", tmp_path / "venv"
    empty.mkdir()
    pip = [sys.executable, "-m", "pip", "--quiet"]
    # A build writes the schema into its sources, which other tests are reading.
    ignored = shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__", "*.binpb")
    sources = shutil.copytree(repo, tmp_path / "sources", ignore=ignored)
    run(*pip, "wheel", "--no-deps", "-w", tmp_path, sources)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"opcase/py.typed", "opcase/include/opcase.h", "opcase/schema.binpb"} <= {*names}
    assert any(name.endswith("LICENSE") for name in names)
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    install = [*pip, "--python", environment / "bin" / "python", "install", "--no-compile"]
    for source in ([wheel], ["--force-reinstall", "--no-deps", f"git+{repo.as_uri()}"]):
        run(*install, *source)
        backends = ["--backend=numpy", "--backend=native"]
        out = run(
            environment / "bin" / "opcase",
            "run",
            *backends,
            "--gtest_filter=*forward.storage*:softmax.*",
        )
        assert "/native" in out and "FAILED" not in out
        schema = Path(run(environment / "bin" / "opcase", "schema").strip())
        assert schema.is_relative_to(environment) and "message Node" in schema.read_text()
    assert not list(environment.rglob("grpc_tools"))


def test_every_public_name_loads():
    assert all(callable(getattr(opcase, name)) for name in opcase.__all__)


def test_the_plugin_and_the_command_line_know_the_same_suffixes():
    import pytest_opcase
    from opcase.files import SUFFIXES

    assert pytest_opcase._SUFFIXES == SUFFIXES


def test_the_command_line_starts_without_numpy():
    code = "import sys, opcase.cli.suites, opcase.schedule.pool; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
