"""Between text and binary cases, bit for bit or not at all."""

import numpy as np

from opcase.case.source import CaseFile, data_field, unknown_numbers
from opcase.case.text import parse_text
from opcase.case.writer import text_of
from opcase.errors import CaseError
from opcase.schema import Message


def converted(source: CaseFile, *, binary: bool) -> bytes:
    node = source.node
    if unknown := [name for name, _ in unknown_numbers(node)]:
        raise CaseError(
            f"converting would drop what the schema does not know: {', '.join(unknown[:8])}; "
            "--proto adds a fork's fields"
        )
    if binary:
        return bytes(node.SerializeToString())
    for each in (node, *node.variant):
        for tensor in (*each.input, *each.output):
            _keep_nan_bits(tensor)
    text = text_of(node)
    if (
        parse_text(text.decode(), source.limits.depth).SerializeToString()
        != node.SerializeToString()
    ):
        raise CaseError("text cannot hold one of its values bit for bit, such as a NaN's payload")
    return text


def _keep_nan_bits(tensor: Message) -> None:
    """Text has one spelling of NaN, so float32 values with any other NaN become bit patterns."""
    is_float32 = tensor.dtype == tensor.DESCRIPTOR.fields_by_name["dtype"].default_value
    if is_float32 and data_field(tensor) == "value_f":
        # Reading the field would pass through double, which changes a signalling NaN.
        alone = type(tensor)()
        alone.CopyFrom(tensor)
        for field, _ in alone.ListFields():
            if field.name != "value_f":
                alone.ClearField(field.name)
        patterns = np.frombuffer(alone.SerializeToString()[-4 * len(tensor.value_f) :], "<u4")
        if (((patterns & 0x7FFFFFFF) > 0x7F800000) & (patterns != 0x7FC00000)).any():
            tensor.ClearField("value_f")
            tensor.value_h.extend(f"{pattern:08x}" for pattern in patterns.tolist())
