"""The public ways to declare ops, kernels and families."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from opcase.errors import DeclarationError, Refusal, suggestion
from opcase.ops.binding import bind
from opcase.ops.kernel import Kernel
from opcase.ops.op import Function, Op, keywords_of, source_file
from opcase.ops.registry import registry
from opcase.ops.spec import Spec

F = TypeVar("F", bound=Callable[..., Any])


def op(
    *,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    dtypes: Mapping[str, Sequence[str]] | None = None,
    name: str | None = None,
    layouts: Mapping[str, Sequence[str] | str] | None = None,
    derived: Mapping[str, Function | str] | None = None,
    defaults: Mapping[str, Any] | None = None,
    where: Sequence[str] = (),
    check: Function | None = None,
    in_place: Mapping[str, str] | Function | None = None,
    dims_of: Mapping[str, str] | None = None,
    data: Mapping[str, Function] | None = None,
    unread: Mapping[str, Function] | None = None,
    accept: Mapping[str, Function] | None = None,
    invariants: Sequence[Function] = (),
    forward: str | None = None,
    gradients: Mapping[str, str] | None = None,
    special: Mapping[str, Sequence[float]] | None = None,
    opt_in: Sequence[str] = (),
    work: Function | str | None = None,
    message: str | None = None,
) -> Callable[[F], F]:
    """Declare an op. The decorated function is its reference, and is returned unchanged.

    The reference computes in the precision it is given. Its keyword-only arguments are the op's
    parameters. The functions below ask for size symbols, dtype variables and parameters by name.

    Args:
        inputs, outputs: each tensor's type: "F[rows, cols]", "F[*batch, n + 1]", "int32[n]?"
            (optional) or "F[n] if flag". An output with an input's name is in place.
        dtypes: the choices for each dtype variable.
        name: by default the function's.
        layouts: a tensor's layouts, or another tensor to follow. Its dims are then declared, and
            given to the reference, in logical order: N, C, spatial axes.
        derived: symbols and dtype variables that follow from the others.
        defaults: a value, or a function, for a symbol, dtype variable or parameter left open.
        where: expressions that must hold, on pain of BAD_PARAM.
        check: raises a refusal for what `where` cannot say; may also take `spec`.
        in_place: {output: input}, or a function that returns that.
        dims_of: {input: output}, where the input's values are the output's dims.
        data: valid values for an input; may also take `rng`, `shape`, `spec` and other inputs.
        unread: a mask of the input's elements that cannot affect the result.
        accept: for an output with several right answers, a mask of other elements that are right;
            may also take the inputs, and `out` and `expected` (the outputs, by name).
        invariants: each takes what `accept` does, and `roundoff`, and returns (value, expected,
            allowed difference). One that the reference's own outputs miss does not apply.
        forward, gradients: the op that this one differentiates, and for each gradient here the
            tensor there that it is the gradient of.
        special: hard values that an input may hold, such as -inf, for the fuzzer to scatter.
        opt_in: parameters that many kernels fix, such as an axis. A kernel without guards that
            does not name one declares its default alone.
        work: the number of arithmetic operations, for benchmarks.
        message: the field of Node that holds the parameters; by default "<name>_param".
    """

    def declare(reference: F) -> F:
        declared = Op(
            reference,
            name=name or reference.__name__,
            inputs=inputs,
            outputs=outputs,
            dtypes=dtypes or {},
            layouts=layouts or {},
            derived=derived or {},
            defaults=defaults or {},
            where=[where] if isinstance(where, str) else where,
            check=check,
            in_place=in_place or {},
            dims_of=dims_of or {},
            data=data or {},
            unread=unread or {},
            accept=accept or {},
            invariants=invariants,
            forward=forward,
            gradients=gradients or {},
            special=special or {},
            opt_in=opt_in,
            work=work,
            message=message,
        )
        registry.add_op(declared)
        return reference

    return declare


def kernel(
    op: str,
    backend: str,
    *,
    framework: str = "numpy",
    dtypes: Mapping[str, Sequence[str]] | Sequence[str] = (),
    layouts: Sequence[str] = (),
    params: Mapping[str, Sequence[Any]] | None = None,
    where: str = "",
    strides: bool = True,
    alignment: int = 0,
    guards: bool = False,
    refusals: Mapping[type[Exception], type[Refusal]] | None = None,
    deterministic: bool = False,
    nan_safe: bool = False,
    precision: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Callable[[F], F]:
    """Register a kernel of an op. The decorated function is returned unchanged.

    It takes the inputs by position, and by keyword the parameters it wants, `spec` and `out`.

    Args:
        framework: whose arrays it takes: "numpy", "torch" or "jax".
        dtypes, layouts, params, where, strides: less than the op allows. Other cases are skipped.
            `dtypes` is a list, or lists by dtype variable or tensor.
        alignment: the bytes to which it needs its buffers aligned.
        guards: it promises to refuse what it cannot do, and is sent such cases.
        refusals: other exceptions that are its way to refuse: {ValueError: opcase.BadParam}.
        deterministic: the same call gives the same bits.
        nan_safe: NaN in a region that the op does not read does no harm.
        precision: what it computes in, if that is less than its tensors' dtype suggests: "tf32",
            or accumulation in "float16", "bfloat16" or "float32".
        rtol, atol: a plain tolerance instead of the derived bound.
    """

    def declare(function: F) -> F:
        if registry.is_shadowed(op):
            return function
        declared = find_op(op)
        who = f"the {backend} kernel of {op}({', '.join(declared.inputs)})"
        keywords = keywords_of(function, len(declared.inputs), declared.params, who)
        named = inspect.signature(function).parameters if keywords else ()
        fixed = [name for name in declared.opt_in if name not in named and not guards]
        registry.add_kernel(
            Kernel(
                declared,
                backend,
                function,
                keywords,
                framework=framework,
                dtypes=dtypes,
                layouts=layouts,
                params={name: [declared.params[name].default] for name in fixed}
                | dict(params or {}),
                where=where,
                strides=strides,
                alignment=alignment,
                guards=guards,
                refusals=refusals or {},
                deterministic=deterministic,
                nan_safe=nan_safe,
                precision=precision,
                rtol=rtol,
                atol=atol,
                origin=_origin(function, sys._getframe(1).f_code.co_filename),
            )
        )
        return function

    return declare


def _origin(function: Function, caller: str) -> str:
    """The file of a kernel, which for a user's wrapper of one of ours is the user's."""
    borrowed = (
        registry.is_in_family(getattr(function, "__module__", "")) and not registry.installing
    )
    return caller if borrowed else source_file(function) or caller


def family(package: str, ops: Sequence[str]) -> None:
    """Announce a package's ops without importing them.

    `<package>.op` is imported when a case names one of them, and `<package>.<backend>_kernel`
    when that backend is asked for. A kernel module that raises NotSupported is skipped.
    """
    registry.add_family(package, ops)


def validate(op: str, spec: Spec, **params: Any) -> None:
    """Raise the refusal that the op's signature gives a call, if any: a ready-made guard."""
    declared = find_op(op)
    values = {name: params.get(name, param.default) for name, param in declared.params.items()}
    bind(declared, spec, {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})


def find_op(name: str) -> Op:
    found = registry.op(name)
    if found is None:
        raise DeclarationError(f"unknown op {name}{suggestion(str(name), registry.op_names())}")
    return found
