"""A worker process: it answers its parent's requests until the parent is gone."""

import ctypes
import faulthandler
import itertools
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from opcase.errors import UsageError
from opcase.schedule.channel import Board, Channel, take_printed

_PR_SET_PDEATHSIG = 1
_UNBUFFERED = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main(connection: int, board: int, parent: int) -> NoReturn:
    libc = ctypes.CDLL(None)
    _die_with(parent, libc)
    faulthandler.enable()
    os.environ["OPCASE_WORKER"] = str(os.getpid())
    with suppress(ValueError, AttributeError):
        # What a kernel prints just before it crashes must not be lost in a buffer.
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _UNBUFFERED, ctypes.c_size_t(0))
        # Giving each freed array back to the system costs a page fault for every page of the next.
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 27)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)
    os.set_inheritable(connection, False)
    channel = Channel(socket.socket(fileno=connection))
    try:
        _serve(channel, Board(board))
    except UsageError as error:
        channel.send("misuse", str(error))
    except (EOFError, ConnectionError):
        pass
    except Exception:
        channel.send("broken", traceback.format_exc())
    sys.exit(0)


def _die_with(parent: int, libc: ctypes.CDLL) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform == "linux" and libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL) == 0:
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


def _serve(channel: Channel, board: Board) -> None:
    from opcase.harness.service import Service
    from opcase.harness.session import Session

    options, sys.path[:] = channel.receive()
    service = Service(Session(options, board.post))
    channel.send("ready", take_printed(1))
    while True:
        method, *arguments = channel.receive()
        if method == "run":
            tests, service.session.memory_share = arguments
            for test in tests:
                result = service.run(test)
                if printed := take_printed(1):
                    result.extras["printed"] = printed
                channel.send("result", result)
                if result.spoils_process(options.device):
                    return
            service.session.release()
            continue
        answer = getattr(service, method)(*arguments)
        if isinstance(answer, Iterator):
            while chunk := list(itertools.islice(answer, 2000)):
                channel.send("part", chunk)
            answer = []
        take_printed(1)
        channel.send("answer", answer)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
