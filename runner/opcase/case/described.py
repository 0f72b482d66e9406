"""Shapes and dtypes that a case leaves to its data files."""

from contextlib import suppress

from opcase.arrays.packing import unpacked_shape
from opcase.arrays.spec import Shape
from opcase.case.data_files import described
from opcase.case.draft import Draft, TensorDraft, geometry_problem
from opcase.errors import CaseError
from opcase.ops.describing import packed_type
from opcase.options import Options


def take_from_data_files(draft: Draft, options: Options) -> None:
    """A file that cannot be read is reported later, with the tensor that needs it."""
    has_sizes = _states_sizes(draft)
    for name, tensor in draft.tensors.items():
        if tensor.source != "path" or None not in (tensor.shape, tensor.dtype):
            continue
        with suppress(CaseError):
            if stored := described(draft.file, tensor.entry, options):
                shape = stored.shape
                if dtype := _packed_in(draft, name, stored.dtype.name):
                    shape = unpacked_shape(shape, dtype)
                if _is_shape_of(draft, name, tensor, shape, has_sizes):
                    draft.change(name, shape=shape)
                if not _is_dtype_stated(draft, name):
                    draft.change(name, dtype=dtype or stored.dtype_name)


def _packed_in(draft: Draft, name: str, form: str) -> str | None:
    """The packed type whose bytes a file of this dtype holds, if it is such a file."""
    stated = draft.tensors[name].dtype or draft.values.get(draft.op.tensors[name].dtype)
    try:
        return packed_type(draft.op, name, form, stated)
    except TypeError as error:
        raise CaseError(str(error)) from None


def _states_sizes(draft: Draft) -> bool:
    swept = {axis.name for axis in draft.node.sweep}
    has_shape = any(tensor.shape is not None for tensor in draft.tensors.values())
    return has_shape or not (swept | draft.values.keys()).isdisjoint(draft.op.symbols)


def _is_shape_of(
    draft: Draft, name: str, tensor: TensorDraft, shape: Shape, has_sizes: bool
) -> bool:
    """A flat array may also be the elements of a tensor that gets its shape from elsewhere."""
    if tensor.shape is not None or geometry_problem(shape, None):
        return False
    return len(shape) != 1 or (not has_sizes and draft.op.tensors[name].split(shape) is not None)


def _is_dtype_stated(draft: Draft, name: str) -> bool:
    """By itself, or through its dtype variable."""
    variable = draft.op.tensors[name].dtype
    kin = [other for other, declared in draft.op.tensors.items() if declared.dtype == variable]
    if variable not in draft.op.dtypes or any(axis.dtypes for axis in draft.node.sweep):
        return True
    return any(draft.tensors[other].dtype for other in kin if other in draft.tensors)
