"""Compiling a kernel's source to a shared library, through a cache that runs may share."""

import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from opcase.call.abi import INCLUDE_DIR
from opcase.errors import NotSupported, UsageError

# By suffix: the variable that names the compiler, its default, and the variable for more flags.
_C, _CXX = ("CC", "cc", "CFLAGS"), ("CXX", "c++", "CXXFLAGS")
TOOLCHAINS = {
    ".c": _C,
    ".cc": _CXX,
    ".cpp": _CXX,
    ".cxx": _CXX,
    ".cu": ("NVCC", "nvcc", "NVCCFLAGS"),
}


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opcase")
    return Path(os.environ.get("OPCASE_CACHE_DIR") or usual)


def compiled(source: Path, flags: Sequence[str]) -> tuple[Path, list[Path]]:
    """The library, and the files that it was built from."""
    variable, default, more = TOOLCHAINS[source.suffix]
    name, *compiler_flags = shlex.split(os.environ.get(variable) or default)
    compiler = shutil.which(name)
    if compiler is None:
        raise NotSupported(f"there is no compiler for {source.name}: {name} is not on PATH")
    independent = ["-Xcompiler", "-fPIC"] if source.suffix == ".cu" else ["-fPIC"]
    command = [
        compiler,
        *compiler_flags,
        "-O2",
        "-g",
        *independent,
        f"-I{INCLUDE_DIR}",
        str(source),
    ]
    command += [*flags, *shlex.split(os.environ.get(more, ""))]
    digest = hashlib.sha256(
        repr((command, platform.machine(), os.stat(compiler).st_mtime)).encode()
    )
    dependencies = _dependencies(command, source)
    for dependency in dependencies:
        digest.update(dependency.read_bytes())
    library = cache_folder() / f"{source.stem}-{digest.hexdigest()[:24]}.so"
    if not library.exists():
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not library.exists():
                    partial = library.with_suffix(".partial")
                    _run([*command, "-shared", "-lm", "-o", str(partial)], source)
                    partial.replace(library)
        except OSError as error:
            raise UsageError(
                f"cannot write to {library.parent}: {error}; set OPCASE_CACHE_DIR"
            ) from None
    return library, dependencies


def _dependencies(command: list[str], source: Path) -> list[Path]:
    """The source and the headers it includes, as the compiler lists them for make."""
    rule = _run([*command, "-MM"], source).replace("\\\n", " ").partition(": ")[2]
    listed = (Path(name.replace("\\ ", " ")) for name in re.findall(r"(?:\\ |\S)+", rule))
    return [source, *filter(Path.is_file, listed)]


def _run(command: list[str], source: Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise UsageError(f"{source} does not compile:\n{done.stderr.strip()}")
    return done.stdout
