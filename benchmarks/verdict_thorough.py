"""Run --thorough on the right kernels of verdict_outside.py, and print every failure.

    python benchmarks/verdict_thorough.py [ops libraries]

The reruns that take longest are left out, and for the libraries so are the large sizes.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from runner_speed import OPCASE

SOURCES = {
    "ops": ("verdict_user_ops", ["--no-check=concurrency,thread-counts"]),
    "libraries": (
        "verdict_libraries",
        ["--no-check=concurrency,thread-counts,history", "-k", "not thorough_size"],
    ),
}

if __name__ == "__main__":
    for source in sys.argv[1:] or SOURCES:
        name, flags = SOURCES[source]
        plugin = importlib.import_module(name)
        with tempfile.TemporaryDirectory() as folder:
            for op in (*plugin.TUNED, *plugin.HELD_OUT):
                Path(folder, f"{op}.prototxt").write_text(f'op_name: "{op}"')
            command = [OPCASE, "run", ".", "--plugin", plugin.__file__, "--thorough", *flags]
            subprocess.run([*command, "-j", "auto", "--gtest_brief"], cwd=folder, check=False)
