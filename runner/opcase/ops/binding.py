"""Matching tensors to an op's signature: solving its symbols, and finding what does not fit."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from opcase.arrays.spec import Shape, Spec, TensorSpec, layout_rank
from opcase.errors import BadParam, NotSupported, Refusal
from opcase.ops.expression import Expression, ExpressionError, Unbound
from opcase.ops.hook import Hook
from opcase.ops.lists import TensorList
from opcase.ops.op import Op
from opcase.ops.signature import TensorType


def signature_shape(op: Op, name: str, spec: TensorSpec) -> Shape:
    """The dims in the signature's order, which is logical where the op declares layouts."""
    return spec.logical_shape if name in op.layouts else spec.shape


def solve(op: Op, scope: dict[str, Any], shapes: Mapping[str, Shape]) -> Refusal | None:
    """Add to `scope` all that the shapes determine. The first tensor to name a symbol sets it.

    Returns the refusal of a derived symbol that cannot be had.
    """
    for each in op.lists.values():
        if each.sizes not in scope and (sizes := _item_sizes(op, each, shapes)):
            scope[each.sizes] = sizes
    pending: list[tuple[Expression, Any]] = []
    for name, shape in shapes.items():
        declared = op.tensors[name]
        for dim, value in zip(declared.dims, declared.split(shape) or (), strict=False):
            if dim.is_name and (dim.text in op.symbols or dim.text in op.defaults):
                scope.setdefault(dim.text, value)
            elif isinstance(value, int):
                # "M if transposed else K" is in effect a plain symbol, so it does not wait.
                is_solved = " if " in dim.text and _solve_dim(op, dim, value, scope)
                if not is_solved:
                    pending.append((dim, value))
    failures: dict[str, Refusal] = {}
    known = -1
    while len(scope) > known:  # each symbol that is found may give others
        known = len(scope)
        for symbol, hook in op.derived.items():
            if symbol not in scope and symbol not in failures and hook.ready(scope):
                try:
                    scope[symbol] = _derive(hook, scope)
                except Refusal as refusal:
                    failures[symbol] = refusal
        pending = [(dim, value) for dim, value in pending if not _solve_dim(op, dim, value, scope)]
    return next(iter(failures.values()), None)


def _item_sizes(op: Op, tensors: TensorList, shapes: Mapping[str, Shape]) -> Shape:
    """What the shapes say of a list's sizes. Items of one shape say only how many there are."""
    sizes = []
    for at, name in enumerate(itertools.takewhile(shapes.__contains__, tensors.items)):
        declared = op.tensors[name]
        dims = zip(declared.dims, declared.split(shapes[name]) or (), strict=False)
        own = [value for dim, value in dims if dim.text == f"{tensors.sizes}[{at}]"]
        sizes.append(own[0] if own and isinstance(own[0], int) else 1)
    return tuple(sizes)


def _derive(hook: Hook, scope: Mapping[str, Any]) -> Any:
    try:
        return hook(scope)
    except (ArithmeticError, LookupError, ValueError) as error:
        # Sizes that break the op's rules get here before those rules are checked.
        raise BadParam(f"the sizes and parameters do not fit together ({error})") from None


def _solve_dim(op: Op, dim: Expression, value: int, scope: dict[str, Any]) -> bool:
    """Solve `dim == value` for one unknown symbol, if it is linear in that. False if not yet."""
    try:
        dim(scope)
    except Unbound as unbound:
        symbol = unbound.name
        if symbol not in op.symbols or symbol in op.stars:
            return False
        with suppress(ExpressionError):
            at_zero = dim(scope | {symbol: 0})
            slope = dim(scope | {symbol: 1}) - at_zero
            if slope:
                scope[symbol] = (value - at_zero) // slope
        return symbol in scope
    except ExpressionError:
        pass
    return True


def shape_from(declared: TensorType, scope: Mapping[str, Any]) -> Shape:
    shape: list[int] = []
    for index, dim in enumerate(declared.dims):
        shape += dim(scope) if index == declared.star else (dim(scope),)
    return tuple(map(int, shape))


def add_tensor_facts(scope: dict[str, Any], spec: Spec) -> None:
    for name, tensor in spec.items():
        scope[f"{name}.present"] = tensor is not None
        scope[f"{name}.dtype"] = tensor.dtype if tensor else ""
        scope[f"{name}.layout"] = tensor.layout if tensor else ""
        scope[f"{name}.shape"] = tensor.shape if tensor else ()


def bind(op: Op, spec: Spec, params: Mapping[str, Any]) -> dict[str, Any]:
    """The symbols of a call, or the refusal it deserves. Tensors not in `spec` are not checked."""
    return dict(_bound(op, tuple(spec.items()), tuple(params.items())))


def input_fault(op: Op, spec: Spec, params: Mapping[str, Any]) -> Refusal | None:
    """What is wrong with a call, to a kernel that does not see its outputs."""
    try:
        bind(op, {name: spec[name] for name in op.inputs}, params)
    except Refusal as refusal:
        return refusal
    return None


# The points of a sweep, their backends and their reruns ask about the same few calls.
@lru_cache(maxsize=64)
def _bound(
    op: Op, tensors: tuple[tuple[str, TensorSpec | None], ...], params: tuple[tuple[str, Any], ...]
) -> dict[str, Any]:
    spec, scope = dict(tensors), dict(params)
    add_tensor_facts(scope, spec)
    present = {name: tensor for name in op.tensors if (tensor := spec.get(name))}
    _check_presence(op, spec, scope)
    for name, tensor in present.items():
        _check_rank(op, name, tensor)
        if op.tensors[name].dtype in op.dtypes:
            scope.setdefault(op.tensors[name].dtype, tensor.dtype)
    for variable, choices in op.dtypes.items():
        scope.setdefault(variable, choices[0])
    for name, tensor in present.items():
        if op.tensors[name].dtype not in op.derived:
            _check_dtype(op, name, tensor, scope)
    shapes = {name: signature_shape(op, name, tensor) for name, tensor in present.items()}
    underived = solve(op, scope, shapes)
    if op.lists:  # only now is their length known
        _check_presence(op, spec, scope)
    _check_rules(op, spec, scope)
    if underived:
        raise underived
    for name, tensor in present.items():
        _check_shape(op, name, shapes[name], scope)
        if op.tensors[name].dtype in op.derived:
            _check_dtype(op, name, tensor, scope)
    return scope


def _check_presence(op: Op, spec: Spec, scope: Mapping[str, Any]) -> None:
    for name, tensor in spec.items():
        declared = op.tensors[name]
        condition = declared.condition
        if condition and any(needed not in scope for needed in condition.names):
            continue
        wanted = condition(scope) if condition else True
        if tensor is None and wanted and not declared.optional:
            raise BadParam(f"{name} is missing")
        if tensor is not None and condition and not wanted:
            raise BadParam(f"{name} is given, but belongs only where {condition.text}")


def _check_rank(op: Op, name: str, tensor: TensorSpec) -> None:
    declared, rank = op.tensors[name], len(tensor.shape)
    if declared.split(tensor.shape) is None:
        least = "" if declared.star is None else " or more"
        raise BadParam(f"{name} must be rank {declared.least_rank}{least} but is rank {rank}")
    if name in op.layouts:
        if layout_rank(tensor.layout) not in (None, rank):
            wanted = layout_rank(tensor.layout)
            raise BadParam(f"{name} must be rank {wanted} in {tensor.layout} but is rank {rank}")
        if tensor.layout not in op.layouts[name]:
            choices = ", ".join(op.layouts[name])
            raise BadParam(f"{name} has the layout {tensor.layout}, not one of {choices}")
    elif name in op.own_layouts and tensor.layout not in (op.own_layouts[name], "ARRAY"):
        raise BadParam(f"{name} has the layout {tensor.layout}, not {op.own_layouts[name]}")


def _check_dtype(op: Op, name: str, tensor: TensorSpec, scope: Mapping[str, Any]) -> None:
    variable = op.tensors[name].dtype
    if variable in op.derived and variable not in scope:
        return
    wanted = scope.get(variable, variable)
    if variable in op.dtypes and tensor.dtype not in op.dtypes[variable]:
        wanted = " or ".join(op.dtypes[variable])
    if tensor.dtype != wanted:
        raise NotSupported(f"{name} has dtype {tensor.dtype} but must be {wanted}")


def _check_rules(op: Op, spec: Spec, scope: dict[str, Any]) -> None:
    for name in op.unsupported:
        default = op.params[name].default
        if scope.get(name, default) != default:
            raise NotSupported(f"{op.name} does not implement {name} = {scope[name]}")
    for rule in op.where:
        try:
            holds = rule(scope)
        except Unbound:
            continue
        except ExpressionError:
            holds = False
        if not holds:
            raise BadParam(f"{op.name} needs {rule.text}, but {rule.describe(scope)}")
    if op.check and op.check.ready(with_spec := scope | {"spec": spec}):
        op.check(with_spec)


def _check_shape(op: Op, name: str, shape: Shape, scope: Mapping[str, Any]) -> None:
    declared = op.tensors[name]
    try:
        wanted = shape_from(declared, scope)
    except Unbound:
        return
    except ExpressionError as error:
        raise BadParam(f"{name}: {error}") from None
    if declared.open_dims:
        wanted = declared.with_open_sizes(wanted, shape)
    if shape != wanted:
        order = "logical " if name in op.layouts else ""
        raise BadParam(
            f"{name} has {order}shape {list(shape)} but must be {list(wanted)}, as {declared.text}"
        )
