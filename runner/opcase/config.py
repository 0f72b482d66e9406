"""[tool.opcase] in the nearest pyproject.toml."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from opcase.errors import UsageError, suggestion
from opcase.files import as_argument, read_text
from opcase.options import HOST, Limits, Options, is_plugin_file

LIMIT_KEYS = {f"max-{limit.name.replace('_', '-')}": limit.name for limit in fields(Limits)}
_LISTS = ("cases", "plugins", "libraries", "protos", "backends", "no-check")
_SWITCHES = ("thorough", "fail-on-weak", "fail-on-skip", "allow-outside-paths")
# Each key's type, and that type in words.
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(_LISTS, (list, "a list of strings")),
    **dict.fromkeys(LIMIT_KEYS, (int | str, 'an amount such as 500000 or "4G"')),
    **dict.fromkeys(_SWITCHES, (bool, "true or false, without quotes")),
    "device": (str, "a string"),
    "timeout": (int | float, "a number of seconds, without quotes"),
    "setting": (list, "tables, each under [[tool.opcase.setting]]"),
}
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?(?:e\d{1,2})?)\s*(?:([KMGT])i?)?B?", re.IGNORECASE)


@dataclass(frozen=True)
class Config:
    """A project's settings."""

    options: Options = field(default_factory=lambda: Options(import_roots=(os.getcwd(),)))
    cases: tuple[str, ...] = ()
    timeout: float | None = None


def amount(name: str, text: str | int) -> int:
    """A count, with K, M, G or T for powers of 1024."""
    found = _AMOUNT.fullmatch(str(text).strip().replace("_", ""))
    if not found:
        raise UsageError(f"{name} takes an amount such as 500000 or 4G, not {text!r}")
    number = int(found[1]) if found[1].isdecimal() else float(found[1])
    return int(number * 1024 ** (" KMGT".index((found[2] or " ").upper())))


def check_names(names: list[str]) -> frozenset[str]:
    return frozenset(name.strip() for each in names for name in each.split(","))


def config_file(paths: Iterable[str | Path] = ()) -> Path | None:
    """The project of the named paths, unless the working folder has one and they lie outside it."""
    here = Path.cwd()
    own = _nearest(here)
    named = {_nearest(Path(os.path.abspath(path))) for path in paths if os.path.exists(path)}
    closer = sorted(f for f in named - {own} if f and (own is None or f.is_relative_to(here)))
    if len(closer) > 1:
        raise UsageError(f"both {closer[0]} and {closer[1]} apply; run each project's cases apart")
    return closer[0] if closer else own


def _nearest(start: Path) -> Path | None:
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    return next((file for file in files if os.path.isfile(file) and _table(file) is not None), None)


def _table(path: Path) -> dict[str, Any] | None:
    if "opcase" not in (text := read_text(path, "configuration")):
        return None
    try:
        table = _parsed(text).get("tool", {}).get("opcase")
        return None if table is None else {k.replace("_", "-"): v for k, v in table.items()}
    except (ValueError, AttributeError) as error:
        raise UsageError(f"{path}: {error}{_line_at_fault(str(error), text)}") from None


@lru_cache(maxsize=8)
def _parsed(text: str) -> dict[str, Any]:
    """Under pytest, every case file asks which configuration is its own."""
    import tomllib

    return tomllib.loads(text)


def read_config(path: Path | None) -> Config:
    table = path and _table(path)
    try:
        return Config() if path is None else _config(table or {}, path.parent)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _line_at_fault(message: str, text: str) -> str:
    """Spelt out, since the fault may be a character that does not show."""
    found = re.search(r"\(at line (\d+), column \d+\)$", message)
    return ": " + ascii(text.split("\n")[int(found[1]) - 1][:200]) if found else ""


def _config(table: dict[str, Any], root: Path) -> Config:
    for key, value in table.items():
        if key not in _TYPES:
            raise UsageError(f"[tool.opcase] has no key {key}{suggestion(key, _TYPES)}")
        if key in _LISTS and isinstance(value, str):
            value = table[key] = [value]
        (kind, in_words), item = _TYPES[key], dict if key == "setting" else str
        if not isinstance(value, kind) or (
            isinstance(value, list) and not all(isinstance(entry, item) for entry in value)
        ):
            raise UsageError(f"[tool.opcase] {key} takes {in_words}, not {value!r}")

    def located(path: str) -> str:
        path = os.path.expanduser(as_argument(path).replace("\\", "/"))
        return path if os.path.isabs(path) else os.path.relpath(root / path)

    limits = {name: amount(key, table[key]) for key, name in LIMIT_KEYS.items() if key in table}
    options = Options(
        plugins=tuple(located(p) if is_plugin_file(p) else p for p in table.get("plugins", ())),
        libraries=tuple(map(located, table.get("libraries", ()))),
        protos=tuple(map(located, table.get("protos", ()))),
        backends=tuple(table.get("backends", ())),
        import_roots=(os.getcwd(), str(root)),
        unchecked=check_names(table.get("no-check", [])),
        thorough=table.get("thorough", False),
        fail_on_weak=table.get("fail-on-weak", False),
        fail_on_skip=table.get("fail-on-skip", False),
        allow_outside_paths=table.get("allow-outside-paths", False),
        settings=tuple(table.get("setting", ())),
        limits=replace(Limits(), **limits),
    ).on_devices(table.get("device") or HOST)
    return Config(options, tuple(map(located, table.get("cases", ()))), table.get("timeout"))


def with_flags(options: Options, flags: dict[str, Any]) -> Options:
    """Lay flags over the configuration. Lists add to it, but backends replace it."""

    def joined(configured: tuple[str, ...], flag: str) -> tuple[str, ...]:
        by_place = {os.path.abspath(name): name for name in (*configured, *(flags.get(flag) or ()))}
        return tuple(by_place.values())

    limits = {
        name: amount(f"--{key}", value)
        for key, name in LIMIT_KEYS.items()
        if (value := flags.get(f"max_{name}")) is not None
    }
    if flags.get("device"):
        options = options.on_devices(flags["device"])
    return replace(
        options,
        plugins=joined(options.plugins, "plugin"),
        libraries=joined(options.libraries, "library"),
        protos=joined(options.protos, "proto"),
        backends=tuple(flags.get("backend") or options.backends),
        compat=bool(flags.get("compat")),
        unchecked=options.unchecked | check_names(flags.get("no_check") or []),
        thorough=options.thorough or bool(flags.get("thorough")),
        fail_on_weak=options.fail_on_weak or bool(flags.get("fail_on_weak")),
        fail_on_skip=options.fail_on_skip or bool(flags.get("fail_on_skip")),
        allow_outside_paths=options.allow_outside_paths or bool(flags.get("allow_outside_paths")),
        tags=tuple(flags.get("tag") or ()),
        dump=flags.get("dump") or "",
        limits=replace(options.limits, **limits),
    )
