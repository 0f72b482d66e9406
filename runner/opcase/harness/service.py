"""What a scheduler may ask of a session, in this process or in a worker."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from opcase.call.abi import INCLUDE_DIR
from opcase.case.data_files import locate
from opcase.errors import CaseError, NotSupported
from opcase.harness.collect import Collector
from opcase.harness.plugins import find_kernel, plugin_sources
from opcase.harness.session import Session
from opcase.harness.tasks import run_test
from opcase.ops.op import source_file
from opcase.ops.registry import registry
from opcase.records import Census, Result, Test

# Larger files count as changed when their size or time does.
_MOST_HASHED = 1 << 26


class Service:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._collector = Collector(session)
        verdict_options = replace(
            session.options, plugins=(), libraries=(), backends=(), import_roots=()
        )
        self._options_text = repr(replace(verdict_options, unchecked=frozenset())) + repr(
            sorted(session.options.unchecked)
        )
        self._fingerprint_of_case = cache(self._case_digest)
        self._fingerprint_of_code = cache(self._code_digest)

    def tests(self, targets: Sequence[str], task: str) -> Iterator[Test]:
        """`targets` are ops for the task "guard", and files for the others."""
        collector = self._collector = Collector(self.session)
        return collector.guard_tests(targets) if task == "guard" else collector.tests(targets, task)

    def census(self) -> Census:
        return self._collector.census

    def run(self, test: Test) -> Result:
        fingerprint = self.fingerprint(test) if test.content is None else ""
        result = run_test(self.session, test)
        result.fingerprint = fingerprint
        return result

    def fingerprints(self, tests: Sequence[Test]) -> list[str]:
        return [self.fingerprint(test) for test in tests]

    def fingerprint(self, test: Test) -> str:
        """Changes with the case, its data, the op, the kernel, and the run's options."""
        return self._fingerprint_of_case(test.file) + self._fingerprint_of_code(
            test.suite, test.backend
        )

    def _case_digest(self, file: str) -> str:
        return _digest(self.case_files(file)) if file else ""

    def _code_digest(self, op_name: str, backend: str) -> str:
        op, files = registry.op(op_name), set()
        if op:
            files.add(source_file(op.reference))
            for name in [backend] if backend else self.session.backends:
                with suppress(NotSupported):
                    kernel = find_kernel(op, name)
                    files.add(kernel.origin if kernel else "")
        for sources in plugin_sources.values():
            files.update(sources if files.intersection(sources) else ())
        return _digest(sorted(files), self._options_text)

    def case_files(self, file: str) -> list[str]:
        """A case file and the data files that it names."""
        files = [file]
        with suppress(CaseError):
            source = self.session.cases.source(file)
            nodes = source.variants if source.text is None or "path" in source.text else []
            for tensor in (tensor for node in nodes for tensor in (*node.input, *node.output)):
                with suppress(CaseError):
                    if tensor.HasField("path"):
                        files.append(
                            str(locate(Path(file).parent, tensor.path, self.session.options))
                        )
        return files

    def code_files(self) -> list[str]:
        """The user's files that the plugins and libraries were loaded from."""
        files = {file for sources in plugin_sources.values() for file in sources}
        files |= registry.library_sources
        return sorted(file for file in files if not Path(file).is_relative_to(INCLUDE_DIR))


def _digest(files: Sequence[str], text: str = "") -> str:
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=6)
    for path in map(Path, files):
        with suppress(OSError):
            if path.is_file():
                status = path.stat()
                small = status.st_size <= _MOST_HASHED
                digest.update(
                    path.read_bytes() if small else b"%d %d" % (status.st_size, status.st_mtime_ns)
                )
    return digest.hexdigest()
