"""A worker process, as its parent sees it."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from typing import Any

from opcase.errors import UsageError
from opcase.options import Options
from opcase.records import Result, Test
from opcase.schedule.channel import Board, Channel, take_printed
from opcase.schedule.postmortem import describe_death

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_DAMAGE_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)


class InternalError(Exception):
    """opcase itself failed in a worker."""


class Worker:
    def __init__(self, options: Options, threads: int | None, timeout: float) -> None:
        # The tests that were sent and have no result yet, with their indices.
        self.pending: deque[tuple[int, Test]] = deque()
        self.is_ready, self._previous = False, ""
        self.last_heard = time.monotonic()
        self._timeout, self._options = timeout, options
        self._printed, self._board_file = _scratch_file(), _scratch_file()
        fcntl.fcntl(self._printed, fcntl.F_SETFL, os.O_APPEND)
        self._board = Board(self._board_file)
        limits = dict.fromkeys(_THREAD_VARIABLES, str(threads)) if threads else {}
        # Left to itself, JAX in the first worker takes most of a GPU's memory from the others.
        limits["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        ours, theirs = socket.socketpair()
        with theirs:
            shared = (theirs.fileno(), self._board_file)
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-uPm",
                    "opcase.schedule.worker_main",
                    *map(str, (*shared, os.getpid())),
                ],
                stdin=subprocess.DEVNULL,
                stdout=self._printed,
                stderr=self._printed,
                pass_fds=shared,
                env=limits | dict(os.environ),
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self.channel = Channel(ours)
        self.send(options, sys.path)

    def fileno(self) -> int:
        return self.channel.socket.fileno()

    def send(self, *message: Any) -> None:
        with suppress(ConnectionError):  # the next receive finds out why
            self.channel.send(*message)

    def give(self, batch: list[tuple[int, Test]], memory_share: int | None) -> None:
        if not self.pending:
            self.last_heard = time.monotonic()
        self.pending += batch
        self.send("run", [test for _, test in batch], memory_share)

    def receive(self) -> tuple[str, Any]:
        """Raises EOFError if the process has died."""
        kind, payload = self.channel.receive()
        self.last_heard = time.monotonic()
        if kind == "misuse":
            raise UsageError(payload)
        if kind == "broken":
            raise InternalError(payload)
        if kind == "result":
            self._previous = payload.name
        self.is_ready = True
        return kind, payload

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def overdue(self) -> str:
        """What has run past its time, if anything."""
        now, (started, _) = time.monotonic(), self._board.read()
        # Imports and references are not the kernel's time, yet they too may hang.
        patience = max(60.0, 10 * self._timeout)
        if self._timeout and started and now - started > self._timeout:
            return f"the kernel did not return within the timeout of {self._timeout:g} s"
        if self._timeout and not started and now - self.last_heard > patience:
            return f"no progress outside the kernel for {patience:g} s, ten times the timeout"
        return ""

    def postmortem(self, overdue: str = "") -> tuple[str, str]:
        """End the process if need be. Returns what happened, and what it had printed."""
        started, stage = self._board.read()
        if overdue:
            self._process.send_signal(signal.SIGABRT)  # which makes it print its stack
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._kill()
        who = "the kernel" if started else "the worker"
        return describe_death(
            who, self._process.returncode, overdue, stage, take_printed(self._printed)
        )

    def failed_result(self, test: Test, overdue: str) -> Result:
        seconds, in_kernel = time.monotonic() - self.last_heard, self._board.read()[0]
        message, printed = self.postmortem(overdue)
        is_damaged = not overdue and -self._process.returncode in _DAMAGE_SIGNALS
        if is_damaged and self._previous and not in_kernel:
            message += (
                "\nno kernel was running, so an earlier call may have damaged the process's "
                f"memory; the test before this one was {self._previous}"
            )
        result = Result.of(test, "failed", "timeout" if overdue else "crash", message)
        result.seconds = seconds
        if printed:
            result.extras["printed"] = printed
        return result

    def failed_start(self, overdue: str = "") -> UsageError:
        message, printed = self.postmortem(overdue)
        loading = " ".join((*self._options.plugins, *self._options.libraries)) or "its plugins"
        return UsageError(f"while loading {loading}, {message}\n{printed}".rstrip())

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self._kill()
        self.channel.socket.close()
        os.close(self._printed)
        os.close(self._board_file)


def _scratch_file() -> int:
    descriptor, path = tempfile.mkstemp(prefix="opcase-")
    os.unlink(path)
    return descriptor
