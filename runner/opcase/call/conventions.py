"""Finding the Frame of a framework, and importing only the frameworks that are used."""

import pkgutil
import sys
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from opcase.ops.frameworks import FRAMEWORKS
from opcase.ops.registry import missing_extra

if TYPE_CHECKING:
    from opcase.call.frame import Frame


@cache
def frame_class(framework: str) -> type["Frame"]:
    try:
        found: type[Frame] = pkgutil.resolve_name(FRAMEWORKS[framework].frame)
    except ModuleNotFoundError as error:
        raise missing_extra(f'a kernel with framework="{framework}"', error) from None
    return found


def frames_in_use() -> Iterator[type["Frame"]]:
    """Those of the array libraries that this process has imported."""
    for name, framework in FRAMEWORKS.items():
        if sys.modules.get(framework.package):
            yield frame_class(name)


def frame_of(array: object) -> type["Frame"]:
    """The Frame whose library made an array. NumPy's takes whatever no other knows."""
    owners = (frame for frame in frames_in_use() if isinstance(array, frame.array_types))
    return next(owners, frame_class("numpy"))
