import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from waiting import wait_until


@pytest.fixture
def start_cluster(tmp_path):
    """Starts a scheduler and workers on loopback, which work in a folder of their own.

    It returns the scheduler's address, its process and the workers' processes.
    """
    folder, dask = tmp_path / "elsewhere", str(Path(sys.executable).with_name("dask"))
    about = folder / "scheduler.json"
    common = [
        f"--scheduler-file={about}",
        "--host=127.0.0.1",
        "--no-dashboard",
        "--dashboard-address=127.0.0.1:0",
    ]
    processes = []

    def start(*flags, workers=1, worker_flags=(), env=()):
        folder.mkdir()
        variables = {**os.environ, "TOY_LOG": str(tmp_path / "calls.log"), "TMPDIR": str(folder)}
        commands = [["scheduler", "--port=0"]]
        commands += [
            ["worker", "--nthreads=1", "--no-nanny", *worker_flags] for _ in range(workers)
        ]
        for command in commands:
            processes.append(
                subprocess.Popen(
                    [dask, *command, *common, *flags],
                    cwd=folder,
                    env=variables | dict(env),
                    stderr=subprocess.DEVNULL,
                )
            )
        wait_until(lambda: about.exists() and about.read_text().endswith("}"))
        return json.loads(about.read_text())["address"], processes[0], processes[1:]

    yield start
    for process in processes:
        process.kill()
        process.wait()
