import itertools
import os
from pathlib import Path

import pytest

import opcase

_numbers = itertools.count()


@pytest.fixture
def on_device(write):
    """The one point of a case, to be run in this process with a --device."""

    def case(device, text='op_name: "abs" size { name: "dims" ints: 5 }', settings=""):
        write("pyproject.toml", f'[tool.opcase]\ndevice = "{device}"\n{settings}')
        (point,) = opcase.load(write("case.prototxt", text))
        return point

    return case


@pytest.fixture
def declared():
    """Declares a class as a device, and returns its name."""

    def name_of(board):
        name = f"board{next(_numbers)}"
        opcase.device(name)(board)
        return name

    return name_of


@pytest.fixture
def without_torch(write):
    """The variables with which a command cannot import PyTorch."""
    folder = write("site/sitecustomize.py", "import sys; sys.modules['torch'] = None").parent
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])])}
