"""The commands that describe ops and write case files."""

import argparse
import sys
from pathlib import Path

from opcase.cli.common import Parser, configured
from opcase.errors import CaseError, Skip, UsageError, counted
from opcase.files import SUFFIXES, refuse_existing, write_bytes
from opcase.harness.collect import Collector
from opcase.harness.session import Session
from opcase.ops.declare import find_op
from opcase.ops.registry import registry
from opcase.report.text import safe
from opcase.workflows import describe, manual
from opcase.workflows.discovery import case_files


def _start(parser: Parser, arguments: list[str]) -> tuple[Session, argparse.Namespace]:
    parser.add_loading_flags()
    flags = parser.read(arguments)
    return Session(configured(flags, getattr(flags, "paths", ())).options), flags


def ops(arguments: list[str]) -> int:
    parser = Parser(
        "ops",
        "Show ops, their parameters and their backends.",
        ["", "softmax", "--manual docs/ops.md"],
    )
    parser.add_argument("names", nargs="*", metavar="OP")
    parser.add_argument("--markdown", action="store_true", help="every op in full, on one page")
    parser.add_argument(
        "--manual",
        metavar="FILE.md",
        help="write an index there, and a page for each family in the folder FILE; replaces them",
    )
    _, flags = _start(parser, arguments)
    chosen = [find_op(name) for name in flags.names or registry.op_names()]
    if flags.manual:
        if Path(flags.manual).suffix != ".md":
            raise UsageError(f"--manual takes the name of a .md file, not {flags.manual}")
        pages = manual.pages(chosen, Path(flags.manual))
        for path, text in pages.items():
            write_bytes(path, text.encode(), overwrite=True)
        print(f"wrote {counted(len(pages), 'page')}")
        return 0
    if flags.markdown:
        print("# Ops\n\n`opcase ops --markdown` writes this page from the ops' declarations.\n")
    if flags.names or flags.markdown:
        print("\n\n".join(map(describe.page, chosen)))
    else:
        for op in chosen:
            print(f"{describe.headline(op)}  [{', '.join(registry.backends(op.name))}]")
    return 0


def new(arguments: list[str]) -> int:
    parser = Parser(
        "new",
        "Write a commented case that passes.",
        ["softmax", "my_op cases/my_op/sizes.prototxt --plugin mine.py"],
    )
    parser.add_argument("op", metavar="OP")
    parser.add_argument("file", nargs="?", metavar="FILE", help="by default cases/OP/OP.prototxt")
    parser.add_force()
    _, flags = _start(parser, arguments)
    text = describe.first_case(find_op(flags.op))
    path = Path(flags.file or f"cases/{flags.op}/{flags.op}.prototxt")
    write_bytes(path, text.encode(), overwrite=flags.force)
    print(f"wrote {path}")
    return 0


def expand(arguments: list[str]) -> int:
    from opcase.workflows.expand import Inexpressible, expanded

    description = "Write each point of a sweep as a plain file that uses MLU-OPS' fields alone."
    parser = Parser("expand", description, ["sizes.prototxt -o plain/ --with-outputs"])
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH")
    add(
        "-o",
        "--output",
        default="expanded",
        metavar="DIR",
        help="gets a folder for each op (expanded)",
    )
    add("--with-outputs", action="store_true", help="store the reference's outputs")
    add(
        "--allow-additions",
        action="store_true",
        help="use opcase's own fields where they are needed",
    )
    parser.add_force()
    session, flags = _start(parser, arguments)
    tests = list(Collector(session).tests(case_files(flags.paths), "check"))
    if not flags.force:
        for test in tests:
            refuse_existing(Path(flags.output, test.suite, f"{test.case}.prototxt"))
    left_out = 0
    for test in tests:
        try:
            files = expanded(
                session, test, stored=flags.with_outputs, additions=flags.allow_additions
            )
        except CaseError as error:
            raise UsageError(session.cases.located(test, error)) from None
        except (Inexpressible, Skip) as reason:
            print(safe(f"left out {test.name}: {reason}"), file=sys.stderr)
            left_out += 1
        else:
            _write_all(Path(flags.output), files, flags.force)
    print(f"wrote {counted(len(tests) - left_out, 'case')} to {flags.output}")
    if not tests:
        return 5
    return 1 if left_out else 0


def _write_all(folder: Path, files: dict[Path, bytes], force: bool) -> None:
    if not force:
        for path in files:
            refuse_existing(folder / path)
    for path, content in files.items():
        write_bytes(folder / path, content)


def convert(arguments: list[str]) -> int:
    from opcase.workflows.convert import convert

    parser = Parser(
        "convert",
        "Convert a case between text and binary, bit for bit.",
        ["a.prototxt a.pb", "a.pb"],
    )
    parser.add_argument("source", metavar="FILE")
    parser.add_argument(
        "target", nargs="?", metavar="NEW_FILE", help="by default the other form, beside it"
    )
    parser.add_force()
    session, flags = _start(parser, arguments)
    source = Path(flags.source)
    other_suffix = ".prototxt" if source.suffix.lower() == ".pb" else ".pb"
    target = Path(flags.target or source.with_suffix(other_suffix))
    for path in (source, target):
        if path.suffix.lower() not in SUFFIXES:
            raise UsageError(f"{path} is not a case file, which ends in {', '.join(SUFFIXES)}")
    try:
        written = convert(source, target, session.options, overwrite=flags.force)
    except CaseError as error:
        place = f"{source}:{error.line}" if error.line else source
        raise UsageError(f"{place}: {error}") from None
    for path in written:
        print(safe(f"wrote {path}"))
    return 0


def import_cases(arguments: list[str]) -> int:
    from opcase.workflows.onnx_import import onnx_cases

    parser = Parser(
        "import", "Write ONNX's single-node tests of our ops as cases.", ["onnx onnx_cases/"]
    )
    parser.add_argument("source", choices=["onnx"])
    parser.add_argument(
        "folder", nargs="?", default="onnx_cases", metavar="DIR", help="by default onnx_cases"
    )
    parser.add_force()
    _, flags = _start(parser, arguments)
    files, left_out = onnx_cases()
    _write_all(Path(flags.folder), files, flags.force)
    for name, reason in left_out.items():
        print(f"left out {name}: {reason}")
    print(f"wrote {counted(len(files), 'case')} to {flags.folder}, and left out {len(left_out)}")
    return 0


def include_dir(arguments: list[str]) -> int:
    from opcase.call.abi import INCLUDE_DIR

    Parser("include-dir", "Print the folder that holds opcase.h and the schema.", [""]).read(
        arguments
    )
    print(INCLUDE_DIR)
    return 0


def schema(arguments: list[str]) -> int:
    from opcase.call.abi import INCLUDE_DIR

    description = "Print the path of the case schema. Its imports start at `opcase include-dir`."
    Parser("schema", description, [""]).read(arguments)
    print(INCLUDE_DIR / describe.SCHEMA_FILE)
    return 0
