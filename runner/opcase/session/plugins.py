"""Loading a user's plugins and libraries, and finding a kernel for an op."""

import importlib
import importlib.util
import os
import re
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from opcase import schema
from opcase.arrays.dtypes import DTYPES, narrowed, widened
from opcase.arrays.spec import Spec, TensorSpec, from_storage, to_storage
from opcase.call.conventions import frame_class
from opcase.call.devices import open_device
from opcase.errors import NotSupported, Skip, UsageError, missing_extra, suggestion, user_traceback
from opcase.ops.binding import bind
from opcase.ops.kernel import Kernel
from opcase.ops.op import Op
from opcase.ops.reference import run_reference
from opcase.ops.registry import REFERENCE, registry
from opcase.options import Options, is_plugin_file

_RELATIVE_IMPORT = re.compile(rb"^\s*from \.", re.MULTILINE)


def load_plugins(options: Options) -> None:
    if options.protos:
        schema.use_forks(options.protos)
    sys.path += [root for root in options.import_roots if root not in sys.path]
    for plugin in options.plugins:
        try:
            _import(plugin)
        except (UsageError, NotSupported) as error:
            raise UsageError(f"the plugin {plugin}: {error}") from None
        except ModuleNotFoundError as error:
            if error.name and f"{plugin}.".startswith(f"{error.name}."):
                raise UsageError(f"the plugin {plugin} is neither a file nor a module") from None
            raise missing_extra(f"the plugin {plugin}", error) from None
        except (Exception, SystemExit) as error:
            raise UsageError(f"the plugin {plugin} raised {user_traceback(error)}") from None
    for library in options.libraries:
        from opcase.call.library import load_library

        try:
            load_library(library)
        except NotSupported as error:
            raise UsageError(str(error)) from None
    open_device(options.device)
    for backend in options.backends:
        check_backend(backend)


def check_backend(backend: str) -> None:
    if backend not in registry.user_backends and backend not in (known := registry.backends()):
        raise UsageError(f"unknown backend {backend}{suggestion(backend, known)}")


def _import(plugin: str) -> None:
    if not is_plugin_file(plugin):
        importlib.import_module(plugin)
        return
    path = Path(plugin).resolve()
    if not path.is_file():
        raise UsageError("there is no such file")
    if path.with_name("__init__.py").is_file() and _RELATIVE_IMPORT.search(path.read_bytes()):
        _import_in_package(path)
        return
    name = path.stem
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    while _origin(name) not in (None, str(path)):
        name = f"{name.replace('.', '_')}_"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise UsageError("it is not a Python file; compiled kernels go with --library")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _import_in_package(path: Path) -> None:
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    if str(root) not in sys.path:
        sys.path.append(str(root))
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    if _origin(name) != str(path):
        raise UsageError(f"it has relative imports, and another package hides {name}")
    importlib.import_module(name)


def _origin(module: str) -> str | None:
    """The file that a module's name already stands for, so that a plugin never hides it."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return ""
    return None if spec is None else os.path.realpath(spec.origin or "")


def find_kernel(op: Op, backend: str) -> Kernel | None:
    """Raises NotSupported where the backend exists but cannot run on this machine."""
    kernel = _reference_kernel(op) if backend == REFERENCE else registry.kernel(op.name, backend)
    if kernel:
        frame_class(kernel.framework)
    return kernel


def usable_kernel(op: Op, backend: str, options: Options) -> Kernel:
    if backend == REFERENCE and options.compat:
        return _reference_kernel(op, as_baseline=True)
    try:
        kernel = find_kernel(op, backend)
    except NotSupported as reason:
        raise Skip(str(reason)) from None
    if kernel is None:
        raise Skip(f"the backend {backend} has no kernel for {op.name}")
    if lack := kernel.cannot_run_on(options.device):
        raise Skip(lack)
    return kernel


@cache
def _reference_kernel(op: Op, as_baseline: bool = False) -> Kernel:
    """`as_baseline` computes in float32 unless a tensor is wider, as MLU-OPS' CPU baselines do."""

    def run(*arguments: Any, spec: Spec, **params: Any) -> tuple[Any, ...]:
        spec = dict(spec) | {name: _sized(spec[name]) for name in op.open_outputs}
        bind(op, spec, params)
        given = op.by_tensor(dict(zip(op.stated.inputs, arguments, strict=True)))
        is_wide = any(DTYPES[t.dtype].part.name == "float64" for t in spec.values() if t)
        single = (as_baseline or op.stated.copies) and not is_wide
        inputs = {
            n: widened(from_storage(t, given[n]), single=single) for n in given if (t := spec[n])
        }
        outputs = {
            name: to_storage(tensor, narrowed(values, tensor.dtype))
            for name, values in run_reference(op, spec, params, inputs).items()
            if (tensor := spec[name])
        }
        return tuple(op.grouped(op.stated.outputs, outputs))

    return Kernel(op, REFERENCE, run, (*op.params, "spec"), guards=True)


def _sized(tensor: TensorSpec | None) -> TensorSpec | None:
    """As it was planned, with 1 for each size that a kernel sees as -1."""
    return tensor and replace(tensor, shape=tuple(map(abs, tensor.shape)))
