"""What a test of each kind does."""

from pathlib import Path

from opcase.case.plan import Plan
from opcase.case.settings import Settings
from opcase.engine.subject import Subject, expected_refusal
from opcase.engine.trial import Trial
from opcase.errors import Failure, NotSupported, Refusal, Skip
from opcase.harness import evidence, guards
from opcase.harness.plugins import usable_kernel
from opcase.harness.session import Session, Task
from opcase.harness.weak import nothing_compared, weak_points
from opcase.ops.binding import bind
from opcase.ops.declare import find_op
from opcase.ops.kernel import Kernel
from opcase.ops.registry import REFERENCE, registry
from opcase.records import Result, Test

_OWN_BACKENDS = ("numpy", "torch", "native")


def run_test(session: Session, test: Test) -> Result:
    tasks: dict[str, Task] = {
        "run": _run,
        "guard": _guard,
        "check": _check,
        "dump": evidence.dump_case,
    }
    result = session.run(test, tasks.get(test.task, _other))
    if result.status == "failed":
        evidence.attach_case(session, test, result)
    return result


def _other(session: Session, test: Test, result: Result) -> None:
    from opcase.harness import audit, timing

    {"audit": audit.audit, "bench": timing.bench}[test.task](session, test, result)


def _check(session: Session, test: Test, result: Result) -> None:
    plan = session.plan(test)
    session.configured.settings(test, plan)
    expected_refusal(plan)
    session.subject(test)


def _run(session: Session, test: Test, result: Result) -> None:
    plan = session.plan(test)
    result.point = session.cases.sweep(test).labels(test.point)
    settings = session.configured.settings(test, plan)
    if settings.skip is not None:
        raise Skip(settings.skip or "the case asks to be skipped")
    kernel = usable_kernel(plan.op, test.backend, session.options)
    try:
        _try_kernel(session, test, result, kernel, settings)
    except Failure as failure:
        if settings.xfail is None:
            raise
        result.extras["xfail"] = str(failure)
        result.warnings.append(f"expected failure: {settings.xfail}")
        return
    if settings.xfail is not None:
        raise Failure("xpass", f"the test passed, but is expected to fail: {settings.xfail}")


def _try_kernel(
    session: Session, test: Test, result: Result, kernel: Kernel, settings: Settings
) -> None:
    plan, options = session.plan(test), session.options
    refusal, why = expected_refusal(plan), ""
    if refusal and plan.draft.node.conformance:
        _check_conformance_applies(plan, kernel)
        is_ours = kernel.backend in _OWN_BACKENDS and registry.is_installed(kernel)
        refusal = refusal if is_ours or kernel.backend == REFERENCE else (refusal[0], "")
    if not refusal and (why := kernel.rules_out(plan.spec, plan.scope)):
        if not kernel.guards:
            raise Skip(why)
        refusal = (NotSupported.status, "")
    result.warnings += _misleading_ids(plan)
    trial = Trial(session.subject(test), kernel, settings, result, session.announce)
    if refusal:
        trial.expect_refusal(*refusal, why or str(plan.fault or ""))
        return
    try:
        with evidence.dumping(trial, test):
            trial.expect_outputs()
    finally:
        if trial.first_outputs and (options.compat or options.perf_repeat > 1):
            from opcase.harness.timing import record_performance

            record_performance(trial)
    if not (options.compat or trial.subject.compared) and nothing_compared(trial.checker):
        result.extras["compared_nothing"] = True
    if options.checks("weak") and (reasons := weak_points(session, test, trial.checker)):
        if options.fail_on_weak:
            raise Failure("weak", "\n".join(f"weak case: {reason}" for reason in reasons))
        result.warnings += [f"weak case: {reason}" for reason in reasons]


def _misleading_ids(plan: Plan) -> list[str]:
    """A case that states every shape and dtype binds by position, whatever its ids suggest."""
    stated = (plan.draft.tensors.get(name) for name in plan.inputs)
    ids = [tensor.entry.id for tensor in stated if tensor and tensor.entry is not None]
    if ids == list(plan.inputs) or sorted(ids) != sorted(plan.inputs):
        return []
    return [f"the inputs {', '.join(ids)} bind by position, as {', '.join(plan.inputs)}"]


def _check_conformance_applies(plan: Plan, kernel: Kernel) -> None:
    if not kernel.guards:
        raise Skip("a refusal case, for kernels that declare guards=True")
    if plan.fault and not kernel.sees_outputs:
        try:
            bind(plan.op, {name: plan.spec[name] for name in plan.op.inputs}, plan.params)
        except Refusal:
            return
        raise Skip("the fault is in an output, and the kernel takes neither `out` nor `spec`")


def _guard(session: Session, test: Test, result: Result) -> None:
    kernel = usable_kernel(find_op(test.suite), test.backend, session.options)
    plan = guards.guard_plans(kernel)[test.detail]
    subject = Subject(
        plan, Path(), session.options, guards.guard_inputs(plan, kernel, session.options)
    )
    trial = Trial(subject, kernel, Settings(), result, session.announce)
    if plan.fault:
        trial.expect_refusal(plan.fault.status, "", str(plan.fault))
    else:
        trial.expect_outputs()
