"""The whole-tensor criteria that a case sets, in any of MLU-OPS' three ways."""

import math
from collections.abc import Sequence

from opcase import schema
from opcase.case.scan import FieldPath
from opcase.errors import CaseError, counted, suggestion
from opcase.ops.accuracy import Criterion
from opcase.schema import Message

CRITERIA = ("DIFF1", "DIFF2", "DIFF3", "DIFF3_2", "DIFF4", "DIFF_KL")
_SYNONYMS = {"MAPE": "DIFF1", "MAXAPE": "DIFF3"}


def criteria_of(
    node: Message, output: Message | None, at: FieldPath, is_complex: bool
) -> tuple[Criterion, ...]:
    """One output's: from `test_param`, else the Node's own thresholds, else the output's."""
    test, names = node.test_param, node.evaluation_criterion
    real, imaginary = node.evaluation_threshold, node.evaluation_threshold_imag
    if test.error_func or test.error_threshold:
        at = ("test_param",)
        names, real, imaginary = test.error_func, test.error_threshold, test.error_threshold_imag
    elif real:
        at = ("evaluation_threshold",)
    elif output is not None:
        real = output.thresholds.evaluation_threshold
        imaginary = output.thresholds.evaluation_threshold_imag
    elif any(listed.HasField("thresholds") for listed in node.output):
        return ()  # they are for the outputs that the case lists
    else:
        at = ("evaluation_criterion",)
    return paired(names, real, imaginary if is_complex else (), at)


def paired(
    numbers: Sequence[int], real: Sequence[float], imaginary: Sequence[float], at: FieldPath
) -> tuple[Criterion, ...]:
    for thresholds in (real, imaginary or real):
        if len(thresholds) != len(numbers):
            raise CaseError(
                f"each criterion needs one threshold, but there are {len(numbers)} criteria "
                f"and {counted(len(thresholds), 'threshold')}",
                at,
            )
    found: dict[str, Criterion] = {}
    for number, *limits in zip(numbers, real, imaginary or real, strict=True):
        name = schema.enum("EvaluationCriterion").values_by_number[number].name
        name = _SYNONYMS.get(name, name)
        if name not in CRITERIA:
            raise CaseError(f"the criterion {name} is not defined{suggestion('', CRITERIA)}", at)
        if any(map(math.isnan, limits)):
            raise CaseError(f"the threshold of {name} is not a number", at)
        found.setdefault(name, Criterion(name, *limits))
    return tuple(found[name] for name in CRITERIA if name in found)
