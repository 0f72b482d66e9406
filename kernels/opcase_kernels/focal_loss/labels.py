"""The rule on labels, which a signature cannot state because it depends on their values."""

from typing import Any

import opcase


def check_labels(target: Any, classes: int, *, weighted: bool) -> None:
    """Refuse a label out of range. `target` is a NumPy array or a torch tensor."""
    last = classes - 1 if weighted else classes
    for label in (int(target.min()), int(target.max())) if len(target) else ():
        if not 0 <= label <= last:
            raise opcase.BadParam(f"target has the label {label}, outside 0..{last}")
