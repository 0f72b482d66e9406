import subprocess
import sys

import numpy as np
import pytest

import opcase
from opcase import schema
from opcase.case.bulk import extend_floats
from opcase.case.writer import additions_in
from opcase.commands.describe import first_case
from opcase.ops.declare import find_op
from opcase.ops.registry import registry


def test_a_new_case_passes_and_is_not_overwritten(cli, toy_plugin):
    assert cli("new", "affine", toy_plugin).code == 0
    assert len(cli("run", toy_plugin).passed) == 4
    again = cli("new", "affine", toy_plugin)
    assert again.code == 2 and "--force" in again.out


def test_a_new_case_passes_for_every_bundled_op_with_its_comments_enabled(cli, write):
    names = [name for name in registry.op_names() if "numpy" in registry.backends(name)]
    for name in names:
        text = first_case(find_op(name))
        write(f"cases/{name}.prototxt", text)
        write(f"cases/{name}_enabled.prototxt", text.replace("\n# param {", "\nparam {"))
    run = cli("run")
    assert (run.code, run.failures) == (0, {})
    assert {name.partition(".")[0] for name in run.passed} == set(names)


def test_ops_shows_signatures_parameters_and_backends(cli, toy_plugin):
    assert "affine(x, [bias]) -> y  [toy, reference]" in cli("ops", toy_plugin).out
    assert "mode: plain | square = plain" in cli("ops", "tunable", toy_plugin).out


def test_check_finds_faults_without_calling_a_kernel(cli, write, stunts, toy_plugin):
    stunts(2, {0: "segfault"})
    write("cases/short.prototxt", 'op_name: "stunt" input { id: "x" shape { dims: 2 } value_f: 1 }')
    write("cases/invalid.prototxt", 'op_name: "stunt" input { id: "x" dtype: DTYPE_HALF }')
    run = cli("check", toy_plugin)
    assert (run.failed, len(run.passed)) == (["stunt.invalid", "stunt.short"], 2)


def test_expanded_points_have_the_same_bits_and_upstreams_fields_alone(cli, write, tmp_path):
    sweep = write(
        "sweep.prototxt",
        """op_name: "mutual_information_backward"
        sweep { name: "S" ints: [0, 70] } size { name: "T" ints: 70 }
        sweep { name: "F" dtypes: [DTYPE_FLOAT, DTYPE_DOUBLE] zip: "z" }
        sweep { name: "px.strides" strings: ["padded", "dense"] zip: "z" }
        input { id: "opt_boundary" dtype: DTYPE_INT64 }""",
    )
    assert cli("expand", sweep, "-o", "plain", "--with-outputs").code == 0
    assert cli("expand", sweep, "-o", "plain").code == 2
    plain = {case.name: case for case in opcase.load(tmp_path / "plain")}
    for point in opcase.load(sweep):
        assert plain[point.name].spec == point.spec
        for name, values in point.inputs().items():
            assert plain[point.name].inputs()[name].tobytes() == values.tobytes()
        assert "mutual_information_backward_param" in plain[point.name].file.read_text()
    assert len(cli("run", "plain", "--compat=mluop").passed) == 4


def test_expand_says_which_addition_it_cannot_express(cli, write, toy_plugin):
    write("a.prototxt", 'op_name: "affine" sweep { name: "scale" floats: [2, 3] }')
    run = cli("expand", "a.prototxt", toy_plugin)
    assert run.code == 1 and "affine.a_scale_3: MLU-OPS' schema cannot express param" in run.out
    assert cli("expand", "a.prototxt", toy_plugin, "--allow-additions", "--force").code == 0
    node = schema.node_class()(convolution_forward_param={"pad_mode": "PAD_SAME"})
    node.input.add(layout="LAYOUT_DHWCN")
    assert additions_in(node) == ["LAYOUT_DHWCN", "pad_mode"]


@pytest.mark.parametrize("nan", [0x7FC00000, 0xFFC00001])
def test_convert_keeps_every_bit(cli, write, load, tmp_path, nan):
    patterns = opcase.Rng("bits").integers(0, 0x7F800000, 3000).astype("<u4")
    patterns[:5] = [1, 0x80000000, 0x7F7FFFFF, 0xFF800000, nan]
    node = schema.node_class()(op_name="identity", latency=0.1 + 0.2)
    extend_floats(node.input.add(id="x", shape={"dims": [3000]}), patterns.tobytes())
    write("a.pb", node.SerializeToString())
    assert cli("convert", "a.pb").code == cli("convert", "a.prototxt", "b.pb").code == 0
    (case,) = load((tmp_path / "b.pb").read_bytes(), "c.pb")
    assert np.array_equal(case.inputs()["x"].view("<u4"), patterns)
    assert schema.node_class().FromString((tmp_path / "b.pb").read_bytes()).latency == 0.1 + 0.2
    assert cli("convert", "a.pb").code == 2


def test_an_unknown_enum_value_in_a_binary_case_is_not_read_as_the_default(load):
    tensor = b"\x0a\x01x\x20\x63"  # id: "x" dtype: 99
    (case,) = load(b"\x2a\x08identity\x32\x05" + tensor, "a.pb")
    assert "input.dtype = 99" in case.run("reference").message


@pytest.mark.extras
def test_onnx_node_tests_pass_on_the_reference(cli):
    imported = cli("import", "onnx", "onnx")
    assert imported.code == 0 and "left out test_" in imported.out
    run = cli("run", "onnx", "--backend=reference", "--no-check=reruns")
    assert run.failures == {} and len(run.passed) >= 120


@pytest.mark.extras
def test_a_new_cases_header_leads_protoc_to_the_schema(cli, tmp_path):
    cli("new", "softmax", "a.prototxt")
    text = (tmp_path / "a.prototxt").read_text()
    header = dict(line.removeprefix("# ").split(": ") for line in text.splitlines()[:2])
    root = cli("include-dir").out.strip()
    assert cli("schema").out.strip() == f"{root}/{header['proto-file']}"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", header["proto-file"]]
    encode = f"--encode={header['proto-message']}"
    assert b"softmax" in subprocess.check_output([*protoc, encode], input=text.encode())


GROUPED = """
    import opcase

    @opcase.op(inputs={"x": "float32[K]", "scales": "float32[K // G]"},
               outputs={"y": "float32[]"}, where=RULES)
    def grouped(x, scales, *, G: int = 32):
        return (x * scales.repeat(G)).max()
"""


def test_a_new_case_has_sizes_that_its_dims_divide(cli, write):
    write("op.py", GROUPED.replace("RULES", "[]"))
    assert cli("new", "grouped", "--plugin=op.py").code == 0
    run = cli("run", "--plugin=op.py", "--backend=reference")
    assert run.passed == ["grouped.grouped/reference"], run.out


def test_a_size_left_open_is_the_multiple_that_the_op_requires(cli, write):
    write("op.py", GROUPED.replace("RULES", '["G > 0 and K % G == 0"]'))
    write("cases/a.prototxt", 'op_name: "grouped" sweep { name: "G" ints: [5, 32] }')
    run = cli("run", "--plugin=op.py", "--backend=reference")
    assert (run.code, len(run.passed)) == (0, 2), run.out


def test_a_reference_that_raises_is_shown_the_rule_that_its_op_lacks(cli, write):
    write("op.py", GROUPED.replace("RULES", "[]"))
    write("cases/a.prototxt", 'op_name: "grouped" sweep { name: "K" ints: [0, 48] }')
    run = cli("run", "--plugin=op.py", "--backend=reference")
    empty, ragged = run.failures.values()
    assert 'where=["K > 0"]' in empty and 'where=["K % G == 0"]' in ragged
    assert "inputs: x float32[48], scales float32[1]" in ragged
    assert "op.py" in ragged and "functools" not in ragged
