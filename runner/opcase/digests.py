"""Digests of what a result depends on, by which a later command sees that it has changed.

A dependency is named by a path, perhaps after one of the prefixes below. An empty digest means
doubt, and matches nothing.
"""

import hashlib
import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

# The names in a folder.
LISTING = "<the files in>"
# The environment variables whose names stand in a file of code.
VARIABLES = "<a variable named in>"
# An installed package, which is too large to read. Its digest is a time at which it was unedited.
PACKAGE = "<the package>"
# Whatever a program that the user's code started may have read.
CHILD = "<what is read by>"
PREFIXES = (LISTING, VARIABLES, PACKAGE, CHILD)
ABSENT = "absent"
# A larger file counts as changed when its size or its time does.
_MOST_HASHED = 1 << 28
# As the process found it, before any plugin could change it.
_ENVIRONMENT = dict(os.environ)
# These choose among the code paths of the numerical libraries.
_LIBRARY_VARIABLES = re.compile(
    r"(TRITON|TORCH|PYTORCH|ATEN|JAX|XLA|NVIDIA_TF32|CUDNN|CUBLAS|ONEDNN|DNNL|NPY|OPENBLAS_CORE)"
)


def split(dependency: str) -> tuple[str, str]:
    """Its prefix, if any, and its path."""
    prefix = next(filter(dependency.startswith, PREFIXES), "")
    return prefix, dependency.removeprefix(prefix)


def in_words(dependency: str) -> str:
    prefix, path = split(dependency)
    if prefix == CHILD:
        return f"the code starts {path}, which may read anything"
    return f"{prefix.strip('<>')} {path} has changed".strip()


def still_holds(dependency: str, digest: str, project: str) -> bool:
    prefix, path = split(dependency)
    path = os.path.join(project, path)
    if prefix == PACKAGE:
        return not _is_edited(Path(path), float(digest))
    return bool(digest) and digest == digest_of(prefix + path)


def digest_of(dependency: str) -> str:
    prefix, path = split(dependency)
    try:
        if prefix == LISTING:
            names = (n for n in os.listdir(path) if n[0] != "." and n != "__pycache__")
            return joined(["listing", *sorted(names)])
        if prefix == VARIABLES:
            words = set(re.findall(rb"\w+", Path(path).read_bytes()))
            return _variables([name for name in _ENVIRONMENT if os.fsencode(name) in words])
        return "" if prefix == CHILD else _contents(path)
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT
    except (OSError, ValueError):
        return ""


def _contents(path: str) -> str:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return "folder" if stat.S_ISDIR(status.st_mode) else ""
    if status.st_size > _MOST_HASHED:
        return f"{status.st_size}@{status.st_ctime_ns}"
    with open(path, "rb", buffering=0) as stream:
        digest = hashlib.blake2b(digest_size=8)
        while block := stream.read(min(status.st_size + 1, 1 << 20)):
            digest.update(block)
    return digest.hexdigest()


def differ(first: str, second: str) -> bool:
    """Whether two files surely differ, though they may be on different machines."""
    return bool(first and second) and first.partition("@")[0] != second.partition("@")[0]


def library_variables() -> str:
    return _variables(list(filter(_LIBRARY_VARIABLES.match, _ENVIRONMENT)))


def _variables(names: list[str]) -> str:
    return joined(["variables", *(f"{name}={_ENVIRONMENT[name]}" for name in sorted(names))])


def _is_edited(package: Path, since: float) -> bool:
    """Installing is no edit: a package's version tells of that."""
    with suppress(OSError):
        records = package.parent.glob("*.dist-info/RECORD")
        since = max([since, *(record.stat().st_mtime for record in records)])
        files = [package, *package.rglob("*")]
        return any(f.suffix != ".pyc" and f.is_file() and f.stat().st_mtime > since for f in files)
    return True


def joined(parts: Sequence[str]) -> str:
    """One digest for several. Doubt about any is doubt about all."""
    text = "\0".join(parts).encode(errors="replace")
    return hashlib.blake2b(text, digest_size=8).hexdigest() if all(parts) else ""
