"""Recording the calls that a program really makes, as cases."""

import atexit
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

from opcase.api.recorder import INSIDE, Recorder
from opcase.ops.declare import find_op

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT_MAX_BYTES = 256 << 20
_active: list[Recorder] = []


@contextmanager
def capture(
    folder: str | os.PathLike[str], *, data: bool = False, max_bytes: int = _DEFAULT_MAX_BYTES
) -> Iterator[None]:
    """Write a case to `folder` for each distinct call made in the block.

    It sees functions marked `opcase.captured` and, if torch is imported, PyTorch's calls of the
    ops that opcase knows. Repeats are counted. With `data`, a case has the inputs of its first
    call, bit for bit. Nothing more is written past `max_bytes`. Problems are logged to the
    "opcase" logger, and never raised.
    """
    recorder = Recorder(folder, data, max_bytes)
    with ExitStack() as stack:
        stack.callback(recorder.finish)
        _active.append(recorder)
        stack.callback(_active.remove, recorder)
        if "torch" in sys.modules:
            with recorder.harmless("PyTorch's calls"):
                from opcase.api.capture_torch import Watcher

                stack.enter_context(Watcher(recorder))
        yield


def captured(
    op: str,
    folder: str | os.PathLike[str] | None = None,
    *,
    data: bool = False,
    max_bytes: int = _DEFAULT_MAX_BYTES,
) -> Callable[[F], F]:
    """Mark a function that is called as a kernel of `op` is, so that `opcase.capture` sees it.

    With a `folder`, its calls are always recorded there.
    """
    own = [Recorder(folder, data, max_bytes)] if folder is not None else []
    for recorder in own:
        atexit.register(recorder.finish)

    def mark(function: F) -> F:
        @functools.wraps(function)
        def recording(*arguments: Any, **keywords: Any) -> Any:
            if not (own or _active):
                return function(*arguments, **keywords)
            for recorder in (*own, *_active):
                with recorder.harmless(op):
                    _record(recorder, op, function, arguments, keywords)
            token = INSIDE.set((*INSIDE.get(), op))
            try:
                return function(*arguments, **keywords)
            finally:
                INSIDE.reset(token)

        return cast(F, recording)

    return mark


def _record(
    recorder: Recorder,
    name: str,
    function: Any,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> None:
    op, bound = find_op(name), inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    named = bound.arguments | bound.kwargs
    is_method = next(iter(bound.arguments), "") in ("self", "cls")
    given, out = bound.args[1:] if is_method else bound.args, named.get("out")
    buffers = out if isinstance(out, tuple | list) else [out]
    inputs = op.by_tensor(dict(zip(op.stated.inputs, given, strict=False)))
    outputs = op.by_tensor(dict(zip(op.stated.outputs, buffers, strict=False)))
    specs = {tensor: spec for tensor, spec in (named.get("spec") or {}).items() if spec}
    layouts = {tensor: spec.layout for tensor, spec in specs.items()}
    dtypes = {tensor: spec.dtype for tensor, spec in specs.items()}
    params = {param: named[param] for param in op.params if param in named}
    recorder.record(name, inputs, params, layouts, outputs, dtypes)
