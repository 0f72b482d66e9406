"""`-k`: choosing tests by parts of their names, joined with and, or and not, as pytest does."""

import ast
import re
from collections.abc import Callable

from opcase.errors import UsageError

_OPERATORS = ("and", "or", "not", "(", ")")


def keyword_matcher(expression: str) -> Callable[[str], bool]:
    """Raises UsageError for a malformed expression."""
    tokens = re.findall(r"[()]|[^\s()]+", expression)
    # A word may hold any character, so Python's parser is given its number instead.
    numbered = [token if token in _OPERATORS else str(at) for at, token in enumerate(tokens)]
    try:
        tree = ast.parse(" ".join(numbered), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        tree = None
    if tree is None or any(isinstance(node, ast.Call | ast.Tuple) for node in ast.walk(tree)):
        raise UsageError(
            f"-k takes words joined by and, or and not, as in 'softmax and not half'; "
            f"{expression!r} is not that"
        )

    def holds(node: ast.expr, name: str) -> bool:
        if isinstance(node, ast.BoolOp):
            combine = all if isinstance(node.op, ast.And) else any
            return combine(holds(part, name) for part in node.values)
        if isinstance(node, ast.UnaryOp):
            return not holds(node.operand, name)
        return tokens[int(ast.literal_eval(node))].lower() in name

    return lambda name: holds(tree, name.lower())
