"""What differs between array libraries: their arrays, running a reference, and gradients."""

import pkgutil
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec

from opcase.arrays.adapters.base import Adapter
from opcase.arrays.frameworks import FRAMEWORKS
from opcase.errors import missing_extra
from opcase.options import HOST

_owners: dict[type, str | None] = dict.fromkeys(
    (tuple, list, dict, int, float, bool, str, type(None))
)


@cache
def adapter_for(framework: str) -> Adapter:
    try:
        found: Adapter = pkgutil.resolve_name(FRAMEWORKS[framework].adapter)()
    except ModuleNotFoundError as error:
        raise missing_extra(f'framework="{framework}"', error) from None
    return found


@cache
def framework_on(device: str) -> str:
    """The library in which code that takes any runs, for a kernel on this device."""
    is_worth_importing = "torch" in sys.modules or (
        device.startswith("cuda") and find_spec("torch")
    )
    if device == HOST or not is_worth_importing:
        return "numpy"
    return "torch" if adapter_for("torch").place_for_references(device) != HOST else "numpy"


def frameworks_in_use() -> list[str]:
    """Those whose array library this process has imported."""
    return [name for name, framework in FRAMEWORKS.items() if sys.modules.get(framework.package)]


def framework_of(array: object) -> str | None:
    """None for what is no array."""
    if type(array) in _owners:
        return _owners[type(array)]
    owners = (n for n in frameworks_in_use() if isinstance(array, adapter_for(n).array_types))
    # Whether one of JAX's tracers is an array depends on more than its type.
    if (owner := next(owners, None)) in ("numpy", "torch"):
        _owners[type(array)] = owner
    return owner


def adapter_of(array: object) -> Adapter:
    """NumPy's takes whatever no other knows."""
    return adapter_for(framework_of(array) or "numpy")


@contextmanager
def own_random_state(seed: int | None = None) -> Iterator[None]:
    """The global generators start from the seed, if any, and end as they were before."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if seed is not None:
            random.seed(seed)
        for framework in frameworks_in_use():
            stack.enter_context(adapter_for(framework).own_random_state(seed))
        yield
