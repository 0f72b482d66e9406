"""Explaining a dead worker from its exit status and its last words."""

import re
import shutil
import signal
import subprocess
from pathlib import Path

_RUNNER = str(Path(__file__).parents[1])
_STACKS = re.compile(r"\n?Native stack:\n|Fatal Python error: ")
_NATIVE_FRAME = re.compile(r"^(/.*?)\((\w*)\+(0x[0-9a-f]+)\)\s*\[0x[0-9a-f]+\]$", re.MULTILINE)
_PYTHON_FRAME = re.compile(r'^  File "(.*)", line \d+.*$', re.MULTILINE)
_NOT_THE_KERNEL = re.compile(r"crash-\w+\.so|libc[.-]|libpthread")


def describe_death(who: str, status: int, overdue: str, stage: str, output: str) -> tuple[str, str]:
    """The message, and what the process had printed before its stack."""
    printed, *rest = _STACKS.split(output, maxsplit=1)
    stacks = "".join(rest)
    if overdue:
        headline = overdue
    elif status >= 0:
        headline = f"{who} exited the process, with exit status {status}"
    else:
        names = {known.value: known.name for known in signal.Signals}
        headline = f"{who} crashed with {names.get(-status, -status)} ({signal.strsignal(-status)})"
        if -status == signal.SIGKILL:
            headline += ", which usually means that the system ran out of memory"
    lines = [f"{headline} {stage}".rstrip()]
    if "protected page" in stage and not overdue:
        lines.append("it read or wrote outside a buffer")
    current_thread = stacks.partition("Current thread")[2].partition("\n\n")[0]
    frames = _native_frames(stacks) + [
        frame[0]
        for frame in _PYTHON_FRAME.finditer(current_thread)
        if who != "the kernel" or not frame[1].startswith((_RUNNER, "<frozen"))
    ]
    if frames:
        lines += ["stack, innermost first:", *frames[:20]]
    return "\n".join(lines), printed.rstrip()


def _native_frames(stacks: str) -> list[str]:
    frames: list[str] = []
    for library, symbol, offset in _NATIVE_FRAME.findall(stacks):
        if "libffi" in library or "python" in Path(library).name:
            break
        if not _NOT_THE_KERNEL.search(library):
            place = "" if symbol else _source_line(library, offset, is_caller=bool(frames))
            frames.append(f"  {place or f'{Path(library).name}({symbol}+{offset})'}")
    return frames


def _source_line(library: str, offset: str, is_caller: bool) -> str:
    if not (addr2line := shutil.which("addr2line")):
        return ""
    # A caller's address is the one after its call.
    command = [addr2line, "-Cfpe", library, hex(int(offset, 16) - is_caller)]
    found = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return "" if found.stdout.startswith("??") else found.stdout.strip()
