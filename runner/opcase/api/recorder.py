"""Turning observed calls into case files: one for each distinct call, under a size cap."""

import hashlib
import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opcase import schema
from opcase.arrays.adapters import adapter_of
from opcase.arrays.dtypes import PACKED, Array, name_of
from opcase.arrays.packing import unpacked
from opcase.arrays.spec import TensorSpec
from opcase.case.plan import Plan
from opcase.case.writer import files_of_case, plan_of_call
from opcase.ops.declare import find_op
from opcase.ops.describing import spec_in_call
from opcase.writing import ANYTHING, write_all, write_bytes

_log = logging.getLogger("opcase")
# The ops whose marked functions are running. A call of the same op in there is that call again.
INSIDE: ContextVar[tuple[str, ...]] = ContextVar("inside", default=())
_COUNT = re.compile(rb"^call_count: (\d+)$", re.MULTILINE)


class Recorder:
    """Writes the calls that it is told of to one folder."""

    def __init__(self, folder: str | os.PathLike[str], data: bool, max_bytes: int) -> None:
        self._folder, self._data, self._room = Path(folder).absolute(), data, max_bytes
        self._paths: dict[str, Path | None] = {}
        self._repeats: Counter[Path] = Counter()
        self._complaints: set[str] = set()
        self._lock = threading.RLock()

    @contextmanager
    def harmless(self, what: str) -> Iterator[None]:
        """Whatever goes wrong here, the program goes on."""
        try:
            yield
        except Exception as error:
            self._complain(f"did not capture {what}: {error}")

    def _complain(self, text: str) -> None:
        if text not in self._complaints and len(self._complaints) < 100:
            self._complaints.add(text)
            _log.warning("opcase %s", text)

    def record(
        self,
        op: str,
        inputs: Mapping[str, Any],
        params: Mapping[str, Any] | None = None,
        layouts: Mapping[str, str] | None = None,
        outputs: Mapping[str, Any] | None = None,
        dtypes: Mapping[str, str] | None = None,
    ) -> None:
        """`dtypes` say what packed tensors hold, where the op has several such types."""
        if op in INSIDE.get():
            return
        tensors = {
            n: x for n, x in {**inputs, **(outputs or {}), **inputs}.items() if x is not None
        }
        specs, same_as, places = {}, {}, dict[tuple[int, TensorSpec], str]()
        for name, tensor in tensors.items():
            spec = spec_in_call(find_op(op), name, tensor, (dtypes or {}).get(name))
            address, _ = adapter_of(tensor).place_of(tensor)
            spec = specs[name] = replace(spec, layout=(layouts or {}).get(name, "ARRAY"))
            if spec.size and (first := places.setdefault((address, spec), name)) != name:
                same_as[name] = first
        values = {name: _plain(value) for name, value in sorted((params or {}).items())}
        key = repr((op, specs, values, same_as, self._data))
        with self._lock:
            if key not in self._paths:
                self._paths[key] = None
                name = f"call_{hashlib.blake2b(key.encode(), digest_size=5).hexdigest()}.prototxt"
                path = self._folder / op / name
                if not path.exists():
                    self._write(path, op, specs, values, same_as, tensors)
                    self._repeats[path] -= 1
                self._paths[key] = path
            if known := self._paths[key]:
                self._repeats[known] += 1

    def _write(
        self,
        path: Path,
        op: str,
        specs: dict[str, TensorSpec],
        values: dict[str, Any],
        same_as: dict[str, str],
        tensors: dict[str, Any],
    ) -> None:
        plan = plan_of_call(find_op(op), specs, values)
        if plan.fault:
            raise plan.fault
        for name, source in same_as.items():
            (plan.shared_inputs if name in plan.inputs else plan.aliases)[name] = source
        fits = self._data and sum(tensors[name].nbytes for name in plan.inputs) < self._room
        data = {n: _values(tensors[n], specs[n]) for n in plan.inputs if fits}
        files = _files(path, plan, data)
        if self._data and not (fits and _size(files) <= self._room):
            self._complain("reached max_bytes, so some cases have no data")
            files = _files(path, plan, {})
        if _size(files) > self._room:
            raise OverflowError("the capture has reached max_bytes")
        self._room -= _size(files)
        write_all(files, ANYTHING)  # their names have a digest of the call

    def finish(self) -> None:
        """Bring the counts in the files up to date."""
        with self._lock:
            for path, repeats in (+self._repeats).items():
                with self.harmless(f"the count of {path.name}"):
                    text = path.read_bytes()
                    if found := _COUNT.search(text):
                        count = b"%d" % (int(found[1]) + repeats)
                        text = text[: found.start(1)] + count + text[found.end(1) :]
                        write_bytes(path, text, ANYTHING)
            self._repeats.clear()


def _values(tensor: Any, spec: TensorSpec) -> Array:
    values = adapter_of(tensor).to_host(tensor)
    is_packed = spec.dtype in PACKED and name_of(values.dtype) != spec.dtype
    return unpacked(values, spec.dtype) if is_packed else values


def _files(path: Path, plan: Plan, inputs: dict[str, Array]) -> dict[Path, bytes]:
    """A case and its side files."""
    stated = schema.node_class()(call_count=1)
    return files_of_case(path, plan, inputs, stated=stated, comments=["Captured from a real call."])


def _size(files: dict[Path, bytes]) -> int:
    return sum(map(len, files.values()))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value
