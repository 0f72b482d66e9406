"""Handing the steps of a PyTorch reference to a disturbance, on the reference's own device."""

import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from opcase.arrays.adapters.base import Arithmetic
from opcase.arrays.adapters.torch_fused import in_steps
from opcase.arrays.adapters.torch_ops import SCATTERS, Traits
from opcase.arrays.disturbance import Kind, Origin, Step, merged
from opcase.arrays.trees import flat, mapped
from opcase.faults import IfValid

_FLOATS = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
)
_WITH_CONSTANTS = (Kind.ADD, Kind.MULTIPLY, Kind.DIVIDE)


class Steps:
    """Follows the inputs through a run. A tensor's origin is kept on its storage, for its views."""

    def __init__(
        self,
        how: Arithmetic,
        inputs: Mapping[str, torch.Tensor],
        mode: AbstractContextManager[Any],
    ) -> None:
        """`mode` is the one that calls this, and that a decomposition has to run under."""
        assert how.disturbance
        self._disturbance, self._notes = how.disturbance, how.notes
        self._mode = weakref.ref(mode)  # a cycle would keep the run's tensors long after it
        # A storage may outlive the run, as a module's cache does.
        self._run = object()
        for name, tensor in inputs.items():
            self._mark(tensor, Origin(name in how.narrow_inputs, is_input=True))

    def origin_of(self, value: Any) -> Origin | None:
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return None
        run, origin = getattr(value.untyped_storage(), "_opcase_origin", (None, None))
        return origin if run is self._run else None

    def _mark(self, value: Any, origin: Origin) -> None:
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            storage: Any = value.untyped_storage()
            storage._opcase_origin = self._run, origin

    def call(self, op: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any]) -> Any:
        origins = [self.origin_of(value) for value in args]
        if traits.kind is None or not any(origins):
            # Some take their tensors in a list.
            nested = [x for value in args if type(value) is list for x in value]
            origins += map(self.origin_of, [*nested, *kwargs.values()])
            if not any(origins):
                return op(*args, **kwargs)
        if traits.kind is None:
            return self._exact(op, traits, args, kwargs, origins)
        has_steps = traits.is_fused and args[0].dtype is torch.float64
        if has_steps and (result := self._in_steps(op, args, kwargs)) is not None:
            return result
        self._notes.has_thresholds |= traits.may_jump and any(map(_is_float, args))
        return self._step(op, traits, Step(traits.kind, args, origins), kwargs)

    def _exact(
        self, op: Any, traits: Traits, args: list[Any], kwargs: Any, origins: list[Origin | None]
    ) -> Any:
        result, origin = op(*args, **kwargs), merged(origins)
        may_jump = traits.may_jump
        if traits.name == "_to_copy" and _is_float(args[0]):
            may_jump = not _is_float(result) or result.itemsize < args[0].itemsize
            if may_jump and _is_float(result) and result.itemsize == 2:
                self._disturbance.change(result, Step(Kind.FUNCTION, args, origins))
        self._notes.has_thresholds |= may_jump and _is_float(args[0])
        for tensor in _tensors(result):
            self._mark(tensor, origin)
        return result

    def _in_steps(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The values come from the steps, and all else about the result from the op itself."""
        stepwise, had_thresholds = None, self._notes.has_thresholds
        if not ((steps := in_steps(op)) and (mode := self._mode())):
            return None
        is_written = "batch_norm" in op.__name__ or op._schema.is_mutable
        with mode, IfValid():  # a decomposition need not take all that its op does
            # Copies, or a running mean would be updated twice.
            given = mapped(_copy, args) if is_written else args
            stepwise = steps(*given, **kwargs)
        self._notes.has_thresholds = had_thresholds  # all these ops are continuous
        if stepwise is None:
            return None
        is_like_input = _is_float(stepwise) and stepwise.stride() == args[0].stride()
        if is_like_input and not is_written and stepwise.shape == args[0].shape:
            return stepwise
        result = op(*args, **kwargs)
        for tensor, values in zip(flat(result), flat(stepwise), strict=False):
            if _is_float(tensor) and _is_float(values) and tensor.shape == values.shape:
                tensor.data.copy_(values)
                if origin := self.origin_of(values):
                    self._mark(tensor, origin)
        return result

    def _step(self, op: Any, traits: Traits, step: Step, kwargs: dict[str, Any]) -> Any:
        disturbance, operands = self._disturbance, list(step.operands)
        has_constants = traits.kind in _WITH_CONSTANTS and _is_float(operands[0])
        # The first argument of an op that works in place is its result, and no mere operand.
        for at in range(traits.is_in_place, len(operands)):
            value, origin = operands[at], step.origins[at]
            if _is_float(value):
                self._notes.has_outsiders |= origin is None
                is_state = "batch_norm" in traits.name and value.dim() == 1
                operands[at] = value if is_state else disturbance.operand(value, at, step)
            elif has_constants and type(value) in (int, float):
                operands[at] = disturbance.constant(float(value), step)
        if type(kwargs.get("alpha")) is float:
            kwargs = kwargs | {"alpha": disturbance.constant(kwargs["alpha"], step)}
        before = operands[0].clone() if traits.name in SCATTERS else None
        result = op(*operands, **kwargs)
        is_untouched = None if before is None else result == before
        if traits.name == "mean" and result.numel():
            # A mean hides a constant: the count that it divides by.
            count = max(operands[0].numel() / result.numel(), 1)
            result.data.mul_(count / disturbance.constant(count, step))
        for tensor in _tensors(result):
            if _is_float(tensor):
                disturbance.change(tensor.data if tensor.requires_grad else tensor, step)
            self._mark(tensor, step.origin)
        if before is not None and is_untouched is not None:
            result.data.copy_(torch.where(is_untouched, before, result))
        return result


def _tensors(result: Any) -> list[Any]:
    return [result] if isinstance(result, torch.Tensor) else flat(result)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _is_float(value: Any) -> bool:
    """Whether it is a tensor with float elements that a disturbance can take."""
    is_tensor = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_tensor and value.dtype in _FLOATS and value.numel() > 0
