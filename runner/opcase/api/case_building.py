"""A case that is built in Python, with no file."""

from typing import Any

from opcase import schema
from opcase.api.case_objects import Case
from opcase.arrays.adapters import adapter_of, framework_of
from opcase.arrays.dtypes import NAMES, Array
from opcase.arrays.spec import TensorSpec, from_storage
from opcase.case.draft import Draft, converted
from opcase.case.plan import make_plan
from opcase.case.writer import node_of
from opcase.config import config_file, read_config
from opcase.errors import CaseError, suggestion
from opcase.ops.declare import find_op
from opcase.ops.describing import spec_in_call
from opcase.records import Test
from opcase.session.session import Session


def make_case(op: str, /, **stated: Any) -> Case:
    """One call of an op. What is not stated is chosen as it is for a short case file.

    Each keyword is a name from the op's signature: a size, a dtype variable, a parameter, or an
    input. An input is an array of NumPy, torch or JAX, a `TensorSpec` that gets the op's data, or
    None if it is absent. One of a packed type may be ml_dtypes' array, or its bytes as a kernel
    gets them. `seed` chooses the random data, unless the op has that name itself.

        opcase.make_case("softmax", dims=(4, 1025), F="bfloat16")
    """
    session = Session(read_config(config_file(())).options)
    draft, arrays = Draft(find_op(op), schema.node_class()()), dict[str, Array]()
    inputs = {name: stated.pop(name) for name in draft.op.stated.inputs if name in stated}
    for name in inputs:
        if inputs[name] is None:
            draft.change(name, present=False)
    for name, value in stated.items():
        _state(draft, name, tuple(value) if isinstance(value, list) else value)
    for name, given in draft.op.by_tensor(inputs).items():
        if not isinstance(given, TensorSpec):
            if framework_of(given) is None:
                raise CaseError(f"{name} takes an array or a TensorSpec, not {given!r}")
            values, dtype = given, draft.values.get(draft.op.tensors[name].dtype)
            try:
                given = spec_in_call(draft.op, name, values, dtype)
            except TypeError as error:
                raise CaseError(str(error)) from None
            arrays[name] = from_storage(given, adapter_of(values).to_host(values))
        layout = None if given.layout == "ARRAY" else given.layout
        draft.change(name, shape=tuple(given.shape), strides=given.strides, dtype=given.dtype)
        draft.change(name, layout=layout, present=True)
    content = node_of(make_plan(draft), arrays).SerializeToString()
    return Case(session, Test(op, "built", "", "built.pb", task="check", content=content))


def _state(draft: Draft, name: str, value: Any) -> None:
    op = draft.op
    if name in op.dtypes:
        dtype = getattr(value, "__name__", str(value)).removeprefix("torch.")
        if dtype not in NAMES:
            raise CaseError(f"unknown dtype {dtype}{suggestion(dtype, NAMES)}")
        draft.values[name] = dtype
    elif name in op.params or name in op.symbols:
        try:
            draft.values[name] = converted(op, name, value)
        except ValueError as error:
            raise CaseError(str(error)) from None
    elif name == "seed":
        draft.seed = value
    else:
        known = (*op.stated.inputs, *op.symbols, *op.dtypes, *op.params, "seed")
        raise CaseError(
            f"{op.name} has no input, size or parameter {name}{suggestion(name, known)}"
        )
