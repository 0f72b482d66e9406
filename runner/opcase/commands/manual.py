"""The manual's pages of ops: an index, and a page for each family in a folder of its name."""

import importlib
import inspect
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from opcase.commands import describe
from opcase.ops.op import Op
from opcase.ops.registry import registry
from opcase.writing import Kind

PAGE = Kind("a page of ops", rb"# Ops\s+`opcase ops |# The \w+ family\s")
_WITHOUT_FAMILY = "plugins"


def pages(ops: Iterable[Op], index: Path) -> dict[Path, str]:
    """Each file's text."""
    families: dict[str, list[Op]] = defaultdict(list)
    for op in ops:
        families[registry.family_of(op.name) or ""].append(op)
    texts, rows = {}, []
    for package, members in sorted(families.items()):
        name, about = package.rpartition(".")[2] or _WITHOUT_FAMILY, _description(package)
        sections = [f"# The {name} family", about, *map(describe.page, members)]
        texts[index.with_suffix("") / f"{name}.md"] = "\n\n".join(filter(None, sections)) + "\n"
        summary, names = about.partition("\n")[0], ", ".join(op.name for op in members)
        rows.append(f"| [{name}]({index.stem}/{name}.md) | {summary} | {names} |")
    head = [
        "# Ops\n",
        "`opcase ops --manual` writes these pages from the ops' declarations.\n",
        "| Family | Covers | Ops |",
        "|---|---|---|",
    ]
    return {index: "\n".join([*head, *rows]) + "\n", **texts}


def _description(package: str) -> str:
    if not package:
        return "The ops that plugins declare."
    return inspect.getdoc(importlib.import_module(package)) or ""
