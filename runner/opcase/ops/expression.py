"""Arithmetic and comparisons over named values. Nothing here runs code from a case."""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from opcase.errors import suggestion

Scope = Mapping[str, Any]
_Evaluator = Callable[[Scope], Any]

# The largest number and the longest list, which bound what an expression can cost.
_MOST_BITS = 256
_MOST_ITEMS = 64


class ExpressionError(ValueError):
    """An expression cannot be read or evaluated."""


class Unbound(ExpressionError):
    """An expression or a hook names something that has no value yet."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has no value")
        self.name = name


def _bounded(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise OverflowError(f"a number passes the limit of {_MOST_BITS} bits")
    if isinstance(value, tuple) and len(value) > _MOST_ITEMS:
        raise OverflowError(f"a list passes the limit of {_MOST_ITEMS} entries")
    return value


def _on_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Keeps out what `*` and `%` do to strings and lists, whose cost has no bound."""

    def apply(left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            raise TypeError(f"arithmetic needs numbers, not {left!r} and {right!r}")
        return function(left, right)

    return apply


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > _MOST_BITS:
        raise OverflowError(f"an exponent passes the limit of {_MOST_BITS}")
    return base**exponent


def _product(values: Any) -> Any:
    if not all(isinstance(value, int | float) for value in values):
        raise TypeError("prod needs numbers")
    return math.prod(values)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _on_numbers(operator.mul),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _on_numbers(operator.mod),
    ast.Pow: _on_numbers(_power),
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "len": len,
    "max": max,
    "min": min,
    "prod": _product,
    "sum": sum,
}
_CONSTANTS = {"true": True, "false": False}


def _compared_words(comparison: ast.Compare) -> list[tuple[str, str]]:
    if not isinstance(comparison.left, ast.Name | ast.Attribute):
        return []
    other = comparison.comparators[0]
    items = other.elts if isinstance(other, ast.Tuple | ast.List) else [other]
    if isinstance(comparison.ops[0], ast.In | ast.NotIn) and items == [other]:
        return []  # a test for a substring
    values = (item.value for item in items if isinstance(item, ast.Constant))
    return [(ast.unparse(comparison.left), value) for value in values if isinstance(value, str)]


class Expression:
    """A small part of Python's syntax, turned into closures that take a scope."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.names: list[str] = []
        # Each name that is compared with a string, and that string.
        self.words: list[tuple[str, str]] = []
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.text, mode="eval").body
            self._evaluate = self._compile(tree)
        except ExpressionError:
            raise
        except (SyntaxError, ValueError) as error:
            cause = getattr(error, "msg", error)
            raise ExpressionError(f"cannot read the expression {text!r}: {cause}") from None
        except (RecursionError, MemoryError):
            raise ExpressionError("the expression is nested past the limit") from None
        self.is_name = self.names == [self.text]

    def __call__(self, scope: Scope) -> Any:
        try:
            return self._evaluate(scope)
        except KeyError as error:
            raise Unbound(error.args[0]) from None
        except (ArithmeticError, TypeError, IndexError, ValueError, RecursionError) as error:
            raise ExpressionError(f"cannot evaluate {self.text!r}: {error}") from None

    def describe(self, scope: Scope) -> str:
        """The values that the expression reads, as in "S=3, T=2"."""
        return ", ".join(f"{name}={scope[name]}" for name in self.names if name in scope)

    def _compile(self, node: ast.expr) -> _Evaluator:
        match node:
            case ast.Constant(value=int() | float() | str() as constant):
                return lambda scope: _bounded(constant)
            case ast.Name(id=name) if name in _CONSTANTS:
                return lambda scope: _CONSTANTS[name]
            case ast.Name() | ast.Attribute(value=ast.Name()):
                name = ast.unparse(node)
                if name not in self.names:
                    self.names.append(name)
                return operator.itemgetter(name)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                parts = [self._compile(item) for item in items]
                return lambda scope: tuple(part(scope) for part in parts)
            case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
                return self._applied(_OPERATORS[type(sign)], operand)
            case ast.BinOp(left=left, op=symbol, right=right) if type(symbol) in _OPERATORS:
                return self._applied(_OPERATORS[type(symbol)], left, right)
            case ast.Subscript(value=value, slice=ast.Slice(lower=start, upper=stop, step=None)):
                ends = start or ast.Constant(0), stop or ast.Constant(_MOST_ITEMS)
                return self._applied(lambda items, i, j: items[i:j], value, *ends)
            case ast.Subscript(value=value, slice=index):
                return self._applied(operator.getitem, value, index)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                if name not in _FUNCTIONS:
                    raise ExpressionError(f"unknown function {name}{suggestion(name, _FUNCTIONS)}")
                return self._applied(_FUNCTIONS[name], *arguments)
            case ast.BoolOp(op=connective, values=values):
                join = all if isinstance(connective, ast.And) else any
                parts = [self._compile(value) for value in values]
                return lambda scope: join(part(scope) for part in parts)
            case ast.IfExp():
                test, then, otherwise = map(self._compile, (node.test, node.body, node.orelse))
                return lambda scope: then(scope) if test(scope) else otherwise(scope)
            case ast.Compare(ops=symbols) if all(type(s) in _OPERATORS for s in symbols):
                self.words += _compared_words(node)
                tests = [_OPERATORS[type(symbol)] for symbol in symbols]
                return self._applied(
                    lambda *terms: all(f(*terms[i : i + 2]) for i, f in enumerate(tests)),
                    node.left,
                    *node.comparators,
                )
        raise ExpressionError(
            f"{ast.unparse(node)!r} is not allowed: an expression has arithmetic and comparisons"
        )

    def _applied(self, function: Callable[..., Any], *operands: ast.expr) -> _Evaluator:
        parts = [self._compile(operand) for operand in operands]
        return lambda scope: _bounded(function(*[part(scope) for part in parts]))


parse_expression = lru_cache(maxsize=4096)(Expression)


def conjuncts(text: str) -> list[str]:
    """The terms that `and` joins at the top of a valid expression."""
    tree = ast.parse(text.strip() or "1", mode="eval").body
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return [ast.unparse(term) for term in tree.values]
    return [text]


@lru_cache(maxsize=4096)
def required_multiples(rule: str) -> list[tuple[str, Expression]]:
    """Each name and divisor of a valid rule's terms that read `name % divisor == 0`."""
    found = []
    for term in conjuncts(rule):
        match ast.parse(term.strip(), mode="eval").body:
            case ast.Compare(
                ast.BinOp(ast.Name(name), ast.Mod(), divisor), [ast.Eq()], [ast.Constant(0)]
            ):
                found.append((name, parse_expression(ast.unparse(divisor))))
    return found


def quotients(text: str) -> list[tuple[str, Expression]]:
    """Each name and divisor of a valid expression's parts that read `name // divisor`."""
    found = []
    for node in ast.walk(ast.parse(text.strip(), mode="eval")):
        match node:
            case ast.BinOp(ast.Name(name), ast.FloorDiv(), divisor):
                found.append((name, parse_expression(ast.unparse(divisor))))
    return found


def as_multiple(size: int, divisors: Iterable[Expression], scope: Scope) -> int:
    """`size`, or a multiple of it that those divisors divide whose values are known."""
    unit = 1
    for divisor in divisors:
        with suppress(ExpressionError):
            if isinstance(value := divisor(scope), int) and value > 0:
                unit = math.lcm(unit, value)
    return size * unit if size % unit else size
