"""Finding the Frame of a framework, and importing only the frameworks that are used."""

import pkgutil
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from opcase.arrays.adapters import frameworks_in_use
from opcase.arrays.frameworks import FRAMEWORKS
from opcase.errors import missing_extra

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
    return map(frame_class, frameworks_in_use())
