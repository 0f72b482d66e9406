"""From case files to named tests."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from opcase.case.axes import slug
from opcase.case.plan import make_plan
from opcase.errors import CaseError, NotSupported
from opcase.harness.guards import guard_plans
from opcase.harness.plugins import find_kernel
from opcase.harness.session import Session
from opcase.ops.declare import find_op
from opcase.ops.op import Op
from opcase.ops.registry import registry
from opcase.records import INVALID, LeftOut, Test


class Collector:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.left_out = LeftOut(backends=session.backends)

    def tests(self, files: Sequence[str], task: str = "run") -> Iterator[Test]:
        """Sorted by op and case. "run" gives a test for each backend; other tasks give one."""
        by_op = defaultdict(list)
        for file in files:
            by_op[self.session.cases.op_name(file)].append(file)
        for op_name in sorted(by_op, key=lambda name: name or INVALID):
            seen: set[int] = set()
            for stem, file in sorted(_distinct_stems(by_op[op_name])):
                template = Test(slug(op_name) or INVALID, stem, "", file, task=task)
                yield from self._file_tests(template, op_name, seen)

    def _file_tests(self, template: Test, op_name: str, seen: set[int]) -> Iterator[Test]:
        op = registry.op(op_name)
        backends = [b for b in self.session.backends if op is None or _has_kernel(op, b)]
        lacking = len(self.session.backends) - len(backends)
        self.left_out.without_kernel.update([op_name] * (not backends))
        if template.task != "run" or not op_name:
            lacking = int(template.task == "bench" and not backends)
            backends = [] if lacking else [""]
        for suffix, variant, point in self._points(template, op):
            case = template.case + suffix
            while hash(case) in seen:
                case += "_again"
            seen.add(hash(case))
            self.left_out.deselected += lacking
            for backend in backends:
                test = Test(
                    template.suite, case, backend, template.file, variant, point, template.task
                )
                if op is None or self._has_tags(test):
                    yield test
                else:
                    self.left_out.deselected += 1

    def _points(self, template: Test, op: Op | None) -> Iterator[tuple[str, int, int]]:
        """A case that cannot be expanded is one test, whose point is -1 and which reports why."""
        if op is None or template.task == "audit":
            yield "", 0, 0
            return
        try:
            source = self.session.cases.source(template.file)
            variants = [] if source.is_plain else source.variants
        except CaseError:
            variants = []
        if not variants:
            yield "", 0, 0
        for variant, node in enumerate(variants):
            try:
                sweep = self.session.cases.sweep(template._replace(variant=variant))
                for point in sweep.points():
                    yield sweep.name(point), variant, point
                self.left_out.dropped += sweep.dropped
            except CaseError:
                yield slug(node.name and f"_{node.name}"), variant, -1

    def _has_tags(self, test: Test) -> bool:
        wanted = self.session.options.tags
        if not wanted:
            return True
        try:
            plan = make_plan(self.session.cases.sweep(test).draft(max(test.point, 0)))
            tags = self.session.configured.settings(test, plan).tags
        except CaseError:
            return True
        chosen = [tag for tag in wanted if not tag.startswith("!")]
        excluded = any(f"!{tag}" in wanted for tag in tags)
        return not excluded and (not chosen or any(tag in chosen for tag in tags))

    def guard_tests(self, op_names: Sequence[str]) -> Iterator[Test]:
        for op in map(find_op, sorted(set(op_names)) or registry.op_names()):
            for backend in self.session.backends:
                try:
                    kernel = find_kernel(op, backend)
                    names = list(guard_plans(kernel)) if kernel else []
                except (NotSupported, CaseError):
                    names = ["valid"]  # which reports why
                self.left_out.deselected += not names
                for name in names:
                    yield Test(
                        op.name, f"guard_{slug(name)}", backend, "", task="guard", detail=name
                    )


def _has_kernel(op: Op, backend: str) -> bool:
    try:
        return find_kernel(op, backend) is not None
    except NotSupported:
        return True  # its tests are skipped, with the reason


def _distinct_stems(files: Sequence[str]) -> list[tuple[str, str]]:
    """Each file's stem, with as much of its path as tells it from the others."""
    # Read as UTF-8 whatever the locale, so that a test has one name everywhere.
    paths = {
        file: Path(os.fsencode(Path(file).absolute()).decode(errors="surrogateescape"))
        for file in files
    }
    names = {file: slug(path.stem) for file, path in paths.items()}
    in_folder = Counter((paths[file].parent, name) for file, name in names.items())
    for file, path in paths.items():
        if in_folder[path.parent, names[file]] > 1:
            names[file] = slug(path.name)
    for depth in range(max(len(path.parents) for path in paths.values()) - 1):
        folders = defaultdict(set)
        for file, name in names.items():
            folders[name].add(slug(str(paths[file].parent)))
        clashing = [file for file, name in names.items() if len(folders[name]) > 1]
        if not clashing:
            break
        for file in clashing:
            if depth < len(paths[file].parents):
                names[file] = f"{slug(paths[file].parents[depth].name)}_{names[file]}"
    return [(name, file) for file, name in names.items()]
