"""Running tests on a Dask cluster whose workers share no folder with the client.

Each Dask thread drives one worker process of ours, so a kernel's crash never reaches Dask.
"""

import itertools
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opcase.errors import UsageError
from opcase.files import write_bytes
from opcase.options import Options, is_plugin_file
from opcase.records import Result, Test
from opcase.schedule.executor import Executor, Results, Schedule
from opcase.schedule.pool import Pool

GPU_RESOURCE = "GPU"
_PATIENCE = 30
_LARGEST_BATCH = 24

# Contents by the client's absolute path.
Files = dict[str, bytes]


@dataclass(frozen=True)
class _Job:
    """What all the batches of one run share."""

    key: str
    options: Options
    timeout: float
    folder: str
    code: Files


class Cluster(Executor):
    is_serial = False

    def __init__(self, options: Options, schedule: Schedule) -> None:
        try:
            import distributed
        except ModuleNotFoundError:
            raise UsageError(
                "--scheduler needs Dask, which opcase's `dask` extra installs"
            ) from None
        try:
            self._client = distributed.Client(schedule.scheduler, timeout=10, set_as_default=False)
            self._client.wait_for_workers(1, timeout=_PATIENCE)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"cannot use the scheduler at {schedule.scheduler}: {error}") from None
        self._resources = None if options.device == "cpu" else {GPU_RESOURCE: 1}
        offered = (
            self._client.run(_resources_of).values() if self._resources else [{GPU_RESOURCE: 1}]
        )
        if not any(GPU_RESOURCE in resources for resources in offered):
            self._client.close()
            raise UsageError(
                f"--device {options.device} needs a worker with --resources {GPU_RESOURCE}=1"
            )
        # The client lists the tests itself, and need not have the device.
        self._local = Pool(replace(options, device="cpu"), Schedule(timeout=schedule.timeout))
        self._job = _Job(uuid.uuid4().hex, options, schedule.timeout, os.getcwd(), {})

    def ask(self, method: str, *arguments: Any) -> Any:
        return self._local.ask(method, *arguments)

    def run(self, tests: Sequence[Test]) -> Results:
        import distributed

        job = replace(
            self._job, code=_contents([*self.ask("code_files"), *_proto_files(self._job.options)])
        )
        threads = max(sum(self._client.nthreads().values()), 1)
        batches = _batches(tests, min(max(len(tests) // (8 * threads), 1), _LARGEST_BATCH))
        running: dict[Any, list[int]] = {}
        finished = distributed.as_completed(loop=self._client.loop)
        try:
            while True:
                for indices in itertools.islice(batches, 3 * threads - len(running)):
                    future = self._submit(job, [tests[index] for index in indices])
                    running[future] = indices
                    finished.add(future)
                if not running:
                    return
                future = next(finished)
                indices = running.pop(future)
                try:
                    results = future.result()
                except distributed.KilledWorker as error:
                    results = [Result.of(tests[i], "failed", "crash", str(error)) for i in indices]
                yield from zip(indices, results, strict=True)
        finally:
            with suppress(Exception):
                self._client.cancel(list(running))

    def _submit(self, job: _Job, batch: list[Test]) -> Any:
        named = {test.file for test in batch if test.file}
        files = _contents([file for case in named for file in self.ask("case_files", case)])
        return self._client.submit(
            _Batch(job, files, batch), key=f"opcase-{uuid.uuid4().hex}", resources=self._resources
        )

    def close(self) -> None:
        self._local.close()
        with suppress(Exception):
            self._client.run(_forget, self._job.key, on_error="ignore", wait=False)
        self._client.close()


def _batches(tests: Sequence[Test], size: int) -> Iterator[list[int]]:
    for start in range(0, len(tests), size):
        yield list(range(start, min(start + size, len(tests))))


def _proto_files(options: Options) -> list[str]:
    """A fork's schema may import any of the files beside it."""
    return [str(file) for proto in options.protos for file in Path(proto).parent.rglob("*.proto")]


def _contents(files: Sequence[str]) -> Files:
    """A file that cannot be read is left out, and its test then says that it is missing."""
    contents = {}
    for file in files:
        with suppress(OSError):
            contents[os.path.abspath(file)] = Path(file).read_bytes()
    return contents


# The rest runs on Dask's workers.

_mirrors: dict[tuple[str, int], "_Mirror"] = {}


class _Mirror:
    """A private folder that stands in for the client's file system, and a worker process in it."""

    def __init__(self, job: _Job) -> None:
        self.root, self._folder = os.path.realpath(tempfile.mkdtemp(prefix="opcase-")), job.folder
        self.add(job.code)
        options = replace(
            job.options,
            plugins=tuple(self.path(p) if is_plugin_file(p) else p for p in job.options.plugins),
            libraries=tuple(map(self.path, job.options.libraries)),
            protos=tuple(map(self.path, job.options.protos)),
            import_roots=tuple(map(self.path, job.options.import_roots)),
        )
        self.pool = Pool(options, Schedule(timeout=job.timeout), threads=1)

    def path(self, theirs: str) -> str:
        return self.root + os.path.normpath(os.path.join(self._folder, theirs))

    def add(self, files: Files) -> None:
        for file, content in files.items():
            if not os.path.exists(self.path(file)):
                write_bytes(self.path(file), content)


@dataclass(frozen=True)
class _Batch:
    """A callable rather than arguments, which Dask would search for its own keys."""

    job: _Job
    files: Files
    tests: list[Test]

    def __call__(self) -> list[Result]:
        key = (self.job.key, threading.get_ident())
        for stale in [other for other in _mirrors if other[1] == key[1] and other != key]:
            _close(stale)
        mirror = _mirrors[key] = _mirrors.get(key) or _Mirror(self.job)
        mirror.add(self.files)
        moved = [test._replace(file=test.file and mirror.path(test.file)) for test in self.tests]
        results = []
        for index, result in mirror.pool.run(moved):
            result.file = self.tests[index].file
            message = result.message.replace(moved[index].file, result.file)
            result.message = message.replace(mirror.root, "")
            results.append(result)
        return results


def _resources_of(dask_worker: Any) -> dict[str, float]:
    return dict(dask_worker.state.total_resources)


async def _forget(job: str) -> None:
    for key in [key for key in _mirrors if key[0] == job]:
        _close(key)


def _close(key: tuple[str, int]) -> None:
    if mirror := _mirrors.pop(key, None):
        mirror.pool.close()
        shutil.rmtree(mirror.root, ignore_errors=True)
