"""With --thorough: reruns beside other calls, and with awkward numbers of threads."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

from opcase.call.conventions import frames_in_use
from opcase.call.frame import Frame
from opcase.call.isolation import Switch, switched
from opcase.machine import usable_cores
from opcase.trial.reruns.rerun import CannotRun, FirstCall, Rerun, Reruns

_OTHER_CALLERS = 2
# A race is lost only some of the time.
_ROUNDS = (1, 2, 3)
# Python's threads take turns this often, so that a short kernel is interrupted too.
_TURN_SECONDS = 1e-5
_TURNS = Switch(sys.getswitchinterval, sys.setswitchinterval)
# Primes, which divide hardly any size.
_THREAD_COUNTS = (3, 7)


def _concurrency(first: FirstCall) -> Iterator[Rerun]:
    if not first.rules.thorough or first.framework.is_pure or _uses_tritons_interpreter(first):
        return
    first.needs_spare_memory()
    other = first.variations.other_data() or first.problem
    frames = [first.frame.another() for _ in range(_OTHER_CALLERS)]
    for frame in frames:
        frame.load(other.inputs)
    for _ in first.affordable("concurrency", _ROUNDS):
        yield Rerun(
            f"while {_OTHER_CALLERS} other threads call it on other data",
            around=partial(_calling, frames),
            advice=first.kernel.how_to_decline("concurrency"),
        )


def _uses_tritons_interpreter(first: FirstCall) -> bool:
    """It keeps the running program's state in globals, whatever the kernel does."""
    return "triton.runtime.interpreter" in sys.modules and os.environ.get("TRITON_INTERPRET") == "1"


@contextmanager
def _calling(frames: Sequence[Frame]) -> Iterator[None]:
    """Their outputs are not judged: what they suffer, the judged call suffers too."""
    started, is_over = threading.Barrier(len(frames) + 1), threading.Event()

    def keep_calling(frame: Frame) -> None:
        started.wait()
        with suppress(BaseException):
            while not is_over.is_set():
                frame.call_unwatched()

    threads = [threading.Thread(target=keep_calling, args=[f], daemon=True) for f in frames]
    with switched({_TURNS: _TURN_SECONDS}):
        for thread in threads:
            thread.start()
        try:
            started.wait()
            yield
        finally:
            is_over.set()
            for thread in threads:
                thread.join()


def _thread_counts(first: FirstCall) -> Iterator[Rerun]:
    if not first.rules.thorough or first.framework.is_pure:
        return
    if not first.frame.device.is_host:
        raise CannotRun("only the host's number of threads can be set")
    counts = sorted({*_THREAD_COUNTS, max(usable_cores() + 1, *_THREAD_COUNTS)})
    for count in first.affordable("thread-counts", counts) if first.is_slow else counts:
        yield Rerun(
            f"with {count} threads",
            around=partial(_with_threads, count),
            advice=first.kernel.how_to_decline("thread-counts"),
        )


@contextmanager
def _with_threads(count: int) -> Iterator[None]:
    """In every way that a kernel may learn the count: the variable, OpenMP, BLAS, its library."""
    from unittest.mock import patch

    libraries = {switch: count for frame in frames_in_use() for switch in frame.thread_counts}
    with (
        patch.dict(os.environ, OMP_NUM_THREADS=str(count)),
        switched(libraries),
        _thread_pools(len(sys.modules)).limit(limits=count),
    ):
        yield


@lru_cache(maxsize=1)
def _thread_pools(modules: int) -> Any:
    """Finding them is slow, so they are looked for again only once more has been imported."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


RERUNS: Reruns = {"concurrency": _concurrency, "thread-counts": _thread_counts}
