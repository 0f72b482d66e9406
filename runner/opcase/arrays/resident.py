"""Named arrays that stay on their device until someone reads them."""

from collections.abc import Iterator, Mapping

from opcase.arrays.dtypes import Array
from opcase.arrays.neutral import Placed, to_host


class Resident(Mapping[str, Array]):
    """Reading one by its name gives NumPy's array, which is copied from the device once.

    So code that needs the host, such as a hook, has nothing to know. Code that every call passes
    through asks for `placed_arrays` instead.
    """

    def __init__(self, placed: Mapping[str, Placed]) -> None:
        self.placed = placed
        self._on_host: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._on_host:
            self._on_host[name] = to_host(self.placed[name])
        return self._on_host[name]

    def __contains__(self, name: object) -> bool:
        return name in self.placed

    def __iter__(self) -> Iterator[str]:
        return iter(self.placed)

    def __len__(self) -> int:
        return len(self.placed)


def placed_arrays(arrays: Mapping[str, Array]) -> Mapping[str, Placed]:
    """Each where it lies."""
    return arrays.placed if isinstance(arrays, Resident) else arrays


def updated(arrays: Mapping[str, Array], changes: Mapping[str, Placed]) -> Resident:
    return Resident({**placed_arrays(arrays), **placed_arrays(changes)})
