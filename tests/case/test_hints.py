"""A mistake in a case's text is answered with what to type."""

import pytest

from opcase.case.text import parse_text
from opcase.errors import CaseError, suggestion


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("input { dtype: float16 }", "did you mean DTYPE_HALF?"),
        ("input { dtype: FLOAT32 }", "did you mean DTYPE_FLOAT?"),
        ("input { dtype: bf16 }", "did you mean DTYPE_BFLOAT16?"),
        ('input { dtype: "int8" }', "takes no quotes; did you mean DTYPE_INT8?"),
        ("input { layout: NCHW }", "did you mean LAYOUT_NCHW?"),
        ("input { random_data { distribution: NORMAL } }", "did you mean GAUSSIAN?"),
        ("input { random_data { std: 2 } }", "did you mean sigma?"),
        ("input { shape: [4, 8] }", "write shape { dims: [4, 8] }"),
        ("input { dims: [4, 8] }", "write shape { dims: ... }"),
        ("input { shape { dims: 4, 8 } }", "square brackets, as in [4, 8]"),
        ("input { shape { dims: (4, 8) } }", "square brackets, as in dims: [4, 8]"),
        ("op_name: abs", 'write op_name: "abs"'),
    ],
)
def test_a_hint_says_what_to_type(text, ending):
    with pytest.raises(CaseError) as caught:
        parse_text(text, 32)
    assert str(caught.value).endswith(ending)


def test_another_number_is_no_near_spelling():
    assert suggestion("int2", ["int32", "int64"]) == "; expected one of int32, int64"
    assert suggestion("itn32", ["int32", "int64"]) == "; did you mean int32?"
