"""The backward op of an op with `differentiable` inputs, and the backward of its kernels.

It takes the forward's inputs and then d<output> for each float output, and gives d<input>.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opcase.arrays.adapters import adapter_for
from opcase.arrays.adapters.base import NoGradient
from opcase.arrays.dtypes import INTEGERS
from opcase.arrays.frameworks import FRAMEWORKS
from opcase.arrays.spec import Spec
from opcase.errors import DeclarationError
from opcase.ops.kernel import Kernel
from opcase.ops.keywords import Function, Tensor
from opcase.ops.lists import members
from opcase.ops.op import Gradients, Op
from opcase.ops.reference import name_outputs

# The forward's keywords that hold for its backward too.
_INHERITED = (
    *("dtypes", "derived", "defaults", "where", "opt_in"),
    *("message", "hints", "framework", "random"),
)


def backward_op(forward: Op, *, with_outputs: bool = False) -> Op:
    """`with_outputs` puts the forward's outputs first, as they are in a run with gradients."""
    stated, names = forward.stated, _names(forward, with_outputs or bool(forward.random))
    inputs: dict[str, Any] = {n: _as_input(forward, n) for n in stated.inputs}
    inputs |= {new: _like(forward, old) for old, new in names.incoming.items()}
    outputs = {new: _like(forward, old) for old, new in names.copies.items()}
    outputs |= {new: _like(forward, old, gradient=True) for old, new in names.results.items()}
    checks_spec = forward.check is not None and "spec" in forward.check.names
    backward = Op(
        _backward_function(forward, forward.reference, forward.keywords, forward.framework, names),
        list(forward.params.values()),
        name=f"{forward.name}_backward",
        inputs=inputs,
        outputs=outputs,
        check=None if checks_spec else stated.check,
        **{keyword: getattr(stated, keyword) for keyword in _INHERITED},
    )
    backward.doc = f"The gradients of {forward.name}, from {forward.framework}'s differentiation."
    backward.gradients_of = forward, names
    backward.names_in_other_direction = forward.in_both_directions()
    forward.names_in_other_direction = backward.in_both_directions()
    return backward


def _names(forward: Op, with_outputs: bool) -> Gradients:
    taken = {*forward.stated.inputs, *forward.stated.outputs, *forward.names}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    results = {name: fresh(f"d{name}") for name in forward.stated.differentiable}
    floats = [name for name in forward.stated.outputs if _may_be_float(forward, name)]
    if not floats:
        raise DeclarationError(f"op {forward.name}: `differentiable` needs a float output")
    # An output in place has its input's name, which is taken.
    copies = {n: fresh(n) if n in forward.stated.inputs else n for n in floats if with_outputs}
    return Gradients({name: fresh(f"d{name}") for name in floats}, results, copies)


def _may_be_float(op: Op, name: str) -> bool:
    dtype = op.tensors[members(op.lists, name)[0]].dtype
    return not INTEGERS.issuperset(op.dtypes.get(dtype, [dtype]))


def _as_input(forward: Op, name: str) -> Tensor:
    """What a forward pass ignores can still spoil a gradient, so nothing counts as unread."""
    hook = forward.data.get(members(forward.lists, name)[0])
    data = hook.source if hook and callable(hook.source) else None
    return replace(_like(forward, name), data=data)


def _like(forward: Op, name: str, *, gradient: bool = False) -> Tensor:
    text, declared = forward.type_texts[name], forward.tensors.get(name)
    if gradient and declared and (declared.optional or declared.condition):
        text = f"{declared.bare_text} if {name}.present"
    layouts: Sequence[str] | str | None = forward.layouts.get(members(forward.lists, name)[0])
    leader = forward.layout_leaders.get(name, name if gradient else "")
    if layouts and leader in forward.inputs:
        layouts = leader
    return Tensor(text, layouts=layouts)


def backward_kernel(kernel: Kernel, backward: Op) -> Kernel | None:
    """None for a kernel whose library cannot differentiate it."""
    if not FRAMEWORKS[kernel.framework].has_gradients or kernel.takes_out:
        return None
    assert backward.gradients_of
    forward, names = backward.gradients_of
    function = _backward_function(
        forward, kernel.function, kernel.keywords, kernel.framework, names, is_kernel=True
    )
    # What the forward overwrites, it overwrites in the same way on the way to its gradients.
    in_place = forward.in_place.values() if isinstance(forward.in_place, dict) else ()
    written = {*in_place, *(name for name in forward.outputs if name in forward.inputs)}
    return replace(
        kernel,
        op=backward,
        function=function,
        clobbers=[*kernel.clobbers, *written],
        # Atomic sums are usual in a backward pass, and the declaration is about the forward.
        deterministic=False,
        batch_invariant=False,
        is_derived=True,
        may_return_views=True,
    )


def _backward_function(
    forward: Op,
    function: Function,
    taken: Sequence[str],
    framework: str,
    names: Gradients,
    *,
    is_kernel: bool = False,
) -> Function:
    """Calls a reference or a kernel of the forward op, and differentiates it."""
    arguments = [*forward.stated.inputs, *names.incoming.values()]

    def backward(*given: Any, **keywords: Any) -> tuple[Any, ...]:
        values = dict(zip(arguments, given, strict=True))
        inputs = forward.by_tensor({name: values[name] for name in forward.stated.inputs})
        incoming = forward.by_tensor({old: values[new] for old, new in names.incoming.items()})
        if "spec" in keywords:
            keywords["spec"] = _forward_spec(forward, names, keywords["spec"])
        sources = [i for name in names.results for i in members(forward.lists, name) if i in inputs]

        def run(arrays: list[Any]) -> list[Any]:
            tracked = inputs | dict(zip(sources, arrays, strict=True))
            returned = function(*forward.arguments(tracked), **keywords)
            outputs = name_outputs(forward, _presence(forward, incoming), returned)
            return [outputs[name] for name in incoming]

        try:
            outputs, gradients = adapter_for(framework).differentiate(
                run, [inputs[name] for name in sources], list(incoming.values())
            )
        except NoGradient as reason:
            if is_kernel:
                raise NoGradient(f"the kernel has no backward pass: {reason}") from None
            raise DeclarationError(f"the reference cannot be differentiated: {reason}") from None
        gradients = [
            adapter_for(framework).zeros_like(inputs[name]) if gradient is None else gradient
            for name, gradient in zip(sources, gradients, strict=True)
        ]
        copies = forward.grouped(names.copies, dict(zip(incoming, outputs, strict=True)))
        return *copies, *forward.grouped(names.results, dict(zip(sources, gradients, strict=True)))

    kind = inspect.Parameter
    signature = [kind(name, kind.POSITIONAL_ONLY) for name in arguments]
    signature += [kind(name, kind.KEYWORD_ONLY) for name in taken]
    vars(backward).update(__signature__=inspect.Signature(signature), __wrapped__=function)
    return backward


def _forward_spec(forward: Op, names: Gradients, spec: Spec) -> Spec:
    """An output is described as its incoming gradient is."""
    described = {name: spec.get(name) for name in forward.tensors}
    for output, gradient in names.incoming.items():
        for name in members(forward.lists, output):
            described[name] = spec[gradient + name.removeprefix(output)]
    return described


def _presence(forward: Op, incoming: Mapping[str, Any]) -> dict[str, bool]:
    """An output is present if it has an incoming gradient, or is one that never has."""
    return {n: n in incoming or not _may_be_float(forward, n) for n in forward.outputs}
