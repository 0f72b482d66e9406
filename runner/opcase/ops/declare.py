"""The public ways to declare ops, kernels and families."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from opcase.arrays.adapters import adapter_for
from opcase.arrays.frameworks import FRAMEWORKS, HANDLES
from opcase.arrays.spec import Spec
from opcase.errors import DeclarationError, suggestion
from opcase.ops.backward import backward_kernel, backward_op
from opcase.ops.binding import bind
from opcase.ops.kernel import Kernel, configs_of
from opcase.ops.keywords import Function, KernelKeywords, OpKeywords
from opcase.ops.message import message_fields, usual_message
from opcase.ops.op import Op, keywords_of, source_file
from opcase.ops.params import RESERVED
from opcase.ops.registry import registry
from opcase.options import HOST

F = TypeVar("F", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def _with_arguments_of(
    model: Callable[Arguments, object],
) -> Callable[[Callable[..., Returned]], Callable[Arguments, Returned]]:
    """Shows a dataclass's fields as a function's arguments, to `help` and to type checkers."""

    def decorate(function: Callable[..., Returned]) -> Callable[Arguments, Returned]:
        arguments = list(inspect.signature(model).parameters.values())
        vars(function)["__signature__"] = inspect.signature(function).replace(parameters=arguments)
        return function

    return decorate


@_with_arguments_of(OpKeywords)
def op(**keywords: Any) -> Callable[[F], F]:
    """Declare an op. The decorated function is its reference, and is returned unchanged.

    The reference computes in the precision it is given. Its keyword-only arguments are the op's
    parameters, but for one with the name of an output that is an integer or a quantiser's scale:
    that gets a kernel's own choice at a tie, for the reference to give the rest of that answer.
    The functions below ask for size symbols, dtype variables and parameters by name.

    Args:
        inputs, outputs: each tensor's type, such as "F[rows, cols]", or an `opcase.Tensor`, which
            lists the forms and says more. An output with an input's name is in place.
        framework: whose arrays the reference takes: "numpy", "torch" or "jax". The last two run in
            float64 even where they cast to float32.
        differentiable: the inputs that have gradients. The op gains <name>_backward, which has its
            cases, and for which its torch and JAX kernels are differentiated.
        random: its outputs are judged by their distribution. True if kernels have a generator of
            their own, or else the name of the parameter or input that is their seed.
        portable: the reference is written over `opcase.namespace`, and so runs on the kernel's
            device if PyTorch has that. Elsewhere it gets NumPy's arrays, as its hooks always do.
        copies: it only moves values, so its outputs must be exact. To save memory, the reference
            then gets float32 unless an input is wider.
        decided_per: its outputs jump at thresholds or ties, where either decision is right. These
            dims, such as ["batch"], tell its separate answers apart, and each must be wholly that
            of one decision. With [] all outputs are one answer.
        dtypes: the choices for each dtype variable.
        name: by default the function's.
        derived: symbols and dtype variables that follow from the others.
        defaults: a value, or a function, for a symbol, dtype variable or parameter left open. A
            parameter that has one, and is a dim, follows the shapes that a case states.
        where: expressions that must hold, on pain of BAD_PARAM.
        check: raises a refusal for what `where` cannot say; may also take `spec`.
        in_place: {output: input}, or a function that returns that.
        dims_of: {input: output}, where the input's values are the output's dims.
        invariants: each takes what Tensor's `accept` does, and `roundoff`, and returns (value,
            expected, allowed difference). One that the reference's own outputs miss does not apply.
        forward, gradients: the op that this one differentiates, and for each gradient here the
            tensor there that it is the gradient of.
        opt_in: parameters that many kernels fix, such as an axis. A kernel without guards that
            does not name one declares its default alone. "mode=rare" is one choice of a parameter,
            which a kernel gets only if its `params` lists it.
        work: the number of arithmetic operations, for benchmarks.
        message: the field of Node that holds the parameters; by default "<name>_param".
        hints: the message's fields that cannot change the result. With this, any other field that
            the op does not read is NOT_SUPPORTED unless it has its default.
        layouts, data, special, unread, accept, exact: `opcase.Tensor`'s arguments, by tensor.
            `exact` may name float parameters too.
    """
    stated = OpKeywords(**keywords)

    def declare(reference: F) -> F:
        message = stated.message
        if message is None:
            message = usual_message(stated.name or reference.__name__)
        fields = message_fields(message) if message else ()
        declared = Op(reference, fields, **(keywords | {"message": message}))
        backward = declared.backward = backward_op(declared) if stated.differentiable else None
        for each in filter(None, (declared, backward)):
            registry.add_op(each)
        return reference

    return declare


@dataclass(frozen=True)
class _KernelArguments(KernelKeywords):
    """A kernel's keywords, after the names of its op and its backend."""

    op: str
    backend: str


@_with_arguments_of(_KernelArguments)
def kernel(op: str, backend: str, **keywords: Any) -> Callable[[F], F]:
    """Register a kernel of an op. The decorated function is returned unchanged.

    It takes the inputs by position, and by keyword the parameters it wants, `spec` and `out`.
    It may be an autograd.Function, whose `forward` then says what it takes.

    Args:
        framework: whose arrays it takes: "numpy", "torch" or "jax".
        device: the name of the device that it needs. Without a `framework`, it then gets an
            `opcase.DeviceTensor` for each tensor.
        workspace: for such a kernel, the bytes of its keyword `workspace`: a function that asks for
            size symbols, dtype variables, parameters and `spec` by name.
        dtypes, layouts, params, where, strides: less than the op allows. Other cases are skipped.
            `dtypes` is a list, or lists by dtype variable or tensor. `where` is an expression, or
            a list of them.
        alignment: the bytes to which it needs its buffers aligned.
        guards: it promises to refuse what it cannot do, and is sent such cases.
        refusals: other exceptions that are its way to refuse: {ValueError: opcase.BadParam}.
        clobbers: the inputs that it may overwrite, such as ["dy"].
        deterministic: the same call gives the same bits.
        batch_invariant: a row's bits depend neither on the other rows nor on their number.
        capturable: it can be captured as a CUDA graph, and so fails if it cannot.
        nan_safe: False if NaN in a region that the op does not read may reach its outputs.
        unsupported: what --thorough and the reruns are not to ask of it, such as "concurrency",
            "negative-strides" or "non-finite". A failure names the one that it needs.
        configs: its own keyword arguments, with the values of each: {"BLOCK": [32, 64]}; or a list
            of such arguments. Tests use the first, and --thorough all.
        precision: what it computes in, if that is less than its tensors' dtype suggests: "tf32",
            or accumulation in "float16", "bfloat16" or "float32".
        rtol, atol: a plain tolerance instead of the derived bound.
        rounding: the loosest level at which a 16-bit output passes: "once" (only the result is
            rounded), "fused" (a few operands too) or "stepwise" (any intermediate). The default is
            "stepwise", but with few lost digits where the reference casts up to float32.
        truncates: it cuts its result to the output's type on purpose, instead of rounding it.
        extra_rtol, extra_atol: the error of an approximate function, added to the derived bound.
            Each is a number, or numbers by output or by the output's dtype: {"float32": 1e-3}.
    """
    KernelKeywords(**keywords)  # a wrong keyword is reported on the line that has it

    def declare(function: F) -> F:
        if registry.is_shadowed(op):
            return function
        caller = sys._getframe(1).f_code.co_filename
        declared = make_kernel(find_op(op), backend, function, keywords, caller)
        registry.add_kernel(declared)
        backward = registry.backward_of(op)
        if backward and (derived := backward_kernel(declared, backward)):
            registry.add_kernel(derived)
        return function

    return declare


def make_kernel(
    op: Op, backend: str, given: Function, keywords: dict[str, Any], caller: str = ""
) -> Kernel:
    """A kernel from `opcase.kernel`'s keywords, which is not registered."""
    stated = KernelKeywords(**keywords)
    if stated.device != HOST and stated.framework == "numpy":
        keywords = keywords | {"framework": HANDLES}
    function = given
    if isinstance(given, type) and stated.framework in FRAMEWORKS:
        function = adapter_for(stated.framework).as_function(given)
    who = f"the {backend} kernel of {op.name}({', '.join(op.stated.inputs)})"
    tunables = {name for config in configs_of(stated.configs) for name in config}
    # The keywords that are the kernel's own, each with the declaration that supplies it.
    own = dict.fromkeys(tunables, "configs")
    if stated.workspace is not None:
        own["workspace"] = "the declaration"
    for name in own.keys() & {*op.params, *RESERVED}:
        raise DeclarationError(f"{who}: {name} belongs to the op, so {own[name]} cannot set it")
    taken = keywords_of(function, len(op.stated.inputs), [*op.params, *own], who)
    for name in own.keys() - taken:
        raise DeclarationError(f"{who}: {own[name]} has {name}, which the function does not take")
    taken = tuple(name for name in taken if name not in own)
    named = inspect.signature(function).parameters if taken else ()
    fixed = [name for name in op.opt_in if name not in named and not stated.guards]
    defaults = {
        name: [each for each in op.params[name].choices if (name, each) not in op.opt_in_values]
        for name, _ in op.opt_in_values
    } | {name: [op.params[name].default] for name in fixed}
    if not isinstance(stated.params or {}, Mapping):
        example = '{"axis": [-1]}'
        raise DeclarationError(f"{who}: params takes lists of values by name, as in {example}")
    completed: dict[str, Any] = keywords | {
        "where": _as_one_rule(stated.where or ""),
        "params": defaults | {n: _with_tuples(x) for n, x in (stated.params or {}).items()},
        "refusals": stated.refusals or {},
        "origin": _origin(given, caller),
    }
    return Kernel(op, backend, function, taken, **completed)


def _as_one_rule(where: str | Sequence[str]) -> str:
    if isinstance(where, str):
        return where
    return " and ".join(f"({rule})" for rule in where)


def _with_tuples(values: Any) -> Any:
    """The values of a parameter that is a list, in the form that a call has them."""
    if not isinstance(values, list | tuple):
        return values
    return [tuple(value) if isinstance(value, list) else value for value in values]


def _origin(function: Function, caller: str) -> str:
    """The file of a kernel, which for a user's wrapper of one of ours is the user's."""
    borrowed = (
        registry.is_in_family(getattr(function, "__module__", "")) and not registry.installing
    )
    return caller if borrowed else source_file(function) or caller


def family(package: str, ops: Sequence[str], backends: Sequence[str] | None = None) -> None:
    """Announce a package's ops without importing them.

    `<package>.op` is imported when a case names one of them, and `<package>.<backend>_kernel`
    when that backend is asked for. A kernel module that raises NotSupported is skipped.
    Ops that only some of those modules have are announced in a call of their own, with `backends`.
    """
    registry.add_family(package, ops, backends)


def validate(op: str, spec: Spec, **params: Any) -> None:
    """Raise the refusal that the op's signature gives a call, if any: a ready-made guard."""
    declared = find_op(op)
    for name in params.keys() - declared.params.keys():
        raise DeclarationError(f"{op} has no parameter {name}{suggestion(name, declared.params)}")
    values = {name: params.get(name, param.default) for name, param in declared.params.items()}
    bind(declared, spec, {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})


def op_of_suite(suite: str) -> Op:
    return find_op(registry.op_name_of(suite))


def find_op(name: str) -> Op:
    if not isinstance(name, str):
        raise DeclarationError(f"an op is given by its name, as a string, and not as {name!r}")
    found = registry.op(name)
    if found is None:
        raise DeclarationError(f"unknown op {name}{suggestion(name, registry.op_names())}")
    return found
