"""A case file: which op it names, its Node, its variants, and the line of each field."""

import os
import re
import stat
from collections import Counter
from functools import cached_property
from pathlib import Path

from google.protobuf import message

from opcase import schema
from opcase.case import bulk, scan
from opcase.case.nodes import overlaid, path_in_overlay
from opcase.errors import CaseError
from opcase.files import decode
from opcase.options import Limits, byte_size
from opcase.schema import Message

# The fields that decide which tests a file has, and their names, apart from Node's own `name`.
_LISTING_FIELDS = (
    *("sweep", "variant", "where", "sample", "on_invalid"),
    *("name_template", "reuse", "guards"),
)
# A `name` that does not open a block, as that of a `param` or a `size` usually does.
_LOOSE_NAME = re.compile(r"name(?<!\wname)(?<!\{ name)\b")


class CaseFile:
    """One file, which is read at once and parsed only when that is needed."""

    def __init__(self, path: str, limits: Limits, content: bytes | None = None) -> None:
        self.path = Path(path)
        self.limits = limits
        raw = self._read() if content is None else content
        self.size = len(raw)
        is_binary = self.path.suffix.lower() == ".pb"
        self._binary = raw if is_binary else b""
        self.text = None if is_binary else decode(raw)

    def _read(self) -> bytes:
        try:
            status = os.stat(self.path)
            if not stat.S_ISREG(status.st_mode):
                raise CaseError("it is not a regular file")
            if status.st_size > self.limits.file_size:
                raise CaseError(
                    f"the file has {byte_size(status.st_size)}, over the limit of "
                    f"{byte_size(self.limits.file_size)} (--max-file-size)"
                )
            with open(self.path, "rb", buffering=0) as stream:
                return stream.read()
        except OSError as error:
            raise CaseError(f"cannot read the file: {error.strerror}") from None

    @cached_property
    def op_name(self) -> str:
        """Empty if there is none. A text file need not parse to have one."""
        written = scan.op_name(self.text or "", self.limits.depth)
        if written.isidentifier():
            return written
        try:
            node = self.node
        except CaseError:
            return written
        # protobuf gives bytes for a name that is not UTF-8.
        return node.op_name if node.HasField("op_name") and isinstance(node.op_name, str) else ""

    @cached_property
    def is_plain(self) -> bool:
        """Whether the file is surely one test named after it, and can be listed unparsed."""
        if self.text is None or any(field in self.text for field in _LISTING_FIELDS):
            return False
        return not _LOOSE_NAME.search(self.text)

    @cached_property
    def node(self) -> Message:
        if self.text is not None:
            from opcase.case.text import parse_text

            node = parse_text(self.text, self.limits.depth)
        else:
            try:
                node = schema.node_class().FromString(self._binary)
            except (message.DecodeError, UnicodeDecodeError):
                raise CaseError("not a binary Node; a text case needs a text suffix") from None
        if node.format_version > schema.FORMAT_VERSION:
            raise CaseError(
                f"the file has format_version {node.format_version}, and this opcase reads up "
                f"to {schema.FORMAT_VERSION}",
                ("format_version",),
            )
        return node

    @cached_property
    def base(self) -> Message:
        """The Node without its variants, which are checked here."""
        node = self.node
        if not node.variant:
            return node
        uses = Counter(variant.name for variant in node.variant)
        for index, variant in enumerate(node.variant):
            if not variant.name or uses[variant.name] > 1:
                raise CaseError("each variant needs a name of its own", ("variant", index))
            if variant.variant or variant.reuse or variant.HasField("op_name"):
                problem = "a variant cannot have variants or an op_name, or reuse cases"
                raise CaseError(problem, ("variant", index))
        base = type(node)()
        base.CopyFrom(node)
        base.ClearField("variant")
        return base

    def variant(self, index: int) -> Message:
        """A variant laid over the base. A file without variants has one, the base itself."""
        if not self.node.variant:
            return self.base
        return overlaid(self.base, self.node.variant[index])

    def line(self, error: CaseError, variant: int | None = None) -> int:
        """Of an error in one variant, or without one, in the file as it is written."""
        if error.line or self.text is None:
            return error.line
        at = error.at
        is_parsed = "node" in vars(self)
        if is_parsed and variant is not None and variant < len(self.node.variant):
            in_variant = path_in_overlay(self.node, self.node.variant[variant], at)
            if in_variant is not None:
                at = ("variant", variant, *in_variant)
        return self._lines.of(at or ("op_name",))

    @cached_property
    def _lines(self) -> scan.FieldLines:
        reduced, _ = bulk.cut_runs(self.text or "")
        return scan.FieldLines(reduced, self.limits.depth)
