"""Guard bands and poison for what a kernel allocates itself, outputs and scratch alike."""

from collections.abc import Mapping
from typing import Any, Self


class Allocations:
    """Is entered around one call. This one sees nothing."""

    @property
    def are_worth_watching(self) -> bool:
        """After the call: whether later calls of the same kernel should get guard bands too."""
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def guards(self, array: Any) -> bool:
        """Whether an array lies between guard bands."""
        return False

    def poisoned(self, array: Any) -> bool:
        """Whether it started as the poison of its dtype."""
        return False

    def check_bands(self, outputs: Mapping[str, Any]) -> None:
        """Raises Failure for a write beside any allocation. `outputs` are for naming it."""
