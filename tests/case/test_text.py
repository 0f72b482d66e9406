"""The fast path for text against protobuf's own parsers."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import text_format
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opcase import schema
from opcase.case import bulk, scan
from opcase.case.source import CaseFile
from opcase.case.text import parse_text
from opcase.errors import CaseError
from opcase.options import Limits

VALUES = {
    "value_f": st.floats().map(repr) | st.integers(-99, 99).map(str),
    "value_i": st.integers(-(2**31), 2**31 - 1).map(str),
    "value_ul": st.integers(0, 2**64 - 1).map(str),
    "value_h": st.integers(0, 2**32 - 1).map(lambda word: f'"{word:x}"'),
}
MARKS = ["#", "# it's", '"', "'", "\n", " ", ",", ";", "}", "{", "[", "]", ":", "-", *"0ef."]
NOISE = [
    *MARKS,
    *("value_f: 1.5f ", "value_f: 010 ", "value_i: 0x1F ", "value_i: 99999999999 "),
    *("value_f: 1e99 ", 'value_h: "a" "b" ', "shape { ", "} input { ", "bogus: ", "random_data { "),
    *("\\", "\t", "é", "value_f: 3.4028235e38 ", "value_f: -nan ", "value_ul: -1 "),
    *('id: "value_f: 1" ', "\x0c"),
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


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(case_texts())
def test_agrees_with_protobuf_on_values_and_error_lines(text):
    try:
        expected = text_format.Parse(text, schema.node_class()())
    except text_format.ParseError as theirs:
        assume(not re.search(r"-[\s#]", text.partition("\n")[2]))  # valid, but not to this parser
        with pytest.raises(CaseError) as ours:
            parse_text(text, 32)
        assert ours.value.line == (theirs.GetLine() or text.count("\n") + 1)
    else:
        assert parse_text(text, 32).SerializeToString() == expected.SerializeToString()


def valid_text(draw):
    """A case whose values are mostly plain, with now and then one of the format's other forms."""

    def gap():
        return draw.choice([" ", "\n", "\t", " # it's - 1 \"\n"])

    def value(field, odd):
        if field == "value_h":
            word = f"{draw.getrandbits(32):08x}"
            forms = [f"\"{word[:3]}\"{gap()}'{word[3:]}'", f"'{word}'", f'"\\x30{word[1:]}"']
            return draw.choice(forms) if odd else f'"{word}"'
        number = str(draw.randrange(1000)) if field == "value_i" else f"{draw.expovariate(0.01):g}"
        forms = ["0x1F", "017"] if field == "value_i" else ["inf", "1.5f", ".5", "2.", "1E+3"]
        if odd:
            return draw.choice(["", "-", f"-{gap()}"]) + draw.choice([number, *forms])
        return draw.choice(["", "-"]) + number

    def tensor():
        field, count = draw.choice(["value_f", "value_h", "value_i"]), draw.choice([3, 90])
        odd = draw.sample([0, count // 2, count - 1], draw.randrange(3))
        values = [value(field, index in odd) for index in range(count)]
        if draw.random() < 0.3:
            return f"input <{field}: [{', '.join(values)}]>"
        return "input {" + "".join(f"\n  {field}: {each}" for each in values) + gap() + "}"

    name = draw.choice(['"sqrt"', f'"sq"{gap()}"rt"', "'sqrt' '_backward'", '"sq\\162t"'])
    fields = [f"op_name:{gap()}{name}", f"seed: -{gap()}7", tensor(), tensor()]
    draw.shuffle(fields)
    return draw.choice(["\n", ";", ", "]).join(fields)


@pytest.mark.extras
def test_reads_every_valid_form_as_protoc_does():
    draw = random.Random(1)
    texts = [valid_text(draw) for _ in range(150)]
    descriptors = Path(schema.__file__).with_name("schema.binpb")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--descriptor_set_in={descriptors}"]
    together = "".join(f"variant {{\n{text}\n}}" for text in texts).encode()
    encoded = subprocess.check_output(
        [*protoc, "--encode=opcase.Node", "opcase/case.proto"], input=together
    )
    for text, theirs in zip(texts, schema.node_class().FromString(encoded).variant, strict=True):
        ours = CaseFile("a.prototxt", Limits(), text.encode())
        assert ours.op_name == theirs.op_name, text
        assert ours.node.SerializeToString() == theirs.SerializeToString(), text
    assert sum(bool(bulk.cut_runs(text)[1]) for text in texts) > 30


def test_a_sign_may_stand_apart_from_its_number():
    node = parse_text('input { id: "- 1" value_f: - 1.5 value_f: - # note\n inf }', 32)
    assert (node.input[0].id, node.input[0].value_f) == ("- 1", [-1.5, float("-inf")])


def test_a_long_run_may_end_in_adjacent_strings():
    entries = 'value_h: "3f800000"\n' * 99
    node = parse_text(f'input {{ {entries} value_h: "4000" "0000" }}', 32)
    assert node.input[0].value_h[98:] == ["3f800000", "40000000"]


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
    assert isinstance(scan.op_name(text, 32), str)
    assert scan.FieldLines(text, 32).of(("input", 0, "shape")) >= 1
    try:
        parse_text(text, 32)
    except CaseError as error:
        assert str(error)


def test_a_scan_finds_fields_in_every_syntax():
    text = (
        '# op_name: "no"\ninput: [{id: "a"},\n <id: "}"\n shape {}>]\ninput {\n}\nop_name:\n"yes"'
    )
    assert scan.op_name(text, 32) == "yes"
    assert scan.FieldLines(text, 32).of(("input", 1, "shape")) == 4
    assert scan.FieldLines(text, 32).of(("input", 2, "dtype")) == 5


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
