"""A failing call as a case file, and a plugin that declares its op and its kernel."""

import itertools
import re
import shlex
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from opcase import schema
from opcase.case.writer import files_of_case, plan_of_call
from opcase.engine.problem import Problem
from opcase.errors import UsageError
from opcase.ops.dtypes import INTEGERS
from opcase.ops.kernel import Kernel
from opcase.ops.keywords import KernelKeywords
from opcase.ops.op import Op
from opcase.ops.spec import TensorSpec
from opcase.ops.trees import mapped
from opcase.workflows.agreement.example import Names, Slot
from opcase.workflows.agreement.pair import Pair
from opcase.workflows.agreement.source import Source, Unwritable
from opcase.writing import ANYTHING, write_all

_FLOATS = ("float32", "float16", "bfloat16")
_DEFAULTS = re.compile(rb"^    (defaults|dtypes)=.*\n", re.MULTILINE)
_HEAD = '''"""The op and the kernel of a call that opcase.assert_agrees saved.

Sizes that were equal in that call share a symbol. Part those that need not be equal.
"""
'''


def saved(path: Path, pair: Pair, problem: Problem, kernel: Kernel, forward: Op) -> str:
    """What to tell the user. A plugin that is already there may have been edited, and stays."""
    name, call = Names().fresh(path.stem), problem.call
    plugin, writer = path.with_name(f"{name}_plugin.py"), _Plugin(name, path, pair, forward, kernel)
    stated = schema.node_class()(op_name=f"{name}_backward" if call.op.gradients_of else name)
    plan = plan_of_call(call.op, call.inputs, {})
    comments = [f"Saved by opcase.assert_agrees. Its op and kernel are in {plugin.name}."]
    # The outputs are left to the plugin's signature.
    plan.spec |= dict.fromkeys(call.outputs.keys() - call.inputs.keys())
    # Several failing calls may ask for one name, as those of a parametrized test do.
    numbered = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))
    for free in itertools.chain([path], numbered):
        files = files_of_case(free, plan, problem.inputs, stated=stated, comments=comments)
        if not free.exists() or (free.is_file() and free.read_bytes() == files[free]):
            break
    path = free
    text, is_kept = writer.text().encode(), plugin.exists()
    if not is_kept:
        files[plugin] = text
    try:
        write_all(files, ANYTHING)
    except UsageError as error:
        return f"the call was not saved: {error}"
    arguments = shlex.join([str(path), "--plugin", str(plugin)])
    lines = [f"saved {path}; to shrink it: opcase run {arguments} --shrink"]
    if is_kept and not _holds(plugin, text):
        lines.append(f"{plugin} is kept, and differs from this call's; delete it to get a new one")
    elif writer.missing:
        lines.append(f"first fill in {' and '.join(writer.missing)}, in {plugin}")
    return "\n".join(lines)


def _holds(plugin: Path, text: bytes) -> bool:
    """Whether the file has this text, but for the defaults, which a saved case does not need."""
    try:
        return _DEFAULTS.sub(b"", plugin.read_bytes()) == _DEFAULTS.sub(b"", text)
    except OSError:
        return False


class _Plugin:
    """Writes the plugin's text."""

    def __init__(self, name: str, path: Path, pair: Pair, op: Op, kernel: Kernel) -> None:
        self._name, self._pair, self._example, self._kernel = name, pair, pair.example, kernel
        self._op, self._source = op, Source(path.parent)
        # What no source could be written for.
        self.missing: list[str] = []
        specs = self._example.specs.values()
        sizes = dict.fromkeys(size for spec in specs for size in spec.shape if size > 1)
        names = self._example.names
        self._symbols = {size: names.fresh(f"n{number}") for number, size in enumerate(sizes)}
        self._float = next((spec.dtype for spec in specs if spec.dtype in _FLOATS), "")
        self._variable = names.fresh("F")

    def text(self) -> str:
        pair, source = self._pair, self._source
        callables = [
            f"the_{role} = {self._expression(f'the_{role}', given)}"
            for role, given in zip(("reference", "candidate"), pair.as_given, strict=True)
        ]
        declarations = [self._op_text(), self._kernel_text()]
        head = ["import opcase"]
        if source.paths:
            head = ["import sys", "from pathlib import Path", "", *head, ""]
            head += [f"sys.path.append(str(Path(__file__).parent / {p!r}))" for p in source.paths]
        imports = "\n".join([_HEAD, *head, *source.imports])
        definitions = "\n".join([*source.definitions.values(), *callables])
        return "\n\n\n".join([f"{imports}\n\n{definitions}", *declarations]) + "\n"

    def _expression(self, what: str, value: Any) -> str:
        try:
            return self._source.expression(value)
        except Unwritable:
            self.missing.append(what)
            return "..."

    def _op_text(self) -> str:
        example, op = self._example, self._op
        specs = example.specs | {name: output.spec for name, output in self._pair.outputs.items()}
        keywords: dict[str, Any] = {
            "inputs": {name: self._type(specs[name]) for name in op.inputs},
            "outputs": {name: self._type(specs[name]) for name in op.outputs},
            "dtypes": self._float
            and {self._variable: list(dict.fromkeys([self._float, *_FLOATS]))},
            "defaults": {symbol: size for size, symbol in self._symbols.items()},
            "data": {
                name: Slot(f"lambda rng, shape: rng.integers({x.min()}, {int(x.max()) + 1}, shape)")
                for name, x in example.values.items()
                if x.size and example.specs[name].dtype in INTEGERS - {"bool"}
            },
            "framework": example.framework,
            "differentiable": list(op.stated.differentiable),
            "random": op.random,
        }
        listed = "".join(f"    {key}={value!r},\n" for key, value in keywords.items() if value)
        return f"@opcase.op(\n{listed})\n{self._function(self._name, 0)}"

    def _type(self, spec: TensorSpec) -> str:
        dims = ", ".join(self._symbols.get(size, str(size)) for size in spec.shape)
        return f"{self._variable if spec.dtype == self._float else spec.dtype}[{dims}]"

    def _kernel_text(self) -> str:
        plain, listed = KernelKeywords(), [repr(self._name), "backend='candidate'"]
        for name in (each.name for each in fields(plain)):
            value = getattr(self._kernel, name)
            if value != getattr(plain, name) and (value or isinstance(value, bool | int | float)):
                listed.append(f"{name}={self._expression(name, value)}")
        return f"@opcase.kernel({', '.join(listed)})\n{self._function(f'{self._name}_kernel', 1)}"

    def _function(self, name: str, side: int) -> str:
        example, outputs = self._example, self._pair.outputs
        callee = ("the_reference", "the_candidate")[side]
        arguments = tuple(self._as_shape(x) or mapped(self._argument, x) for x in example.arguments)
        if isinstance(self._pair.as_given[side], type):
            callee += ".apply"
        call = f"{callee}({', '.join(map(repr, arguments))})"
        if example.weights:
            self._source.imports["import torch"] = None
            weights: Mapping[str, Slot] = {
                w.names[side]: Slot(n) for n, w in example.weights.items()
            }
            call = f"torch.func.functional_call({callee}, {weights!r}, {arguments!r})"
        places = ["".join(f"[{key!r}]" for key in output.place) for output in outputs.values()]
        results = [f"returned{place}" for place in places]
        results += [name for name in self._op.outputs if name not in outputs]
        body = [f"returned = {call}", f"return {', '.join(results)}"]
        if results == ["returned"]:
            body = [f"return {call}"]
        return "\n    ".join([f"def {name}({', '.join(self._op.inputs)}):", *body])

    def _as_shape(self, value: Any) -> Slot | None:
        """Sizes that an input ends in, as layer_norm's are, must follow it in a sweep."""
        if not (isinstance(value, tuple | list) and value and all(type(x) is int for x in value)):
            return None
        specs = self._example.specs
        if max(value) < max(len(spec.shape) for spec in specs.values()):  # they may be axes
            return None
        for name, spec in specs.items():
            if spec.shape[-len(value) :] == tuple(value):
                sizes = f"{name}.shape[-{len(value)}:]"
                return Slot(f"list({sizes})" if isinstance(value, list) else sizes)
        return None

    def _argument(self, value: Any) -> Slot:
        return value if isinstance(value, Slot) else Slot(self._expression("an argument", value))
