"""What a worker and its parent share: a message socket, and a board that outlives a crash."""

import mmap
import os
import pickle
import socket
import struct
import time
from typing import Any

_LENGTH = struct.Struct("!Q")
_BOARD = struct.Struct("d248s")
_MOST_PRINTED = 1 << 15


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, *message: Any) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self) -> Any:
        """Raises EOFError once the other side is gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            try:
                piece = self.socket.recv(count - len(data))
            except ConnectionError:
                piece = b""
            if not piece:
                raise EOFError
            data += piece
        return data


class Board:
    """When the worker's current call of a kernel began, and which call it is."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _BOARD.size)
        self._memory = mmap.mmap(descriptor, _BOARD.size)

    def post(self, stage: str | None) -> None:
        _BOARD.pack_into(
            self._memory, 0, 0 if stage is None else time.monotonic(), (stage or "").encode()
        )

    def read(self) -> tuple[float, str]:
        """The start is 0 between calls."""
        started, stage = _BOARD.unpack_from(self._memory)
        return started, stage.rstrip(b"\0").decode(errors="replace")


def take_printed(descriptor: int) -> str:
    """Empty the file that a worker prints to. Of a flood, both ends are kept."""
    size = os.fstat(descriptor).st_size
    if not size:
        return ""
    if size <= 2 * _MOST_PRINTED:
        text = os.pread(descriptor, size, 0)
    else:
        head, tail = (os.pread(descriptor, _MOST_PRINTED, at) for at in (0, size - _MOST_PRINTED))
        text = b"%s\n... %d bytes left out ...\n%s" % (head, size - 2 * _MOST_PRINTED, tail)
    os.ftruncate(descriptor, 0)
    return text.decode(errors="replace").rstrip()
