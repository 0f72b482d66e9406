"""opcase tells a kernel's author whether the kernel is right.

The names below are the whole public API; every submodule is private. They load on first use, so
that the command line starts without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opcase.errors import BadParam, CaseError, NotSupported, UsageError

if TYPE_CHECKING:
    from opcase.call.library import load_library
    from opcase.case.rng import Rng
    from opcase.ops.declare import family, kernel, op, validate
    from opcase.ops.spec import Spec, TensorSpec
    from opcase.workflows.capture import capture, captured
    from opcase.workflows.notebook import Case, Verdict, load, parametrize

__all__ = [
    "BadParam",
    "Case",
    "CaseError",
    "NotSupported",
    "Rng",
    "Spec",
    "TensorSpec",
    "UsageError",
    "Verdict",
    "capture",
    "captured",
    "family",
    "kernel",
    "load",
    "load_library",
    "op",
    "parametrize",
    "validate",
]

_MODULES = {
    "call.library": ("load_library",),
    "case.rng": ("Rng",),
    "ops.declare": ("family", "kernel", "op", "validate"),
    "ops.spec": ("Spec", "TensorSpec"),
    "workflows.capture": ("capture", "captured"),
    "workflows.notebook": ("Case", "Verdict", "load", "parametrize"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"opcase.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'opcase' has no attribute {name!r}")
