"""What keeps a set of journals from being the whole, present result of one run."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

from opcase.digests import ABSENT, differ, digest_of, split
from opcase.errors import counted
from opcase.report.journal import Entry, Journal, Key

Contents = Mapping[Journal, Mapping[Key, Entry]]
_MOST_NAMED = 8


def gaps(contents: Contents, merged: Sequence[tuple[Journal, Entry]]) -> Iterator[str]:
    """`merged` has the results that count."""
    yield from _missing_results(contents)
    runs: dict[tuple[int, str], dict[int, Journal]] = defaultdict(dict)
    for journal in sorted(contents, key=lambda journal: journal.header.get("started", 0)):
        index, total = journal.header.get("shard", (0, 1))
        runs[total, journal.header.get("division", "")][index] = journal
    yield from _missing_shards(runs)
    for shards in runs.values():
        yield from _different_code({journal: contents[journal] for journal in shards.values()})
    changed = list(dict.fromkeys(_changed_files(merged)))
    for file in changed[:_MOST_NAMED]:
        yield f"{file} has changed since its tests passed; run them again"
    if changed[_MOST_NAMED:]:
        yield f"so have {counted(len(changed) - _MOST_NAMED, 'more file')}"


def _missing_results(contents: Contents) -> Iterator[str]:
    for journal, entries in contents.items():
        if not journal.header:
            yield f"{journal.name} is empty"
        elif (missing := journal.header.get("tests", 0) - len(entries)) > 0:
            yield f"{journal.name} lacks {counted(missing, 'result')}; --resume continues its run"


def _missing_shards(runs: Mapping[tuple[int, str], Mapping[int, Journal]]) -> Iterator[str]:
    """Shards make a whole only if they divided the same list of tests."""
    present = {(index, total) for (total, _), shards in runs.items() for index in shards}
    for (total, _), shards in runs.items():
        for index in sorted(set(range(total)) - shards.keys()):
            problem = f"shard {index} of {total} has no journal"
            if (index, total) in present:
                problem += f" from the same list of tests as {shards[min(shards)].name}"
            yield problem


def _different_code(shards: Contents) -> Iterator[str]:
    """Each shard is compared with the first that has the same file or the same backend."""
    firsts: dict[tuple[str, str], tuple[Journal, str]] = {}
    for journal, entries in shards.items():
        facts = {("file", name): digest for name, digest in _files_of(journal)}
        facts |= {
            ("backend", entry.backend): entry.code for entry in entries.values() if entry.code
        }
        for (kind, name), digest in facts.items():
            first, earlier = firsts.setdefault((kind, name), (journal, digest))
            if differ(earlier, digest):
                what = f"versions of {name}" if kind == "file" else "plugins, libraries or checks"
                yield f"the shards {first.name} and {journal.name} ran different {what}"
                return


def _files_of(journal: Journal) -> Iterator[tuple[str, str]]:
    """The files that its code loaded or read, but for those of one machine's own."""
    for name, digest in sorted(journal.loaded):
        if not split(name)[0] and (name.endswith(".py") or not os.path.isabs(name)):
            yield name, digest


def _changed_files(merged: Iterable[tuple[Journal, Entry]]) -> Iterator[str]:
    """Only files that are here can tell: a journal may be read far from where it was written."""
    now, folders = cache(digest_of), dict[Journal, str]()
    for journal, entry in merged:
        if entry.status != "passed":
            continue
        if journal not in folders:
            folder = journal.header.get("folder", "")
            folders[journal] = folder if os.path.isdir(folder) else os.curdir
            project = os.path.join(folders[journal], journal.header.get("project", ""))
            for name, digest in _files_of(journal):
                file = os.path.join(project, name)
                if not os.path.isabs(name) and now(file) != ABSENT and differ(digest, now(file)):
                    yield name
        case = os.path.join(folders[journal], entry.file)
        if entry.file and now(case) != ABSENT:
            for name, digest in journal.result_at(entry.offset).case_files.items():
                if differ(digest, now(os.path.join(os.path.dirname(case), name))):
                    yield os.path.normpath(os.path.join(os.path.dirname(entry.file), name))
