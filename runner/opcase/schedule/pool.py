"""Long-lived worker processes. A crash or a hang costs one test and one worker."""

import select
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from opcase.options import Options, usable_cores
from opcase.records import NEEDS_ROOM, Result, Test
from opcase.schedule.executor import Executor, Results, Schedule
from opcase.schedule.worker import Worker

_TICK = 0.05
_LARGEST_BATCH = 32


class Pool(Executor):
    def __init__(self, options: Options, schedule: Schedule, threads: int | None = None) -> None:
        self._options, self._schedule = options, schedule
        self.is_serial = schedule.jobs == 1
        self._threads = threads if self.is_serial else max(usable_cores() // schedule.jobs, 1)
        # They start together, so that their imports overlap.
        self._workers = [self._new_worker() for _ in range(min(schedule.jobs, usable_cores()))]

    def _new_worker(self) -> Worker:
        return Worker(self._options, self._threads, self._schedule.timeout)

    def ask(self, method: str, *arguments: Any) -> Any:
        self._workers = self._workers or [self._new_worker()]
        worker, parts = self._workers[0], []
        try:
            if not worker.is_ready:
                self._next_message(worker)
            worker.send(method, *arguments)
            while (message := self._next_message(worker))[0] == "part":
                parts += message[1]
        except EOFError:
            raise worker.failed_start() from None
        return parts or message[1]

    def _next_message(self, worker: Worker) -> tuple[str, Any]:
        while True:
            # Asked before the wait, so that a worker's last words are read before it is given up.
            has_exited = worker.has_exited
            if select.select([worker], [], [], _TICK)[0]:
                return worker.receive()
            if (overdue := "" if worker.is_ready else worker.overdue()) or has_exited:
                raise worker.failed_start(overdue)

    def run(self, tests: Sequence[Test]) -> Results:
        jobs, large = self._schedule.jobs, []
        share = None if jobs == 1 else self._options.limits.memory // jobs
        try:
            for index, result in self._drain(_Queue(tests, range(len(tests))), jobs, share):
                if result.cause == NEEDS_ROOM:
                    large.append(index)
                else:
                    yield index, result
            yield from self._drain(_Queue(tests, large), 1, None)
        finally:
            for worker in [worker for worker in self._workers if worker.pending]:
                self._retire(worker)

    def _drain(self, queue: "_Queue", jobs: int, share: int | None) -> Iterator[tuple[int, Result]]:
        while queue or any(worker.pending for worker in self._workers):
            while len(self._workers) < min(jobs, len(queue)):
                self._workers.append(self._new_worker())
            for worker in self._workers[:jobs]:
                # One batch ahead, so that a worker never waits for its parent.
                may_take = len(worker.pending) <= (len(queue) > 4 * _LARGEST_BATCH * jobs)
                if queue and worker.is_ready and may_take:
                    worker.give(queue.take(jobs), share)
            busy = [worker for worker in self._workers if worker.pending or not worker.is_ready]
            readable = select.select(busy, [], [], _TICK)[0]
            for worker in busy:
                if ended := self._attend(worker, worker in readable, queue):
                    yield ended

    def _attend(self, worker: Worker, readable: bool, queue: "_Queue") -> tuple[int, Result] | None:
        overdue = ""
        try:
            if readable:
                kind, result = worker.receive()
                if kind != "result":
                    return None
                index, _ = worker.pending.popleft()
                if result.spoils_process(self._options.device):
                    self._retire(worker, queue)
                return index, result
            suspect = (overdue := worker.overdue()) or worker.has_exited
            # The caller may have kept us waiting while the worker went on.
            if not suspect or select.select([worker], [], [], 0)[0]:
                return None
        except EOFError:
            pass
        if not worker.is_ready:
            raise worker.failed_start(overdue)
        index, test = worker.pending.popleft()
        result = worker.failed_result(test, overdue)
        self._retire(worker, queue)
        if self._options.dump and test.task == "run":
            with Pool(self._options, Schedule(timeout=self._schedule.timeout)) as spare:
                dumped = spare.run_one(test._replace(task="dump"))
            result.properties, result.warnings = dumped.properties, dumped.warnings
        return index, result

    def _retire(self, worker: Worker, queue: "_Queue | None" = None) -> None:
        if queue is not None:
            queue.returned.extendleft(index for index, _ in reversed(worker.pending))
        self._workers.remove(worker)
        worker.close()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()


class _Queue:
    def __init__(self, tests: Sequence[Test], order: Sequence[int]) -> None:
        self._tests, self._order, self._next = tests, order, 0
        self.returned: deque[int] = deque()

    def __len__(self) -> int:
        return len(self.returned) + len(self._order) - self._next

    def take(self, jobs: int) -> list[tuple[int, Test]]:
        """A batch that shrinks towards the end, and keeps the backends of one case together."""
        size, batch = min(max(len(self) // (4 * jobs), 1), _LARGEST_BATCH), list[tuple[int, Test]]()
        while self:
            index = self.returned[0] if self.returned else self._order[self._next]
            test = self._tests[index]
            if len(batch) >= size and (
                test[:2] != batch[-1][1][:2] or len(batch) >= 2 * _LARGEST_BATCH
            ):
                break
            batch.append((index, test))
            if self.returned:
                self.returned.popleft()
            else:
                self._next += 1
        return batch
