"""A piece of an op's declaration that asks for what it needs by name."""

import inspect
from collections.abc import Callable
from typing import Any

from opcase.errors import DeclarationError
from opcase.findings import runs_op_code
from opcase.ops.expression import Scope, Unbound, parse_expression


class Hook:
    """An expression, or a function whose arguments are looked up by name.

    A function's `**rest` gets all else that is known, but for the tensors that it does not name.
    """

    def __init__(self, source: Callable[..., Any] | str) -> None:
        self.source, self._takes_rest = source, False
        if isinstance(source, str):
            self.name = source
            self.required = self.names = tuple(parse_expression(source).names)
        elif not callable(source):
            raise DeclarationError(f"{source!r} stands where a function or an expression is needed")
        else:
            self.name = getattr(source, "__name__", repr(source))
            declared = inspect.signature(source).parameters.values()
            arguments = [a for a in declared if a.kind is not a.VAR_KEYWORD]
            self._takes_rest = len(arguments) < len(declared)
            self.names = tuple(argument.name for argument in arguments)
            self.required = tuple(a.name for a in arguments if a.default is a.empty)

    def ready(self, scope: Scope) -> bool:
        return all(name in scope for name in self.required)

    @runs_op_code
    def __call__(self, scope: Scope) -> Any:
        if isinstance(self.source, str):
            return parse_expression(self.source)(scope)
        for name in self.required:
            if name not in scope:
                raise Unbound(name)
        if self._takes_rest:
            return self.source(**scope)
        return self.source(**{name: scope[name] for name in self.names if name in scope})
