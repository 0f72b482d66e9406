"""Every op and kernel that this process knows. Families load when a case names one of their ops."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from types import CodeType, FrameType
from typing import NamedTuple

from opcase.arrays.frameworks import FRAMEWORKS
from opcase.errors import DeclarationError, NotSupported, UsageError, missing_extra
from opcase.ops.kernel import Kernel
from opcase.ops.op import Function, Op, source_file
from opcase.records import as_name

ENTRY_POINT_GROUP = "opcase.plugins"
REFERENCE = "reference"
_KERNEL_MODULE = "_kernel"


class _Module(NamedTuple):
    """One run of a module's top-level code. A second run has another code object."""

    name: str | None = None
    file: str | None = None
    code: CodeType | None = None


class Registry:
    """Ops and kernels by name. What a user declares takes the place of what is installed."""

    def __init__(self) -> None:
        self._ops: dict[str, Op] = {}
        self._kernels: dict[tuple[str, str], Kernel] = {}
        # Each announced op's package, and each package's backends.
        self._families: dict[str, str] = {}
        self._family_backends: dict[str, list[str]] = {}
        # The backends of each op that only some of its package's have.
        self._op_backends: dict[str, Sequence[str]] = {}
        # Why each kernel module that cannot run on this machine cannot.
        self._unavailable: dict[str, str] = {}
        # For each of the user's kernels, the module that was running when it was declared.
        self._declared_in: dict[tuple[str, str], _Module] = {}
        # The kernels that have been asked for since they were declared.
        self._tried: set[tuple[str, str]] = set()
        # The ops that a user has declared, which hide installed ones.
        self._replaced: set[str] = set()
        self.installing = False
        self._discovered = False
        self.user_backends: list[str] = []
        # What another process needs: the Python files in which a user declared something, in
        # order, and the files that the user's libraries were built from.
        self.user_files: dict[str, None] = {}
        self.library_sources: set[str] = set()

    def add_family(self, package: str, ops: Sequence[str], backends: Sequence[str] | None) -> None:
        self._families |= dict.fromkeys(ops, package)
        if backends is not None:
            self._op_backends |= dict.fromkeys(ops, backends)

    def add_op(self, op: Op) -> None:
        """A user's op replaces an installed one of its name, so a new release breaks no plugin."""
        self._discover()
        if self._is_installed_code():
            self._ops.setdefault(op.name, op)
            return
        for key in [key for key in self._kernels if key[0] == op.name]:
            if not self._may_replace(key):
                raise DeclarationError(
                    f"the op {op.name} is declared after its {key[1]} kernel in "
                    f"{self._kernels[key].origin}, which would be lost; declare the op once, "
                    "and before its kernels"
                )
            del self._kernels[key]
            self._declared_in.pop(key, None)
        self._ops[op.name] = op
        self._replaced.add(op.name)
        self.user_files[source_file(op.reference)] = None

    def add_kernel(self, kernel: Kernel) -> None:
        key = (kernel.op.name, kernel.backend)
        if kernel.backend == REFERENCE:
            raise DeclarationError(f"the backend name {REFERENCE} is reserved")
        earlier = self._kernels.get(key)
        if earlier and earlier.is_derived:
            earlier = None
        elif earlier and kernel.is_derived:
            return
        if self._is_installed_code():
            if earlier is None:
                self._kernels[key] = kernel
            return
        if earlier and key in self._declared_in and not self._succeeds(kernel, earlier):
            places = " and in ".join(dict.fromkeys([earlier.origin, kernel.origin]))
            raise DeclarationError(
                f"{key[0]} has two kernels for the backend {key[1]}, in {places}; give each a "
                "backend of its own, or join them in one function"
            )
        self._kernels[key], self._declared_in[key] = kernel, _running_module()
        self._tried.discard(key)
        if not FRAMEWORKS[kernel.framework].is_compiled:
            self.user_files[kernel.origin] = None
        if kernel.backend not in self.user_backends:
            self.user_backends.append(kernel.backend)

    def _may_replace(self, key: tuple[str, str]) -> bool:
        """Whether no test is lost with a kernel.

        So it is if the kernel is not the user's, or has had its turn, or if the module that
        declared it is being run again, as a notebook's cell is.
        """
        if key not in self._declared_in or key in self._tried:
            return True
        then, now = self._declared_in[key], _running_module()
        return then.file == now.file and then.code is not now.code

    def _succeeds(self, kernel: Kernel, earlier: Kernel) -> bool:
        """Whether a user's kernel is an earlier one again, or a new version of it."""
        if kernel.origin != earlier.origin:
            return False
        if FRAMEWORKS[kernel.framework].is_compiled:  # the same library, loaded twice
            return True
        if all(getattr(kernel, f.name) == getattr(earlier, f.name) for f in fields(kernel)):
            return True
        names = {getattr(each.function, "__qualname__", "") for each in (kernel, earlier)}
        return len(names) == 1 and self._may_replace((kernel.op.name, kernel.backend))

    @property
    def has_users_ops(self) -> bool:
        return bool(self._replaced)

    def is_users_op(self, op: str) -> bool:
        return op in self._replaced

    def has_users_kernel(self, op: str, backend: str) -> bool:
        return (op, backend) in self._declared_in

    def is_shadowed(self, op: str) -> bool:
        """Whether an installed kernel is being declared for an op that a user has replaced."""
        return op in self._replaced and self._is_installed_code()

    def _is_installed_code(self) -> bool:
        """Whether the module that is declaring something is a family's.

        A user's plugin may import such a module before any case has named it. The function that
        is declared proves nothing: a user's may wrap one of ours, or be one.
        """
        return self.installing or self.is_in_family(_running_module().name)

    def is_in_family(self, module: object) -> bool:
        return str(module).rpartition(".")[0] in self._families.values()

    def family_of(self, op: str) -> str | None:
        """The package that an op comes from, unless a user declared it."""
        return None if op in self._replaced else self._families.get(op)

    def is_installed(self, kernel: Kernel) -> bool:
        key = (kernel.op.name, kernel.backend)
        return self._kernels.get(key) is kernel and key not in self._declared_in

    def op_names(self) -> list[str]:
        self._discover()
        return sorted({*self._ops, *self._families})

    def op(self, name: str) -> Op | None:
        if name not in self._ops:
            self._discover()
            if name in self._families:
                self._import(f"{self._families[name]}.op")
        return self._ops.get(name)

    def op_name_of(self, suite: str) -> str:
        """The op behind a test suite, whose name has underscores where the op's has `-` or `::`."""
        if self.op(suite):
            return suite
        return next((name for name in self._ops if as_name(name) == suite), suite)

    def backward_of(self, name: str) -> Op | None:
        """The op that is derived from this one, unless another has taken its name."""
        op = self.op(name)
        backward = op.backward if op else None
        return backward if backward and self.op(backward.name) is backward else None

    def backends(self, op: str | None = None) -> list[str]:
        """The backends of one op or of any, found without importing them."""
        self._discover()
        found = {backend for name, backend in self._kernels if op in (None, name)}
        for name in self._families.keys() - self._replaced:
            if op in (None, name):
                found.update(self._announced_backends(name))
        return [*sorted(found), REFERENCE]

    def kernel(self, op: str, backend: str) -> Kernel | None:
        """Raises NotSupported where the backend exists but cannot run on this machine."""
        package = self.family_of(op) if self.op(op) else None
        if (
            (op, backend) not in self._kernels
            and package
            and backend in self._announced_backends(op)
        ):
            self._import_backend(package, backend)
        self._tried.add((op, backend))
        return self._kernels.get((op, backend))

    def _import_backend(self, package: str, backend: str) -> None:
        module = f"{package}.{backend}{_KERNEL_MODULE}"
        if module in self._unavailable:
            raise NotSupported(self._unavailable[module])
        try:
            self._import(module)
        except NotSupported as reason:
            self._unavailable[module] = str(reason)
            raise
        except ModuleNotFoundError as error:
            raise missing_extra(f"the backend {backend}", error) from None

    def translators(self, module: str, table: str) -> dict[str, list[Function]]:
        """What the families offer for another system's calls, as in torch_calls.CALLS."""
        self._discover()
        found: dict[str, list[Function]] = {}
        for package in sorted(set(self._families.values())):
            if importlib.util.find_spec(f"{package}.{module}"):
                self._import(f"{package}.{module}")
                for name, translate in getattr(sys.modules[f"{package}.{module}"], table).items():
                    found.setdefault(name, []).append(translate)
        return found

    def _announced_backends(self, op: str) -> Sequence[str]:
        if op in self._op_backends:
            return self._op_backends[op]
        package = self._families[op]
        if package not in self._family_backends:
            modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
            self._family_backends[package] = [
                module.name.removesuffix(_KERNEL_MODULE)
                for module in modules
                if module.name.endswith(_KERNEL_MODULE)
            ]
        return self._family_backends[package]

    def _discover(self) -> None:
        if self._discovered:
            return
        self._discovered = True
        from importlib.metadata import entry_points

        for entry in entry_points(group=ENTRY_POINT_GROUP):
            try:
                with self._as_installed():
                    entry.load()
            except Exception as error:
                raise UsageError(f"the installed plugin {entry.value} failed: {error!r}") from error

    def _import(self, module: str) -> None:
        with self._as_installed():
            importlib.import_module(module)

    @contextmanager
    def _as_installed(self) -> Iterator[None]:
        before, self.installing = self.installing, True
        try:
            yield
        finally:
            self.installing = before


def _running_module() -> _Module:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None:
        return _Module()
    return _Module(frame.f_globals.get("__name__"), frame.f_globals.get("__file__"), frame.f_code)


registry = Registry()
