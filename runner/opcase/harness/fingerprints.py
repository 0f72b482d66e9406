"""What a result depends on, so that --resume keeps it only while all of that is unchanged.

A fingerprint covers the case and its data, the options, the op, the kernel, the installed packages,
and all that the plugins loaded. What is loaded later cannot be known before a test runs, so the
result lists those files instead. An empty fingerprint means doubt, and matches nothing.
"""

import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from opcase.call.compiler import cache_folder
from opcase.errors import NotSupported
from opcase.harness.loaded import LoadedCode, installed_packages
from opcase.harness.plugins import find_kernel
from opcase.ops.op import source_file
from opcase.ops.registry import registry
from opcase.options import Options, is_plugin_file
from opcase.records import NEEDS_ROOM, Result, Test

if TYPE_CHECKING:
    from opcase.harness.session import Session

# Larger files count as changed when their size or time does.
_MOST_HASHED = 1 << 26
# This module is imported before any plugin is.
_STARTED = time.time_ns()
# Such a failure may come from what is on no list: a module that is missing, a lack of memory.
_UNTRACEABLE_CAUSES = ("exception", "reference", "case", "device")

Stamp = tuple[int, ...]


class Fingerprints:
    """The fingerprints of one process's tests. It is made before the plugins load."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        roots = (os.curdir, *session.options.import_roots)
        plugin_files = filter(is_plugin_file, session.options.plugins)
        self._loaded = LoadedCode([*roots, *map(os.path.dirname, plugin_files)])
        self._project = os.path.join(os.path.abspath(roots[-1]), "")
        # How each case and data file stood before it was first read.
        self._stamps: dict[str, Stamp] = {}
        self._case = cache(self._read_case)
        self._declarations = cache(self._digest_of_declarations)
        self._of_run = ""

    def plugins_have_loaded(self) -> None:
        options = self._session.options
        files = {*self._new_code(), *registry.library_sources, *options.protos}
        digests = sorted(map(self._code_digest, files))
        packages = map(_package_text, installed_packages())
        self._of_run = _joined([_options_text(options), *digests, *packages])

    def watch(self, files: Iterable[str]) -> None:
        """To be called before the files are read."""
        for file in files:
            if file not in self._stamps:
                self._stamps[file] = _stamp(file)

    def of(self, test: Test) -> str:
        if test.content is not None:
            return ""
        _, of_case = self._case(test.file)
        of_code = self._declarations(registry.op_name_of(test.suite), test.backend)
        return _joined([self._of_run, of_code, of_case, f"{test.variant} {test.point}"])

    def sign(self, test: Test, result: Result, fingerprint: str) -> None:
        """Record what a result depends on. `fingerprint` was taken before the test ran."""
        if result.cause == NEEDS_ROOM:  # such a result is thrown away
            return
        for file in self._new_code():
            # Named from the project's root, so that a copy of the project checks its own.
            result.loaded[file.removeprefix(self._project)] = self._code_digest(file)
        if fingerprint and result.cause not in _UNTRACEABLE_CAUSES:
            files, _ = self._case(test.file)
            if all(_stamp(file) == self._stamps[file] for file in files):
                result.fingerprint = fingerprint

    def changed(self, loaded: Iterable[tuple[str, str]]) -> list[str]:
        """Those of the files that earlier results list which no longer have their digests."""
        return [
            file
            for file, digest in loaded
            if not digest or digest != _digest(os.path.join(self._project, file))
        ]

    def _new_code(self) -> set[str]:
        """What opcase compiles is left out: it counts as its sources and its kernels' origin."""
        files = self._loaded.new_files()
        if not files:
            return files
        builds = os.path.join(cache_folder().resolve(), "")
        return {file for file in files if not file.startswith(builds)}

    def _code_digest(self, file: str) -> str:
        """Empty if the file has changed since this process began, which may run its old code."""
        digest, file = _digest(file), os.path.abspath(file)
        if not file.startswith(self._loaded.folders) and _is_scratch(file):
            return digest
        with suppress(OSError):
            if max(os.stat(file).st_ctime_ns, os.lstat(file).st_ctime_ns) < _STARTED:
                return digest
        return ""

    def _read_case(self, file: str) -> tuple[list[str], str]:
        """A case's files, and their digest."""
        if not file:
            return [], "generated"
        self.watch([file])
        files = self._session.cases.files(file)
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


def _options_text(options: Options) -> str:
    """Plugins and libraries count by their contents, not by their names."""
    rest = replace(
        options, plugins=(), libraries=(), backends=(), import_roots=(), unchecked=frozenset()
    )
    if options.devices:  # it does not matter which of them a test was given
        rest = replace(rest, device="")
    return repr((rest, sorted(options.unchecked)))


def _stamp(file: str) -> Stamp:
    try:
        status = os.stat(file)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _is_scratch(file: str) -> bool:
    """Whether a file is where a JIT, such as Triton, writes code just before it loads it."""
    return "/." in file or Path(file).is_relative_to(tempfile.gettempdir())


def _package_text(dist_info: str) -> str:
    """A package that was installed from a path may be rebuilt under the same version."""
    name = os.path.basename(dist_info)
    if os.path.exists(os.path.join(dist_info, "direct_url.json")):
        return name + _digest(os.path.join(dist_info, "RECORD"))
    return name


def _digest(file: str) -> str:
    """Empty if the file cannot be read."""
    with suppress(OSError):
        status = os.stat(file)
        if status.st_size > _MOST_HASHED:
            return _hash(b"%d %d" % (status.st_size, status.st_mtime_ns))
        if stat.S_ISREG(status.st_mode):
            with open(file, "rb", buffering=0) as stream:
                return _hash(stream.read())
    return ""


def _joined(parts: Sequence[str]) -> str:
    """One digest for several. Doubt about any is doubt about all."""
    return _hash("\0".join(parts).encode(errors="replace")) if all(parts) else ""


def _hash(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()
