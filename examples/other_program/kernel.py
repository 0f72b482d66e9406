"""A kernel that is a program of its own, and may be in any language."""

import subprocess
from pathlib import Path

import numpy as np

import opcase

PROGRAM = Path(__file__).with_name("program")


@opcase.kernel("scaled_norm", backend="program", dtypes=["float32"])
def scaled_norm(x, weight, *, eps):
    command = [PROGRAM, *map(str, x.shape), repr(eps)]
    # If it fails, so does the test, which then shows what it wrote to its standard error.
    done = subprocess.run(
        command, input=weight.tobytes() + x.tobytes(), stdout=subprocess.PIPE, check=True
    )
    return np.frombuffer(done.stdout, np.float32).reshape(x.shape)
