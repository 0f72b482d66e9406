"""Keywords of `opcase.op` that many ops share."""

from typing import Any

from opcase_kernels.common import FLOATS


def floats(*rules: str, hints: Any = (), **defaults: Any) -> dict[str, Any]:
    """For an op with one float type F, which refuses the fields of its message that it ignores."""
    return {"dtypes": {"F": FLOATS}, "where": rules, "defaults": defaults, "hints": hints}


def gradient_of(forward: str, *tensors: str) -> dict[str, Any]:
    """For a backward op that has d<name> for these tensors of its forward; by default, y and x."""
    return {"forward": forward, "gradients": {f"d{name}": name for name in tensors or ("y", "x")}}
