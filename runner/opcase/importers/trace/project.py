"""Writing a set of problems as a project. Every text from the set goes in as a literal."""

import filecmp
import hashlib
import json
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from opcase import schema
from opcase.arrays.dtypes import INTEGERS
from opcase.case.writer import VALUE_FIELDS, text_of
from opcase.errors import UsageError
from opcase.files import read_text
from opcase.importers.trace.parsing import FLOAT4, Argument, Definition, Workload, identifier
from opcase.ops.registry import REFERENCE
from opcase.writing import ANYTHING, Kind, case_kind, check_replaceable, replacing, write_bytes

# A file's content, or another file to copy.
Files = dict[Path, bytes | Path]

_SUPPORT = "trace_support"
_INTEGER_LIMITS = {"int8": (-128, 127), "uint8": (0, 255)}
_USUAL_LIMITS = (-1024, 1024)
_CONFIG = """\
# Loading these plugins runs the imported references, and a test runs its solution.
[tool.opcase]
cases = ["cases"]
plugins = [
]
"""
_CONFIG_KIND = Kind("from an earlier import", rb"\W*Loading these plugins runs the imported")
_PLUGINS_START = re.compile(r"^plugins\s*=\s*\[", re.MULTILINE)
_PLUGIN = '''\
"""An imported problem. Loading this file runs its reference's source."""

from {support} import Problem

import opcase

problem = Problem(
    __file__,
    inputs={inputs!r},
    outputs={outputs!r},
)


@opcase.op(
{keywords}
)
def reference({signature}):
    {description!r}
    return problem.run({arguments})
'''
_KERNEL = """

# Its own harness gives it dense tensors, as PyTorch allocates them.
@opcase.kernel({op!r}, {backend!r}, framework="torch", strides=False, alignment=16)
def solution_{backend}({signature}):
    return problem.solve({backend!r}, {file!r}, {function!r}, {arguments})
"""
# Such a kernel in a plugin's text, with its backend as the group.
_WRITTEN_KERNEL = re.compile(
    r"\n*^(?:#.*\n)*@opcase\.kernel\((?s:.*?)^def solution_(\w+)\(.*\n(?:[ )].*\n?)*", re.MULTILINE
)


def write_project(folder: Path, definitions: Mapping[str, Definition], force: bool) -> None:
    """Adds to what an earlier import wrote there. Nothing is written unless all can be."""
    files: Files = {Path("plugins", f"{_SUPPORT}.py"): Path(__file__).with_name(f"{_SUPPORT}.py")}
    ops = _names(definitions, _SUPPORT)
    for name, definition in definitions.items():
        files |= _Writer(definition, ops[name], folder).files()
    files = {folder / path: each for path, each in files.items() if not _holds(folder / path, each)}
    for path in files:
        check_replaceable(path, case_kind(force))
    config = _config(folder / "pyproject.toml", [f"plugins/{op}.py" for op in ops.values()])
    for path, content in files.items():
        with replacing(path, ANYTHING) as target:
            if isinstance(content, bytes):
                target.write(content)
            else:
                with content.open("rb") as source:
                    shutil.copyfileobj(source, target)
    write_bytes(folder / "pyproject.toml", config.encode(), _CONFIG_KIND)


def _holds(path: Path, content: bytes | Path) -> bool:
    if not path.is_file():
        return False
    if isinstance(content, bytes):
        return path.read_bytes() == content
    return filecmp.cmp(path, content, shallow=False)


def _config(path: Path, plugins: list[str]) -> str:
    """The project's configuration with these plugins added, and all else as the user left it."""
    check_replaceable(path, _CONFIG_KIND)
    text = (path.exists() and read_text(path, "configuration")) or _CONFIG
    try:
        earlier = tomllib.loads(text)["tool"]["opcase"]["plugins"]
    except (ValueError, LookupError) as error:
        raise UsageError(f"cannot add to the plugins of {path}: {error}") from None
    added = "".join(f"\n    {json.dumps(plugin)}," for plugin in plugins if plugin not in earlier)
    if not (found := _PLUGINS_START.search(text)):
        raise UsageError(f"cannot add to the plugins of {path}: they are not a list")
    return text[: found.end()] + added + text[found.end() :]


def _names(texts: Iterable[str], *reserved: str) -> dict[str, str]:
    """A name for each. They differ even where a file system ignores case."""
    names, taken = {}, set(reserved)
    for text in texts:
        name = identifier(text)
        while name.lower() in taken:
            name += "_"
        names[text] = name
        taken.add(name.lower())
    return names


class _Writer:
    """The files of one definition."""

    def __init__(self, definition: Definition, op: str, project: Path) -> None:
        self._definition, self._op = definition, op
        self._plugin_file = project / "plugins" / f"{op}.py"
        self._tensors = [each for each in definition.inputs if each.dims is not None]
        self._scalars = [each for each in definition.inputs if each.dims is None]
        self._arguments = ", ".join(each.name for each in definition.inputs)
        self._backends = _names(definition.solutions, REFERENCE)
        used = (data.path for each in definition.workloads.values() for data in each.files.values())
        self._data_files = {path: _data_name(Path(path)) for path in dict.fromkeys(used)}

    def files(self) -> Files:
        definition, cases = self._definition, Path("cases", self._op)
        files: Files = {
            Path("plugins", f"{self._op}.py"): "".join(self._plugin()).encode(),
            Path("sources", self._op, f"{REFERENCE}.py"): definition.reference.encode(),
        }
        for uuid, name in _names(definition.workloads).items():
            files[cases / f"{name}.prototxt"] = self._case(definition.workloads[uuid])
        files |= {cases / copy: Path(path) for path, copy in self._data_files.items()}
        for name, solution in definition.solutions.items():
            folder = Path("sources", self._op, self._backends[name])
            files |= {folder / path: text.encode() for path, text in solution.sources.items()}
        return files

    def _plugin(self) -> Iterator[str]:
        definition = self._definition
        yield _PLUGIN.format(
            support=_SUPPORT,
            inputs={each.name: (each.key, each.dtype) for each in definition.inputs},
            outputs={each.name: (each.key, each.dtype) for each in definition.outputs},
            keywords="\n".join(f"    {key}={code}," for key, code in self._keywords().items()),
            signature=self._signature(),
            description=definition.description,
            arguments=self._arguments,
        )
        for name, solution in definition.solutions.items():
            out = ["out"] if solution.takes_outputs else []
            yield _KERNEL.format(
                op=self._op,
                backend=self._backends[name],
                signature=self._signature(*out),
                file=str(solution.entry_file),
                function=solution.function,
                arguments=", ".join([f"[{self._arguments}]", *out]),
            )
        if self._plugin_file.is_file():  # the solutions of an earlier import stay
            earlier = _WRITTEN_KERNEL.finditer(read_text(self._plugin_file, "plugin"))
            yield from (found[0] for found in earlier if found[1] not in self._backends.values())

    def _signature(self, *more: str) -> str:
        keywords = [*(f"{x.name}: {x.scalar_type.__name__}" for x in self._scalars), *more]
        arguments = [tensor.name for tensor in self._tensors]
        if keywords:
            arguments += ["*", *keywords]
        return ", ".join(arguments)

    def _keywords(self) -> dict[str, str]:
        """The op's, each as code."""
        definition, workloads = self._definition, self._definition.workloads.values()
        keywords = {
            "name": repr(self._op),
            "framework": repr("torch"),
            "inputs": repr({each.name: _type(each) for each in self._tensors}),
            "outputs": repr({each.name: _type(each) for each in definition.outputs}),
            "derived": repr(definition.fixed_axes),
            "where": repr(definition.constraints),
            "defaults": _as_code(self._defaults()),
        }
        if definition.is_random:
            keywords["random"] = "True"
        if custom := {name for workload in workloads for name in workload.custom}:
            given = [*definition.axes, *(x.name for x in self._scalars if x.name not in custom)]
            maker = f"problem.custom({definition.input_maker!r}, {given!r})"
            tensors, scalars = (
                [each.name for each in group if each.name in custom]
                for group in (self._tensors, self._scalars)
            )
            keywords["data"] = f"{maker}.tensors({tensors!r})"
            if scalars:
                keywords["defaults"] += f" | {maker}.scalars({scalars!r})"
        return keywords

    def _defaults(self) -> dict[str, Any]:
        """Those of the smallest workload, so that a case that states nothing is a valid one."""
        workloads = self._definition.workloads.values()
        smallest = min(workloads, key=lambda each: sum(each.sizes.values()), default=None)
        if smallest is None:
            return dict.fromkeys(self._definition.free_axes, 1)
        return smallest.sizes | smallest.scalars

    def _case(self, workload: Workload) -> bytes:
        node = schema.node_class()(op_name=self._op)
        for name, size in workload.sizes.items():
            node.size.add(name=name, ints=[size])
        for name, value in workload.scalars.items():
            node.param.add(name=name, **{VALUE_FIELDS[type(value)]: [value]})
        for tensor in self._tensors:
            if data := workload.files.get(tensor.name):
                node.input.add(id=tensor.name, path=self._data_files[data.path], key=data.key)
            elif tensor.name not in workload.custom:
                node.input.add(id=tensor.name, random_data=_random_data(tensor.dtype))
        return text_of(node, [f"The workload {workload.uuid!r} of {self._definition.name!r}."])


def _data_name(path: Path) -> str:
    """By its content, so that it never takes the place of an earlier import's data."""
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "blake2b").hexdigest()[:8]
    return f"data/{identifier(path.stem)}_{digest}.safetensors"


def _as_code(values: dict[str, Any]) -> str:
    """repr would give an infinity a name that Python lacks."""
    texts = {key: repr(value) for key, value in values.items()}
    texts = {k: f"float({t!r})" if t in ("inf", "-inf", "nan") else t for k, t in texts.items()}
    return "{" + ", ".join(f"{key!r}: {text}" for key, text in texts.items()) + "}"


def _type(tensor: Argument) -> str:
    dims = list(tensor.dims or ())
    if tensor.dtype == FLOAT4:
        dims[-1] = f"2 * {dims[-1]}"
    return f"{tensor.dtype}[{', '.join(dims)}]"


def _random_data(dtype: str) -> dict[str, Any]:
    if dtype == "float8_e8m0fnu" or dtype == "bool":
        return {"lower_bound": 0, "upper_bound": 2}
    if dtype not in INTEGERS:
        return {"distribution": "GAUSSIAN"}
    low, high = _INTEGER_LIMITS.get(dtype, _USUAL_LIMITS)
    return {"lower_bound": 0 if dtype.startswith("u") else low, "upper_bound": high}
