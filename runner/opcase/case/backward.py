"""A forward op's cases, as cases of the backward op that is derived from it."""

from dataclasses import replace
from pathlib import Path

from opcase.case.draft import UNSTATED, Draft
from opcase.case.sweep import Sweep
from opcase.ops.lists import members
from opcase.ops.op import Op
from opcase.options import Limits
from opcase.schema import Message


class BackwardSweep(Sweep):
    """The forward's points. What they state of an output holds for its incoming gradient."""

    def __init__(self, backward: Op, node: Message, limits: Limits, file: Path) -> None:
        assert backward.gradients_of
        self._backward, (forward, self._gradients) = backward, backward.gradients_of
        super().__init__(forward, node, limits, file)

    def draft(self, point: int) -> Draft:
        forward = super().draft(point)
        op = forward.op
        tensors = {name: stated for name, stated in forward.tensors.items() if name in op.inputs}
        for output, gradient in self._gradients.incoming.items():
            for name in members(op.lists, output):
                # Its stored values are the output's, and no gradient's.
                stated = forward.tensors.get(name, UNSTATED)._replace(entry=None, source="")
                tensors[gradient + name.removeprefix(output)] = stated
        return replace(forward, op=self._backward, tensors=tensors, outputs={})
