import inspect
import re
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opcase
import toy  # noqa: F401
from opcase.ops.expression import Expression, ExpressionError
from opcase.ops.op import Op
from opcase.ops.registry import registry
from opcase.ops.signature import parse_type

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("function", "declaration", "words"),
    [
        (lambda x: x, {}, "must take 2 inputs"),
        (lambda x, scale: x, {}, "must take 2 inputs"),
        (lambda x, bias, extra: x, {}, "nothing supplies extra"),
        (lambda x, bias, *, sacle: x, {}, "did you mean scale"),
        (lambda x, bias: x, {"dtypes": ["fp32"]}, "unknown dtype fp32"),
        (lambda x, bias: x, {"params": {"eps": [1]}}, "unknown parameter eps"),
        (lambda x, bias: x, {"where": "row < 3"}, "did you mean rows"),
        (lambda x, bias: x, {"dtypes": "float32"}, "take lists"),
        (lambda x, bias: x, {"rtol": -1}, "0 or more"),
        (lambda x, bias: x, {"refusals": [ValueError]}, "takes a mapping"),
        (lambda x, bias, out: x, {"framework": "jax"}, "immutable"),
    ],
)
def test_a_kernel_that_does_not_fit_is_refused_as_it_registers(function, declaration, words):
    with pytest.raises(opcase.UsageError, match=words):
        opcase.kernel("affine", "misfit", **declaration)(function)


def test_a_kernel_for_an_unknown_op_gets_the_nearest_name():
    with pytest.raises(opcase.UsageError, match="did you mean softmax"):
        opcase.kernel("sofmax", "mine")(lambda x: x)


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        ({"inputs": {"x": "F(n)"}}, "should look like"),
        ({"inputs": {"x": "G[n]"}}, "unknown dtype G"),
        ({"inputs": {"x": "float32[*a, *b]"}}, "only one symbol"),
        ({"inputs": {"out": "float32[n]"}}, "reserved"),
        ({"data": {"x": lambda m: 0}}, "unknown argument"),
        ({"where": ["m > 0"]}, "unknown name"),
        ({"outputs": {}}, "no output"),
        ({"outputs": {"y": opcase.Tensor("float32[n]", data=lambda: 0)}}, "y is an output"),
        ({"inputs": {"x": opcase.Tensor("float32[n]", accept=lambda: 0)}}, "x is an input"),
        (
            {"inputs": {"x": opcase.Tensor("float32[n]", special=[0])}, "special": {"x": [1]}},
            "the special of x is given twice",
        ),
        ({"hints": ["fast"]}, "unknown parameter fast"),
    ],
)
def test_a_bad_op_is_refused_as_it_registers(declaration, words):
    usual = {"inputs": {"x": "float32[n]"}, "outputs": {"y": "float32[n]"}}
    with pytest.raises(opcase.UsageError, match=words):
        opcase.op(name="misfit", **(usual | declaration))(lambda x: x)


def test_validate_gives_the_signatures_refusals():
    def refusal(**shapes):
        spec = {name: opcase.TensorSpec(*given) for name, given in shapes.items()}
        with pytest.raises((opcase.BadParam, opcase.NotSupported)) as raised:
            opcase.validate("product", {"a": opcase.TensorSpec((2, 3), "float32")} | spec)
        return f"{raised.value.status}: {raised.value}"

    assert refusal(b=((3,), "float32")) == "BAD_PARAM: b must be rank 2 but is rank 1"
    assert refusal(b=((4, 5), "float32")).startswith(
        "BAD_PARAM: b has shape [4, 5] but must be [3, 5]"
    )
    assert (
        refusal(b=((3, 5), "float16")) == "NOT_SUPPORTED: b has dtype float16 but must be float32"
    )


@pytest.mark.parametrize(
    ("declaration", "reason"),
    [
        ({"dtypes": ["float16"]}, "x is float32"),
        ({"dtypes": {"F": ["float64"]}}, "x is float32"),
        ({"strides": False}, "x has strides"),
        ({"params": {"scale": [1.0]}}, "scale is 2.0"),
        ({"where": "cols % 4 == 0"}, "cols % 4 == 0"),
    ],
)
def test_a_case_outside_a_declaration_is_skipped_or_must_be_refused(judge, declaration, reason):
    text = """op_name: "affine"
        input { id: "x" shape { dims: [2, 3] dim_stride: [1, 2] } dtype: DTYPE_FLOAT }"""

    def refuses(x, bias):
        raise opcase.NotSupported("no")

    skipped = judge(text, refuses, **declaration)
    assert skipped.status == "skipped" and reason in skipped.message
    assert judge(text, refuses, guards=True, **declaration)
    assert judge(text, lambda x, bias: 2 * x, guards=True, **declaration).cause == "not-refused"
    assert judge(text, refuses).cause == "refused"


def test_a_kernel_gets_parameters_by_name_and_the_spec(judge):
    calls = []

    def kernel(x, *, spec, **params):
        calls.append({**params, "y": spec["y"].shape})
        return x * np.float32(params["gain"])

    case = 'op_name: "tunable" param { name: "gain" floats: 3 }'
    assert judge(case, kernel, unsupported=["history"])
    assert calls[0] == {
        "count": 1,
        "gain": 3,
        "flip": False,
        "mode": "plain",
        "offsets": (),
        "y": (5,),
    }


def test_a_users_op_replaces_a_bundled_one(cli, write):
    plugin = write(
        "mine.py",
        """
        import opcase

        @opcase.op(inputs={"v": "float32[n]"}, outputs={"w": "float32[n]"})
        def softmax(v):
            return -v

        opcase.kernel("softmax", "mine")(lambda v: -v)
        """,
    )
    write("cases/a.prototxt", 'op_name: "softmax"')
    write("cases/b.prototxt", 'op_name: "cross_entropy"')
    run = cli("run", "--plugin", plugin, "--backend=mine", "--backend=numpy")
    assert (run.code, run.passed) == (0, ["cross_entropy.b/numpy", "softmax.a/mine"])


def test_an_installed_package_adds_ops_through_the_entry_point(cli, write, tmp_path):
    write("site/extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\n")
    write("site/extra-1.dist-info/entry_points.txt", "[opcase.plugins]\nextra = extra_ops\n")
    write("site/extra_ops/__init__.py", "import opcase\nopcase.family(__name__, ['negate'])\n")
    write(
        "site/extra_ops/op.py",
        """
        import opcase
        opcase.op(name="negate", inputs={"x": "int32[n]"}, outputs={"y": "int32[n]"})(lambda x: -x)
        """,
    )
    kernel = "import opcase\nopcase.kernel('negate', 'numpy')(lambda x: 0 - x)\n"
    write("site/extra_ops/numpy_kernel.py", kernel)
    write("site/extra_ops/other_kernel.py", "raise SystemExit('only its own backend loads this')\n")
    write("cases/a.prototxt", 'op_name: "negate"')
    assert cli("run", env={"PYTHONPATH": str(tmp_path / "site")}).passed == ["negate.a/numpy"]


def formulas():
    leaves = st.sampled_from(["a", "b", "0", "1", "7", "2.5", "v[1]", "len(v)"])
    symbols = st.sampled_from(["+", "-", "*", "//", "%", "/", "<", "<=", "==", "!="])
    return st.recursive(
        leaves,
        lambda inner: (
            st.builds("({} {} {})".format, inner, symbols, inner)
            | st.builds("max({}, -{})".format, inner, inner)
            | st.builds("({} if {} < {} <= 7 else b)".format, inner, inner, inner)
        ),
        max_leaves=12,
    )


@seeded
@given(formulas(), st.integers(-9, 9), st.integers(-9, 9))
def test_expressions_mean_what_they_do_in_python(text, a, b):
    scope = {"a": a, "b": b, "v": (3, 4)}
    try:
        expected = eval(text, dict(scope))
    except ZeroDivisionError:
        with pytest.raises(ExpressionError):
            Expression(text)(scope)
    else:
        assert Expression(text)(scope) == expected


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9",
        "'a' * 10**9",
        "v * 10**9",
        "'%999999999d' % 1",
        "a.b.c",
        "[x for x in v]",
        "(lambda: 1)()",
        "-" * 1900 + "a",
        "prod(('a', 10**9))",
        "1 << 10**9",
    ],
)
def test_expressions_refuse_code_and_unbounded_work(text):
    with pytest.raises(ExpressionError):
        Expression(text)({"a": 1, "v": (1, 2)})


@seeded
@given(
    st.lists(st.sampled_from([*"Fn1[](),*.?+-:'\\ \0é", " if ", "...", "F[", "]", "len"])).map(
        "".join
    )
)
def test_any_text_is_a_signature_an_expression_or_a_clear_error(text):
    with suppress(opcase.UsageError):
        assert parse_type(text).least_rank >= 0
    with suppress(ExpressionError):
        assert Expression(text)({"n": 1, "F": "float32"}) is not None


def test_a_wrapper_of_a_bundled_kernel_is_the_users(cli, write):
    plugin = write(
        "mine.py",
        """
        import functools, opcase
        from opcase_kernels.activation.numpy_kernel import silu

        opcase.kernel("silu", "mine")(functools.wraps(silu)(lambda x: 0 * x))
        """,
    )
    write("cases/a.prototxt", 'op_name: "silu"')
    assert cli("run", "--plugin", plugin).failed == ["silu.a/mine"]


def test_a_comparison_that_can_never_hold_is_refused(load):
    with pytest.raises(opcase.UsageError, match="F is never 'half'; did you mean float16"):
        opcase.kernel("affine", "typo", where="F in ('float32', 'half')")(lambda x, bias: x)
    (case,) = load("""op_name: "tunable" where: "mode != 'sqaure'" """)
    assert "mode is never 'sqaure'; did you mean square" in case.run("reference").message


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda b, a, *, eps=1.0: a, "inputs arrive by position, as a, b"),
        (lambda a, b, eps=1.0: a, r"to make eps a parameter, put \* before it"),
    ],
)
def test_slips_in_a_references_arguments_are_named(reference, words):
    tensors = {"inputs": dict.fromkeys("ab", "float32[n]"), "outputs": {"y": "float32[n]"}}
    with pytest.raises(opcase.UsageError, match=words):
        opcase.op(name="slip", where=["eps > 0"], **tensors)(reference)


def test_validate_refuses_a_misspelt_parameter():
    spec = {"x": opcase.TensorSpec((2, 3), "float32")}
    with pytest.raises(opcase.UsageError, match="no parameter axsi; did you mean axis"):
        opcase.validate("softmax", spec, axsi=9)


def test_a_tensors_arguments_mean_what_the_keywords_by_tensor_do():
    facts = {"layouts": ["NHWC"], "data": lambda: 1, "special": [0], "unread": lambda: False}

    def accept():
        return True

    def summary(op):
        hooks = [{k: v.source for k, v in each.items()} for each in (op.data, op.unread, op.accept)]
        return op.layouts, op.special, hooks

    image = "float32[...]"
    grouped = Op(
        lambda x: x,
        inputs={"x": opcase.Tensor(image, **facts)},
        outputs={"y": opcase.Tensor(image, accept=accept)},
    )
    by_tensor = {keyword: {"x": value} for keyword, value in facts.items()}
    apart = Op(
        lambda x: x, inputs={"x": image}, outputs={"y": image}, accept={"y": accept}, **by_tensor
    )
    assert summary(grouped) == summary(apart)
    assert all(summary(grouped)[2])


def test_declaring_a_bare_op_and_kernel_needs_no_protobuf():
    modules = ", ".join(f"opcase.ops.{name}" for name in ("op", "kernel", "binding", "reference"))
    code = f"import sys, {modules}; sys.exit('google.protobuf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("function", [opcase.op, opcase.kernel, opcase.Tensor])
def test_help_explains_every_keyword(function):
    explained = function.__doc__.partition("Args:")[2]
    arguments = inspect.signature(function).parameters.values()
    keywords = [argument.name for argument in arguments if argument.kind is argument.KEYWORD_ONLY]
    assert len(keywords) > 4
    assert [name for name in keywords if not re.search(rf"\b{name}[,:]", explained)] == []


def test_a_misspelt_keyword_is_refused_at_once():
    with pytest.raises(TypeError, match="guard"):
        opcase.kernel("affine", "typo", guard=True)
    with pytest.raises(TypeError, match="wher"):
        opcase.op(inputs={}, outputs={}, wher=[])


def test_dir_lists_the_public_names_before_they_load():
    code = "import sys, opcase; sys.exit(not {'op', 'Case', 'load'} <= set(dir(opcase)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("field", ["has_activation: true", "epi_type: MATMUL_EPI_BIAS"])
def test_a_field_that_the_op_does_not_implement_is_refused(load, field):
    text = f'op_name: "matmul" matmul_param {{ {field} }}'
    verdict = load(text)[0].run()
    assert (
        verdict.cause == "case" and f"does not implement {field.split(':')[0]}" in verdict.message
    )
    assert load(text + " expect_error { status: NOT_SUPPORTED }")[0].run()


@pytest.mark.parametrize("field", ["allow_tf32: 1", "compute_type: DTYPE_HALF"])
def test_a_field_that_permits_less_precision_is_honoured(judge, load, field):
    def rounds_to_11_bits(a, b, c):
        return a.astype(np.float16).astype(np.float32) @ b.astype(np.float16).astype(np.float32)

    text = f'op_name: "matmul" matmul_param {{ {field} }}'
    assert judge('op_name: "matmul"', rounds_to_11_bits).cause == "values"
    assert judge(text, rounds_to_11_bits)
    assert judge(text, lambda a, b, c: a[:, 1:] @ b[1:]).cause == "values"
    assert load(text)[0].run()


def test_a_kernels_own_precision_outlasts_what_a_field_permits(judge):
    def rounds_to_8_bits(a, b, c):
        return (a @ b).astype("bfloat16").astype(np.float32)

    plain, permitted = (
        judge(f'op_name: "matmul" {message}', rounds_to_8_bits, precision="bfloat16")
        for message in ("", "matmul_param { allow_tf32: 1 }")
    )
    assert plain and plain.scores == permitted.scores


def test_no_bundled_op_ignores_a_field_of_its_message_in_silence():
    ops = [registry.op(name) for name in registry.op_names()]
    assert {op.name: op.ignored for op in ops if op.ignored != op.unsupported} == {}
