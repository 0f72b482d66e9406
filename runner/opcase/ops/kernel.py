"""A kernel: an implementation of an op, with what it declares about itself."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from opcase.arrays.dtypes import INTEGERS, NAMES, narrowed
from opcase.arrays.frameworks import FRAMEWORKS, HANDLES
from opcase.arrays.spec import LAYOUTS, Spec, TensorSpec, overlaps, storage_length
from opcase.errors import BadParam, DeclarationError, NotSupported, Refusal, suggestion
from opcase.ops.accuracy import PRECISIONS, ROUNDINGS
from opcase.ops.call import Call
from opcase.ops.expression import ExpressionError, parse_expression
from opcase.ops.hook import Hook
from opcase.ops.keywords import Function, KernelKeywords
from opcase.ops.lists import members
from opcase.ops.op import Op
from opcase.options import HOST, split_device

# The `device` of a kernel that takes the memory of whichever one is named.
ANY_DEVICE = "any"
# What a kernel may list as `unsupported`, each in words. The C ABI's flags are in this order.
FEATURES = {
    "history": "calls of other sizes or parameters in one process",
    "concurrency": "calls from several threads at once",
    "thread-counts": "any number of threads",
    "zero-strides": "a stride of 0",
    "negative-strides": "negative strides",
    "long-strides": "offsets past 2^31",
    "shared-inputs": "two inputs on one buffer",
    "non-finite": "NaN and infinities",
    "large-values": "values far from 0",
    "fresh-data": "other values than those that it is first given",
    "signs": "values of another sign",
    "small-values": "values near 0",
    "close-rows": "rows that are nearly equal",
    "indices": "other indices",
    "lengths": "other lengths",
    "minus-one": "an index of -1",
    "placeholders": "other values in the place of zeros, ones or whole numbers",
    "weights": "other weights than its own",
    "unread": "any values where the reference reads none",
    "transposed": "transposed inputs",
    "low-bits": "values that 16 bits cannot hold",
    "sizes": "other sizes",
    "graph": "being replayed as a graph",
}
# Those that a compiled kernel has a flag for.
FLAGGED_FEATURES = list(FEATURES)[:16]


def configs_of(stated: Any) -> list[dict[str, Any]]:
    """Every configuration, from lists of values by name or from a list of configurations."""
    if isinstance(stated, Mapping):
        lists = stated.values()
        if all(isinstance(each, list | tuple | range) and each for each in lists):
            return [dict(zip(stated, values, strict=True)) for values in itertools.product(*lists)]
    elif isinstance(stated, list | tuple) and all(isinstance(each, Mapping) for each in stated):
        return [dict(each) for each in stated] or [{}]
    raise DeclarationError(
        f'configs takes lists of values by name, as in {{"BLOCK": [32, 64]}}, not {stated!r}'
    )


@dataclass(frozen=True, eq=False)
class Kernel(KernelKeywords):
    """A function that implements an op, and its checked declaration."""

    op: Op
    backend: str
    function: Function
    # The keyword arguments that the function takes.
    keywords: tuple[str, ...]
    _: KW_ONLY
    # These have one form here, and several in a user's call.
    where: str = ""
    params: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    refusals: Mapping[type[Exception], type[Refusal]] = field(default_factory=dict)
    # The file whose change makes earlier results stale.
    origin: str = ""
    # Whether it is the backward of another kernel, which a user's own may replace.
    is_derived: bool = False
    # Whether an output that is a view of an input, or of another output, is to be expected.
    may_return_views: bool = False
    # Whether nobody has said what it takes, so that it may raise on a rerun that changes something.
    is_undeclared: bool = False
    # Keywords by which it gets memory to write. One that is named as an output holds that output.
    buffers: Mapping[str, TensorSpec] = field(default_factory=dict)
    # The inputs that it holds as a module does, and to which no caller gives another layout.
    weights: Collection[str] = ()

    def __post_init__(self) -> None:
        op = self.op
        if not isinstance(self.backend, str) or not self.backend.replace("_", "a").isalnum():
            self._reject("a backend's name has only letters, digits and underscores")
        self._check_types()
        # One declaration is for both directions, so it may name the tensors of either.
        inputs, outputs = op.in_both_directions()
        self._known("input to clobber", self.clobbers, inputs)
        listed = self.dtypes
        if isinstance(listed, Mapping):
            self._known("dtype variable or tensor", listed, (*op.dtypes, *inputs, *outputs))
            listed = [name for names in listed.values() for name in names]
        self._known("dtype", listed, NAMES)
        self._known("layout", self.layouts, LAYOUTS)
        self._known("parameter", self.params, op.params)
        if self.precision:
            self._known("precision", [self.precision], PRECISIONS)
        if self.rounding is not None:
            self._known("rounding", [self.rounding], ROUNDINGS)
        for extra in (self.extra_rtol, self.extra_atol):
            if isinstance(extra, Mapping):
                self._known("output or dtype", extra, (*outputs, *NAMES))
        self._known("feature", self.unsupported, FEATURES)
        self._known("framework", [self.framework], FRAMEWORKS)
        self._check_device()
        if self.takes_out and not FRAMEWORKS[self.framework].sees_memory:
            self._reject(
                f"{self.framework} arrays are immutable, so the kernel returns its outputs"
            )
        if self.takes_out and op.open_outputs and not FRAMEWORKS[self.framework].is_compiled:
            self._reject(f"the shape of {op.open_outputs[0]} depends on the data, so return it")
        try:
            where = parse_expression(self.where or "1")
        except ExpressionError as error:
            self._reject(str(error))
        self._known("name", where.names, op.names)
        if problem := op.misspelling(where):
            self._reject(problem)

    def _check_device(self) -> None:
        if not isinstance(self.device, str) or not self.device.replace("_", "a").isalnum():
            self._reject(f"device takes a name without an index, not {self.device!r}")
        if self.framework == HANDLES and self.device == HOST:
            self._reject("it needs a device")
        if self.workspace is None:
            return
        if self.framework != HANDLES or not callable(self.workspace):
            self._reject("workspace goes with device, and is a function that gives a size in bytes")
        self._known("name", Hook(self.workspace).required, [*self.op.names, "spec"])

    def _check_types(self) -> None:
        dtypes = self.dtypes.values() if isinstance(self.dtypes, Mapping) else [self.dtypes]
        lists = (*dtypes, self.layouts, self.unsupported, self.clobbers, *self.params.values())
        for listed in lists:
            if isinstance(listed, str) or not isinstance(listed, Collection):
                keywords = "dtypes, layouts, params, clobbers and unsupported"
                self._reject(f"{keywords} take lists, not {listed!r}")
        for tolerance in (self.rtol, self.atol):
            if tolerance is not None and not (
                isinstance(tolerance, Real) and float(tolerance) >= 0
            ):
                self._reject(f"rtol and atol take numbers of 0 or more, not {tolerance!r}")
        for extra in (self.extra_rtol, self.extra_atol):
            for amount in extra.values() if isinstance(extra, Mapping) else [extra or 0]:
                if not (isinstance(amount, Real) and 0 <= float(amount) < math.inf):
                    self._reject(
                        f"extra_rtol and extra_atol take finite numbers from 0, not {amount!r}"
                    )
        if not (isinstance(self.alignment or 0, Integral) and (self.alignment or 0) >= 0):
            self._reject(f"alignment takes a number of bytes, not {self.alignment!r}")
        if not isinstance(self.truncates, bool | None):
            self._reject(f"truncates takes True or False, not {self.truncates!r}")
        if not isinstance(self.refusals, Mapping) or not all(
            isinstance(raised, type | tuple) and kind in (BadParam, NotSupported)
            for raised, kind in self.refusals.items()
        ):
            self._reject("refusals takes a mapping such as {ValueError: opcase.BadParam}")

    def _reject(self, problem: str) -> NoReturn:
        raise DeclarationError(f"the {self.backend} kernel of {self.op.name}: {problem}")

    def _known(self, what: str, names: Any, known: Any) -> None:
        for name in names:
            if name not in known:
                self._reject(f"unknown {what} {name}{suggestion(str(name), sorted(known))}")

    @property
    def takes_out(self) -> bool:
        return "out" in self.keywords

    @property
    def uses_device(self) -> bool:
        """Whether it runs on --device. Any other kernel stays on the host."""
        return FRAMEWORKS[self.framework].follows_device or self.device != HOST

    @property
    def sees_outputs(self) -> bool:
        return self.takes_out or "spec" in self.keywords

    def sees(self, name: str) -> bool:
        """Whether a call shows the kernel this tensor's description, or this parameter."""
        if name in self.op.params:
            return name in self.keywords
        return name in self.op.inputs or self.sees_outputs

    @cached_property
    def clobbered(self) -> set[str]:
        """The input tensors that it may overwrite."""
        own = {item for name in self.clobbers for item in members(self.op.lists, name)}
        return own | self.op.scratch

    @cached_property
    def every_config(self) -> list[dict[str, Any]]:
        """At least one. The first is the one that every test uses."""
        return configs_of(self.configs)

    def how_to_decline(self, feature: str) -> str:
        declining = FRAMEWORKS[self.framework].declining
        if FRAMEWORKS[self.framework].is_compiled and feature not in FLAGGED_FEATURES:
            declining = "give --no-check {name}"
        how = declining.format(name=feature, capitals=feature.upper().replace("-", "_"))
        return f"if the kernel need not support {FEATURES[feature]}, {how}"

    def how_to_require(self, call: Call) -> str:
        """For a kernel that may have stumbled on an absent input; empty if there is none."""
        absent = call.absent_inputs
        if not absent:
            return ""
        rule = " and ".join(f"{name}.present" for name in absent)
        how = FRAMEWORKS[self.framework].requiring.format(rule=rule)
        return f"this call has no {' or '.join(absent)}; if the kernel needs that, {how}"

    def cannot_run_on(self, device: str) -> str:
        """Why not; empty if it can, or if it needs no device."""
        kind, _ = split_device(device)
        if self.device == ANY_DEVICE:
            return "the kernel needs a --device" if kind == HOST else ""
        return "" if self.device in (HOST, kind) else f"the kernel needs --device {self.device}"

    def cannot_be_given(self, call: Call) -> str:
        """Why a call is not for this kernel, even to refuse; empty if it is."""
        given = call.inputs | call.outputs if self.takes_out else call.inputs
        if call.hollow and not FRAMEWORKS[self.framework].sees_memory:
            return f"{self.framework} has no tensor without memory, which this refusal needs"
        features = {f for tensor in given.values() if tensor.strides for f in _features_of(tensor)}
        if call.shared_inputs:
            features.add("shared-inputs")
        for name in self.clobbered.intersection(call.inputs):
            is_shared = name in (*call.shared_inputs, *call.shared_inputs.values())
            if is_shared or overlaps(call.inputs[name]):
                return f"the kernel overwrites {name}, whose memory is shared"
        if "negative-strides" in features and not FRAMEWORKS[self.framework].has_negative_strides:
            return f"{self.framework} has no negative strides"
        for feature in sorted(features.intersection(self.unsupported)):
            return f"the kernel declares that it does not support {FEATURES[feature]}"
        return ""

    def rules_out(self, spec: Spec, scope: Mapping[str, Any]) -> str:
        """Why a call is outside the kernel's declaration; empty if it is inside."""
        for name, tensor in spec.items():
            if tensor is None:
                continue
            if not self.takes_dtype(name, tensor.dtype):
                allowed = self._dtypes_for(name, tensor.dtype)
                return f"{name} is {tensor.dtype}, and the kernel declares {', '.join(allowed)}"
            if self.layouts and name in self.op.layouts and tensor.layout not in self.layouts:
                declared = ", ".join(self.layouts)
                return f"{name} is {tensor.layout}, and the kernel declares {declared}"
            if tensor.strides and not self.strides and (self.takes_out or name in self.op.inputs):
                return f"{name} has strides, and the kernel declares dense tensors"
        for name, values in self.params.items():
            if not any(_is_same_value(scope[name], value) for value in values):
                reason = f"{name} is {scope[name]}, and the kernel declares {list(values)}"
                words = [(name, value) for value in values if isinstance(value, str)]
                remark = self.op.misspelt_word(words)
                return f"{reason}, but {remark}" if remark else reason
        try:
            if self.where and not parse_expression(self.where)(scope):
                return f"the kernel declares {self.where}"
        except ExpressionError as error:
            self._reject(str(error))
        return ""

    def takes_dtype(self, tensor: str, dtype: str) -> bool:
        allowed = self._dtypes_for(tensor, dtype)
        return not allowed or dtype in allowed

    def _dtypes_for(self, name: str, dtype: str) -> Sequence[str]:
        variable = self.op.tensors[name].dtype
        if isinstance(self.dtypes, Mapping):
            return self.dtypes.get(name) or self.dtypes.get(variable, ())
        # A list of float types says nothing about masks or index types, nor the other way round.
        choices = self.op.dtypes.get(variable, ())
        is_relevant = any(
            other in choices or (other in INTEGERS) == (dtype in INTEGERS) for other in self.dtypes
        )
        return self.dtypes if choices and is_relevant and dtype != "bool" else ()


def _is_same_value(given: Any, declared: Any) -> bool:
    """Whether a parameter has a value, written as a person would write it."""
    if isinstance(given, tuple) and isinstance(declared, tuple):
        return len(given) == len(declared) and all(map(_is_same_value, given, declared))
    if isinstance(given, float) and isinstance(declared, float):
        # A parameter message holds 0.9 as the nearest float32.
        return given in (declared, float(narrowed(np.array(declared), "float32")))
    return bool(given == declared)


def _features_of(tensor: TensorSpec) -> Iterator[str]:
    if any(
        dim > 1 and not step for dim, step in zip(tensor.shape, tensor.strides or (), strict=True)
    ):
        yield "zero-strides"
    if min(tensor.strides or (0,)) < 0:
        yield "negative-strides"
    if storage_length(tensor) > 1 << 31:
        yield "long-strides"
