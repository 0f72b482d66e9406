"""A device whose handles are opaque, whose queue runs only when it is waited for, and that fails
on cue."""

import os
from pathlib import Path

import numpy as np

import opcase
from waiting import wait_until


class Block:
    def __init__(self, size):
        self.bytes = np.zeros(size, np.uint8)


class Board:
    def __init__(self, index):
        if index > 1 or Path("unplugged").exists():
            raise RuntimeError(f"no board in slot {index}")
        self.index, self.live, self.stream = index, set(), []
        type(self).latest = self

    def allocate(self, size):
        self.live.add(block := Block(size))
        return block

    def free(self, block):
        self.live.remove(block)

    def copy_in(self, block, data):
        block.bytes[:] = data

    def copy_out(self, block, data):
        data[:] = block.bytes

    def synchronize(self):
        while self.stream:
            self.stream.pop(0)()


class BoardWithDelays(Board):
    def queue_delay(self, seconds):
        pass

    def queue_copy(self, to, source, size):
        self.stream.append(lambda: np.copyto(to.bytes[:size], source.bytes[:size]))


def view(tensor, more=0):
    """What the board's own code sees. `more` lengthens the first axis."""
    shape = (tensor.shape[0] + more, *tensor.shape[1:])
    strides = [step * tensor.itemsize for step in tensor.strides]
    return np.ndarray(shape, tensor.dtype, tensor.handle.bytes, tensor.offset, strides)


def absolute(x, *, out):
    x.device.stream.append(lambda: np.abs(view(x), out=view(out[0])))


def as_plugin():
    """Declares the board, and a kernel that is right but for what the variable BOARD asks for."""

    @opcase.device("board")
    class Logged(Board):
        def close(self):
            with open("closed.log", "a") as log:
                print(self.index, len(self.live), file=log)

    @opcase.kernel("abs", "on_board", device="board")
    def kernel(x, *, out):
        if os.environ.get("BOARD") == "unplugs" and x.size == 3:
            Path("unplugged").touch()
            x.device.stream.append(lambda: 1 / 0)
        if os.environ.get("BOARD") == "second is bad":
            # Or the first worker might finish all the tests before the second has started.
            Path(f"called {x.device.index}").touch()
            wait_until(lambda: Path(f"called {1 - x.device.index}").exists())
            if x.device.index:
                return
        absolute(x, out=out)
