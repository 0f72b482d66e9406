"""The type of one tensor in an op's signature, such as "F[B, S + 1, *rest]?"."""

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from opcase.arrays.spec import TensorSpec
from opcase.errors import DeclarationError
from opcase.ops.expression import Expression, ExpressionError, parse_expression

_FORM = re.compile(r"\s*(\w+)\s*\[(.*?)\]\s*(\?)?(?:\s+if\s+(.+))?\s*", re.DOTALL)
# What stands for ? while Python parses the dims.
_OPEN = "_open_"


@dataclass(frozen=True)
class TensorType:
    """A parsed type: its dtype, its dims, and when the tensor is present."""

    text: str
    # A dtype's name, or a variable.
    dtype: str
    dims: tuple[Expression, ...]
    # The place in `dims` of the symbol that stands for any number of axes.
    star: int | None
    optional: bool
    condition: Expression | None
    # The places in `dims` of the sizes that depend on the data. Until those are known, they are 1.
    open_dims: tuple[int, ...] = ()

    @property
    def bare_text(self) -> str:
        """Without what says when the tensor is present."""
        form = _FORM.fullmatch(self.text)
        assert form
        return f"{form[1]}[{form[2]}]"

    def with_open_sizes(self, shape: tuple[int, ...], sizes: Sequence[int]) -> tuple[int, ...]:
        """A shape whose open axes have the sizes that those of another shape have."""
        if len(sizes) != len(shape):
            return shape
        extra = len(shape) - len(self.dims)
        axes = {at if self.star is None or at < self.star else at + extra for at in self.open_dims}
        return tuple(int(sizes[axis]) if axis in axes else dim for axis, dim in enumerate(shape))

    def axes_of(self, dims: Sequence[str]) -> tuple[int, ...] | None:
        """Where these dims are, if it has them all, in this order and before any starred one."""
        own = [dim.text.replace(" ", "") for dim in self.dims[: self.star]]
        wanted = [dim.replace(" ", "") for dim in dims]
        axes = tuple(axis for axis, dim in enumerate(own) if dim in wanted)
        return axes if [own[axis] for axis in axes] == wanted else None

    @property
    def least_rank(self) -> int:
        return len(self.dims) if self.star is None else len(self.dims) - 1

    def split(self, shape: tuple[int, ...]) -> tuple[int | tuple[int, ...], ...] | None:
        """One value for each entry of `dims`, or None if the rank does not fit."""
        if self.star is None:
            return shape if len(shape) == len(self.dims) else None
        end = self.star + len(shape) - self.least_rank
        if end < self.star:
            return None
        return (*shape[: self.star], shape[self.star : end], *shape[end:])


def type_of(declared: str | TensorSpec) -> TensorType:
    """The type of one given tensor has no dims, since its call is never bound to a signature."""
    if isinstance(declared, str):
        return parse_type(declared)
    return TensorType("", declared.dtype, (), None, False, None)


@lru_cache(maxsize=4096)
def parse_type(text: str) -> TensorType:
    form = _FORM.fullmatch(text)
    try:
        if not form:
            raise ExpressionError("it should look like F[rows, cols]")
        dtype, inside, optional, condition = form.groups()
        with warnings.catch_warnings(action="ignore"):
            source = inside.replace("...", "*dims").replace("?", _OPEN)
            listed = ast.parse(f"[{source}]", mode="eval").body
        if not isinstance(listed, ast.List):
            raise ExpressionError("its dims should be separated by commas")
        stars = [i for i, dim in enumerate(listed.elts) if isinstance(dim, ast.Starred)]
        if len(stars) > 1:
            raise ExpressionError("only one symbol may stand for several axes")
        texts = [ast.unparse(dim) for dim in listed.elts]
        open_dims = tuple(at for at, dim in enumerate(texts) if dim == _OPEN)
        if inside.count("?") != len(open_dims):
            raise ExpressionError("? stands for a whole dim")
        dims = tuple(parse_expression(dim.removeprefix("*").replace(_OPEN, "1")) for dim in texts)
        when = parse_expression(condition) if condition else None
    except (SyntaxError, ValueError, RecursionError) as error:
        raise DeclarationError(f"cannot read the tensor type {text!r}: {error}") from None
    star = stars[0] if stars else None
    return TensorType(text, dtype, dims, star, bool(optional), when, open_dims)


def listed_names(types: Mapping[str, TensorType]) -> str:
    """As in "x, w, [bias]", with brackets around those that may be absent."""
    return ", ".join(
        f"[{name}]" if t.optional or t.condition else name for name, t in types.items()
    )
