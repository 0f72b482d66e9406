"""A case file: which op it names, its Node, its variants, and the line of each field."""

import re
from functools import cached_property
from pathlib import Path

from google.protobuf import message, unknown_fields

from opcase import schema
from opcase.case import bulk, outline
from opcase.errors import CaseError
from opcase.files import decode
from opcase.options import Limits, byte_size
from opcase.schema import Message

DATA_FIELDS = (
    *("value_h", "value_f", "value_i", "value_l", "value_ui", "value_ul"),
    *("path", "random_data"),
)
_SEVERAL_TESTS = re.compile(r"sweep|variant|tags|where")


class CaseFile:
    def __init__(self, path: str, limits: Limits, content: bytes | None = None) -> None:
        self.path = Path(path)
        self.limits = limits
        self._raw = self._read() if content is None else content
        self.text = None if self.path.suffix.lower() == ".pb" else decode(self._raw)
        if self.text is not None:
            self._raw = b""

    def _read(self) -> bytes:
        try:
            if self.path.exists() and not self.path.is_file():
                raise CaseError("it is not a regular file")
            size = self.path.stat().st_size
            if size > self.limits.file_size:
                raise CaseError(
                    f"the file has {byte_size(size)}, over the limit of "
                    f"{byte_size(self.limits.file_size)} (--max-file-size)"
                )
            return self.path.read_bytes()
        except OSError as error:
            raise CaseError(f"cannot read the file: {error.strerror}") from None

    @cached_property
    def op_name(self) -> str:
        """Empty if there is none. A text file need not parse to have one."""
        name = "" if self.text is None else outline.op_name(self.text, self.limits.depth)
        if name.isidentifier():
            return name
        try:
            parsed = self.node.op_name if self.node.HasField("op_name") else ""
        except CaseError:
            return name
        return parsed if isinstance(parsed, str) else ""

    @property
    def is_plain(self) -> bool:
        """Whether the file is surely one test, which can be listed without parsing it."""
        return self.text is not None and not _SEVERAL_TESTS.search(self.text)

    @cached_property
    def node(self) -> Message:
        if self.text is not None:
            from opcase.case.text import parse_text

            node = parse_text(self.text, self.limits.depth)
        else:
            try:
                node = schema.node_class().FromString(self._raw)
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
    def variants(self) -> list[Message]:
        names = [variant.name for variant in self.node.variant]
        for index, variant in enumerate(self.node.variant):
            if not variant.name or names.count(variant.name) > 1:
                raise CaseError("each variant needs a name of its own", ("variant", index))
            if variant.variant or variant.HasField("op_name"):
                raise CaseError("a variant cannot have variants or an op_name", ("variant", index))
        return [_overlaid(self.node, variant) for variant in self.node.variant] or [self.node]

    def line(self, error: CaseError, variant: int = 0) -> int:
        if error.line or self.text is None:
            return error.line
        at = error.at
        if "node" in self.__dict__ and self.node.variant and at[:1] != ("variant",):
            at = self._in_variant(at, variant)
        return outline.line_of(bulk.cut_runs(self.text)[0], at or ("op_name",))

    def _in_variant(self, at: outline.Path, variant: int) -> outline.Path:
        if len(at) > 1 and isinstance(at[1], int):
            inherited = len(getattr(self.node, str(at[0])))
            if at[1] < inherited:
                return at
            at = (at[0], at[1] - inherited, *at[2:])
        return ("variant", variant, *at)


def _overlaid(base: Message, variant: Message) -> Message:
    """Tensors are matched by id; the lists of a case grow; all else is replaced."""
    node = type(base)()
    node.CopyFrom(base)
    node.ClearField("variant")
    for field, value in variant.ListFields():
        if field.name in ("input", "output"):
            listed = getattr(node, field.name)
            inherited = {tensor.id: tensor for tensor in listed}
            for tensor in value:
                _overlay_tensor(inherited.get(tensor.id) or listed.add(), tensor)
        elif field.name in ("param", "size", "sweep", "where", "setting"):
            getattr(node, field.name).extend(value)
        else:
            _replace(node, field, value)
    return node


def _overlay_tensor(tensor: Message, change: Message) -> None:
    if data_field(change):
        for name in DATA_FIELDS:
            tensor.ClearField(name)
    if change.HasField("shape"):
        tensor.ClearField("shape")
    for field, value in change.ListFields():
        _replace(tensor, field, value)


def _replace(target: Message, field: Message, value: Message) -> None:
    if schema.is_repeated(field):
        target.ClearField(field.name)
        getattr(target, field.name).extend(value)
    elif field.message_type:
        getattr(target, field.name).SetInParent()
        for inner, inner_value in value.ListFields():
            _replace(getattr(target, field.name), inner, inner_value)
    else:
        setattr(target, field.name, value)


def data_field(tensor: Message) -> str:
    """The field that a tensor's data comes from; empty if it has none."""
    inline, single = DATA_FIELDS[:-2], DATA_FIELDS[-2:]
    found = [name for name in inline if len(getattr(tensor, name))]
    return next(iter(found or filter(tensor.HasField, single)), "")


def unknown_numbers(root: Message, prefix: str = "") -> list[tuple[str, bool]]:
    """Each binary field that the schema lacks, and whether only its enum value is unknown."""
    known = root.DESCRIPTOR.fields_by_number
    found = []
    unknowns: Message = unknown_fields.UnknownFieldSet(root)
    for unknown in unknowns:
        field = known.get(unknown.field_number)
        name = f"{field.name} = {unknown.data!r}" if field else f"field {unknown.field_number}"
        found.append((prefix + name, field is not None and field.name != "op_type"))
    for field, value in root.ListFields():
        if field.message_type:
            for item in value if schema.is_repeated(field) else [value]:
                found += unknown_numbers(item, f"{prefix}{field.name}.")
    return found
