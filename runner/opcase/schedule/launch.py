"""Starting a worker's process. It learns what it is for from its first message."""

import fcntl
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Pipe

from opcase.schedule.traces import CurrentCall


class Launched:
    """A worker's keeper, the connection to the worker, and the traces that it leaves."""

    def __init__(self) -> None:
        self.printed, path = tempfile.mkstemp(prefix="opcase-")
        os.unlink(path)
        fcntl.fcntl(self.printed, fcntl.F_SETFL, os.O_APPEND)
        self.connection, theirs = Pipe()
        with theirs, tempfile.TemporaryFile() as current_call:
            self.current_call = CurrentCall(current_call.fileno())
            shared = (theirs.fileno(), current_call.fileno())
            arguments = map(str, (*shared, os.getpid()))
            self.keeper = subprocess.Popen(
                [sys.executable, "-uPm", "opcase.schedule.worker_main", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self.printed,
                stderr=self.printed,
                pass_fds=shared,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )

    def kill(self) -> None:
        self.keeper.terminate()
        self.keeper.wait()

    def close(self) -> None:
        self.kill()
        self.connection.close()
        os.close(self.printed)


_ahead: list[Launched] = []


def launch() -> Launched:
    return _ahead.pop() if _ahead else Launched()


def launch_ahead() -> None:
    """Let the first worker start up while this process does. Unused, it ends when we do."""
    _ahead.append(Launched())
