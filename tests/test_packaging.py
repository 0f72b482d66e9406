import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import opcase


@pytest.fixture
def clone(repo, tmp_path):
    """A repository of what a commit of the working tree would hold."""
    ignored = shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__")
    folder = shutil.copytree(repo, tmp_path / "clone", ignore=ignored)
    settings = ["user.name=tests", "user.email=tests@example.invalid", "commit.gpgsign=false"]
    git = ["git", "-C", folder, *(word for setting in settings for word in ("-c", setting))]
    # In a hook of git's, these would point the commands at the real repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--message=all"]):
        subprocess.run([*git, *command], env=env, check=True, stdout=subprocess.DEVNULL)
    return folder


@pytest.mark.slow
def test_a_wheel_built_from_git_runs_the_bundled_cases_anywhere(clone, tmp_path):
    """`pip install git+URL` builds the same wheel, from the tracked files alone."""
    empty, environment = tmp_path / "empty", tmp_path / "venv"
    empty.mkdir()

    def run(*command):
        return subprocess.check_output(command, cwd=empty, text=True)

    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{clone.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"opcase/py.typed", "opcase/include/opcase.h", "opcase/schema.binpb"} <= {*names}
    assert any(name.endswith("LICENSE") for name in names)

    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(*pip, "--python", environment / "bin" / "python", "install", "--no-compile", wheel)
    assert not list(environment.rglob("grpc_tools"))
    command, backends = environment / "bin" / "opcase", ["--backend=numpy", "--backend=native"]
    out = run(command, "run", *backends, "--gtest_filter=*forward.storage*:softmax.*")
    assert re.search(r"OK \] \S+/native", out) and "FAILED" not in out
    schema = Path(run(command, "schema").strip())
    assert schema.is_relative_to(environment) and "message Node" in schema.read_text()


def test_every_public_name_loads():
    assert all(callable(getattr(opcase, name)) for name in opcase.__all__)


def test_the_plugin_and_the_command_line_know_the_same_suffixes():
    import pytest_opcase
    from opcase.files import SUFFIXES

    assert pytest_opcase._SUFFIXES == SUFFIXES


def test_the_command_line_starts_without_numpy():
    code = "import sys, opcase.cli.suites, opcase.schedule.pool; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
