"""The fast path for text against protobuf's own parser."""

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from opcase import schema
from opcase.case import bulk, outline
from opcase.case.text import parse_text
from opcase.errors import CaseError

VALUES = {
    "value_f": st.floats().map(repr) | st.integers(-99, 99).map(str),
    "value_i": st.integers(-(2**31), 2**31 - 1).map(str),
    "value_ul": st.integers(0, 2**64 - 1).map(str),
    "value_h": st.integers(0, 2**32 - 1).map(lambda word: f'"{word:x}"'),
}
NOISE = [
    *(
        "#",
        "# it's",
        '"',
        "'",
        "\n",
        " ",
        ",",
        ";",
        "}",
        "{",
        "[",
        "]",
        ":",
        "-",
        "0",
        "e",
        "f",
        ".",
    ),
    *(
        "value_f: 1.5f ",
        "value_f: 010 ",
        "value_i: 0x1F ",
        "value_i: 99999999999 ",
        "value_f: 1e99 ",
    ),
    *('value_h: "a" "b" ', "shape { ", "} input { ", "bogus: ", "random_data { ", "\\", "\t", "é"),
    *("value_f: 3.4028235e38 ", "value_f: -nan ", "value_ul: -1 ", 'id: "value_f: 1" ', "\x0c"),
]


@st.composite
def case_texts(draw):
    parts = [f'op_name: "x" # {"-" * 1024}\n']
    for _ in range(draw(st.integers(1, 2))):
        parts.append("input {\n")
        for field in draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=2)):
            values = draw(st.lists(VALUES[field], min_size=1, max_size=4)) * 18
            gap = draw(st.sampled_from(["\n  ", " "]))
            if draw(st.booleans()):
                parts += [f"{field}: {value}{gap}" for value in values]
            else:
                parts += [f"{field}: [", *(f"{value},{gap}" for value in values), f"{values[0]}]\n"]
        parts.append("}\n")
    for noise in draw(st.lists(st.sampled_from(NOISE), max_size=3)):
        at = draw(st.integers(1, len(parts) - 1))
        cut = draw(st.sampled_from([0, 0, 3, 9, len(parts[at])]))
        parts[at] = parts[at][:cut] + noise + parts[at][cut:]
    return "".join(parts)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(case_texts())
def test_agrees_with_protobuf_on_values_and_error_lines(text):
    try:
        expected = text_format.Parse(text, schema.node_class()())
    except text_format.ParseError as theirs:
        with pytest.raises(CaseError) as ours:
            parse_text(text, 32)
        assert ours.value.line == (theirs.GetLine() or text.count("\n") + 1)
    else:
        assert parse_text(text, 32).SerializeToString() == expected.SerializeToString()


@pytest.mark.parametrize("entry", ["value_f: -1.5e-3\n", 'value_h: "3f80"\n', "value_l: -7 "])
def test_long_runs_take_the_fast_path(entry):
    text = f"input {{\n{entry * 500}}}\n"
    reduced, runs = bulk.cut_runs(text)
    assert len(runs) == 1
    assert len(reduced.split()) < 8
    assert reduced.count("\n") == text.count("\n")


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*NOISE, "op_name", "input", "<", ">", "op_type"])).map("".join))
def test_any_text_parses_or_is_a_case_error(text):
    assert isinstance(outline.op_name(text, 32), str)
    assert outline.line_of(text, ("input", 0, "shape")) >= 1
    try:
        parse_text(text, 32)
    except CaseError as error:
        assert str(error)


def test_outline_finds_fields_in_every_syntax():
    text = (
        '# op_name: "no"\ninput: [{id: "a"},\n <id: "}"\n shape {}>]\ninput {\n}\nop_name:\n"yes"'
    )
    assert outline.op_name(text, 32) == "yes"
    assert outline.line_of(text, ("input", 1, "shape")) == 4
    assert outline.line_of(text, ("input", 2, "dtype")) == 5


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("// note", "comments start with #"),
        ("name: \u201cx\u201d", "straight quotes"),
        ("seed = 3", "colon"),
        ("input {", "closing brace"),
    ],
)
def test_errors_hint_at_common_slips(line, hint):
    with pytest.raises(CaseError, match=hint):
        parse_text(f'op_name: "x"\n{line}', 32)
