import csv
import runpy
import shutil

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from opcase import schema
from opcase.ops.registry import registry


def rows(shared, name):
    with (shared / "facts" / name).open() as table:
        return list(csv.DictReader(table, delimiter="\t"))


def type_name(field):
    named = field.message_type or field.enum_type
    if named:
        return named.name
    kinds = (name for name in dir(FieldDescriptor) if name.startswith("TYPE_"))
    return next(kind[5:].lower() for kind in kinds if getattr(FieldDescriptor, kind) == field.type)


def messages():
    pool = schema.node_class().DESCRIPTOR.file.pool
    files = (pool.FindFileByName(f"opcase/{name}.proto") for name in ("case", "tensor", "params"))
    return {name: m for file in files for name, m in file.message_types_by_name.items()}


def test_fields_agree_with_upstream(shared):
    ours, ops = messages(), registry.op_names()
    wanted = {f"{op}_param" for op in ops} | {"adamw_param", "handle_param", "test_param"}
    checked = 0
    for row in rows(shared, "schema-fields.tsv"):
        if row["message"] not in ours:
            assert row["message"].endswith("Param")
            continue
        field = ours[row["message"]].fields_by_name.get(row["field"])
        if field is None:
            assert row["field"].endswith("_param") and row["field"] not in wanted
            assert int(row["number"]) not in ours[row["message"]].fields_by_number
            continue
        assert (field.number, type_name(field)) == (int(row["number"]), row["type"])
        assert schema.is_repeated(field) == (row["label"] == "repeated")
        assert field.has_default_value == bool(row["default"])
        checked += 1
    assert checked > 190


def test_enums_agree_with_upstream(shared):
    pool, checked = schema.node_class().DESCRIPTOR.file.pool, set()
    for row in rows(shared, "schema-enums.tsv"):
        try:
            enum = pool.FindEnumTypeByName(f"opcase.{row['enum']}")
        except KeyError:  # it belongs to an op that we lack
            continue
        assert enum.values_by_name[row["name"]].number == int(row["number"])
        checked.add(row["enum"])
    assert {"DataType", "TensorLayout", "OpType", "EvaluationCriterion"} <= checked


def test_additions_use_numbers_that_upstream_leaves_free(shared):
    theirs = {(row["message"], row["field"]) for row in rows(shared, "schema-fields.tsv")}
    for name, message in messages().items():
        for field in message.fields if any(m == name for m, _ in theirs) else ():
            if (name, field.name) not in theirs:
                free = schema.ADDED_NODE_NUMBERS if name == "Node" else range(1000, 2000)
                assert field.number in free, field.full_name


@pytest.mark.extras
def test_a_family_adds_its_own_message(repo, tmp_path, write):
    build = runpy.run_path(str(repo / "proto" / "build_schema.py"))["build"]
    shutil.copytree(repo / "proto", tmp_path / "proto")
    family = """
        syntax = "proto2";
        message Node {{
          optional BallQueryParam ball_query_param = {};
        }}
        message BallQueryParam {{ optional float max_radius = 2; optional DataType kind = 3; }}
    """
    write("kernels/package/points/params.proto", family.format(4008))
    _, compiled = build(tmp_path)
    main = FileDescriptorSet.FromString(compiled.read_bytes()).file[-1]
    added = {field.name: (field.number, field.type_name) for field in main.message_type[0].field}
    assert added["ball_query_param"] == (4008, ".opcase.BallQueryParam")
    write("kernels/package/points/params.proto", family.format(23))
    with pytest.raises(RuntimeError, match="could not compile"):
        build(tmp_path)
