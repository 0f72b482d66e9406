"""What a result depends on, so that --resume keeps it only while all of that is unchanged.

A fingerprint covers the case and its data, the options, the op, the kernel, and all the code that
the plugins loaded. Code that is loaded later cannot be known before a test runs, so the result
lists those files instead. An empty fingerprint means doubt, and matches nothing.
"""

import hashlib
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from opcase.call.compiler import cache_folder
from opcase.case.data_files import locate
from opcase.errors import CaseError, NotSupported
from opcase.harness.loaded import LoadedCode
from opcase.harness.plugins import find_kernel
from opcase.harness.session import Session
from opcase.ops.op import source_file
from opcase.ops.registry import registry
from opcase.records import NEEDS_ROOM, Result, Test

# Larger files count as changed when their size or time does.
_MOST_HASHED = 1 << 26
# This module is imported before any plugin is.
_STARTED = time.time_ns()

Stamp = tuple[int, ...]


class Fingerprints:
    """The fingerprints of one process's tests. It is made as soon as the plugins have loaded."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._loaded = LoadedCode()
        self._project = os.path.abspath((os.curdir, *session.options.import_roots)[-1])
        # How each case and data file stood before it was first read.
        self._stamps: dict[str, Stamp] = {}
        self._case = cache(self._read_case)
        self._declarations = cache(self._digest_of_declarations)
        at_start = sorted(map(_code_digest, self._new_code() | registry.library_sources))
        self._of_run = _joined([_options_text(session), *at_start])

    def watch(self, files: Iterable[str]) -> None:
        """To be called before the files are read."""
        for file in files:
            if file not in self._stamps:
                self._stamps[file] = _stamp(file)

    def of(self, test: Test) -> str:
        if test.content is not None:
            return ""
        _, of_case = self._case(test.file)
        of_code = self._declarations(test.suite, test.backend)
        return _joined([self._of_run, of_code, of_case, f"{test.variant} {test.point}"])

    def sign(self, test: Test, result: Result, fingerprint: str) -> None:
        """Record what a result depends on. `fingerprint` was taken before the test ran."""
        if result.cause == NEEDS_ROOM:  # such a result is thrown away
            return
        result.loaded = {self._portable(file): _code_digest(file) for file in self._new_code()}
        # An exception may come from a module that failed to load, and so is not on any list.
        if fingerprint and result.cause not in ("exception", "reference"):
            files, _ = self._case(test.file)
            if all(_stamp(file) == self._stamps[file] for file in files):
                result.fingerprint = fingerprint

    def are_unchanged(self, loaded: Iterable[tuple[str, str]]) -> bool:
        """Whether the files that earlier results list still have those digests."""
        return all(
            digest and digest == _digest(os.path.join(self._project, file))
            for file, digest in loaded
        )

    def _new_code(self) -> set[str]:
        """What opcase compiles is left out: it counts as its sources and its kernels' origin."""
        files = self._loaded.new_files()
        return {file for file in files if not Path(file).is_relative_to(cache_folder().resolve())}

    def _portable(self, file: str) -> str:
        """A project's files are named from its root, so that a copy of it checks its own."""
        return file.removeprefix(os.path.join(self._project, ""))

    def _read_case(self, file: str) -> tuple[list[str], str]:
        """A case's files, and their digest."""
        if not file:
            return [], "generated"
        self.watch([file])
        files = case_files(self._session, file)
        self.watch(files)
        return files, _joined([_digest(each) for each in files])

    def _digest_of_declarations(self, op_name: str, backend: str) -> str:
        """An op and its kernels count even where they are installed."""
        op, files = registry.op(op_name), set()
        if op:
            files.add(source_file(op.reference))
            for name in [backend] if backend else self._session.backends:
                with suppress(NotSupported):
                    if kernel := find_kernel(op, name):
                        files.add(kernel.origin)
        return _joined(sorted(_digest(file) for file in files if os.path.isfile(file)))


def case_files(session: Session, file: str) -> list[str]:
    """A case file and the data files that it names."""
    files = {file: None}
    with suppress(CaseError):
        source = session.cases.source(file)
        nodes = source.variants if source.text is None or "path" in source.text else []
        for tensor in (tensor for node in nodes for tensor in (*node.input, *node.output)):
            with suppress(CaseError):
                if tensor.HasField("path"):
                    files[str(locate(Path(file).parent, tensor.path, session.options))] = None
    return list(files)


def _options_text(session: Session) -> str:
    """Plugins and libraries count by their contents, not by their names."""
    options = session.options
    rest = replace(
        options, plugins=(), libraries=(), backends=(), import_roots=(), unchecked=frozenset()
    )
    return repr((rest, sorted(options.unchecked)))


def _stamp(file: str) -> Stamp:
    try:
        status = os.stat(file)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _code_digest(file: str) -> str:
    """Empty if the file has changed since this process began, which may then run its old code."""
    digest = _digest(file)
    with suppress(OSError):
        if max(os.stat(file).st_ctime_ns, os.lstat(file).st_ctime_ns) < _STARTED:
            return digest
    return ""


def _digest(file: str) -> str:
    """Empty if the file cannot be read."""
    path = Path(file)
    with suppress(OSError):
        status = path.stat()
        if status.st_size > _MOST_HASHED:
            return _hash(b"%d %d" % (status.st_size, status.st_mtime_ns))
        if path.is_file():
            return _hash(path.read_bytes())
    return ""


def _joined(parts: Sequence[str]) -> str:
    """One digest for several. Doubt about any is doubt about all."""
    return _hash("\0".join(parts).encode(errors="replace")) if all(parts) else ""


def _hash(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()
