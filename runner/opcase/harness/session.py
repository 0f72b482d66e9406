"""One process's view of a run: its plugins, its open cases and the latest case's tensors."""

import os
from typing import Protocol

from opcase.call import float_state
from opcase.call.isolation import staying_in_folder
from opcase.case.plan import Plan
from opcase.case.settings import Configured, Settings
from opcase.engine.problem import Problem
from opcase.engine.rules import OwedRefusal, Rules
from opcase.engine.trial import CHECKS
from opcase.errors import UsageError, suggestion
from opcase.findings import Stage
from opcase.harness.cases import Cases
from opcase.harness.fingerprints import Fingerprints
from opcase.harness.plugins import load_plugins
from opcase.harness.problems import check_memory, problem_from_case
from opcase.ops.kernel import Kernel
from opcase.ops.registry import registry
from opcase.options import Options
from opcase.records import Test


class Announce(Protocol):
    """Is told of each call as it starts, and None as it ends, to time it and explain a crash."""

    def __call__(self, stage: Stage | None, xfail: str | None = None) -> None:
        """`xfail` is the reason, if the test is expected to fail."""


def _to_nobody(stage: Stage | None, xfail: str | None = None) -> None:
    pass


class NeedsRoom(Exception):
    """A test needs more than this process's share of the memory, and must run alone."""


class Session:
    """What the tests of one process share. Making it loads the plugins."""

    def __init__(self, options: Options, announce: Announce = _to_nobody) -> None:
        self.options, self.announce = options, announce
        for name in options.unchecked.difference(CHECKS):
            raise UsageError(f"unknown check {name}{suggestion(name, CHECKS)}")
        self.fingerprints = Fingerprints(self) if options.journaled else None
        with staying_in_folder(), float_state.default_modes():
            load_plugins(options)
            # The floating-point modes that loading had changed, in words.
            self.modes_changed = float_state.reset()
        if self.fingerprints:
            self.fingerprints.plugins_have_loaded()
        # The ops and backends whose tests have warned of that.
        self.warned_of_modes: set[tuple[str, str]] = set()
        # Process ids may repeat on a cluster.
        self.token = int.from_bytes(os.urandom(7))
        self.cases = Cases(options, self.fingerprints.watch if self.fingerprints else None)
        self.configured = Configured(options)
        # The bytes that one test may take, if other processes need the rest.
        self.memory_share: int | None = None
        # By op, file and variant: whether any point of the sweep is not a weak case.
        self.strong_sweeps: dict[tuple[str, str, int], bool] = {}
        # A kernel that a Python caller gives for a test, and that is not registered.
        self.guest: Kernel | None = None
        self._latest: tuple[Plan, Problem] | None = None

    @property
    def backends(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.options.backends or registry.user_backends or ["numpy"]))

    def plan(self, test: Test) -> Plan:
        plan = self.cases.plan(test)
        check_memory(plan, self.options)
        if self.memory_share is not None and plan.memory > self.memory_share:
            raise NeedsRoom
        return plan

    def problem(self, test: Test) -> Problem:
        """The backends of one case share it, and with it the reference's runs."""
        plan = self.plan(test)
        if self._latest is None or self._latest[0] is not plan:
            self.release()
            self._latest = plan, problem_from_case(plan, self.options)
        return self._latest[1]

    def release(self) -> None:
        """Let go of the latest case's tensors."""
        self._latest = None

    def rules(self, settings: Settings, refusal: OwedRefusal | None = None) -> Rules:
        return Rules(
            device=self.options.device,
            unchecked=self.options.unchecked,
            rerun_elements=self.options.limits.rerun_elements,
            thorough=self.options.thorough,
            all_scores=self.options.all_criteria,
            refusal=refusal,
            criteria=settings.criteria,
            precision=settings.precision,
            rtol=settings.rtol,
            atol=settings.atol,
            rounding=settings.rounding,
            truncates=settings.truncates,
            extra_rtol=settings.extra_rtol,
            extra_atol=settings.extra_atol,
        )
