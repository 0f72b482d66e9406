"""Timing a call by the device's own clock, with neither a launch nor a warm cache in the time."""

import math
from numbers import Real

from opcase.call.devices.allocations import Allocation
from opcase.call.devices.driver import Driver

# The device waits this long before its timer starts, while the host queues the kernel's work.
_HEAD_START_SECONDS = 1e-3
# Rates are divided by the time, and a call that queues nothing may take none.
_LEAST_SECONDS = 1e-9


class Timer:
    """`start` and `stop` surround each call."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # Of the latest call.
        self.seconds = 0.0
        self._can_queue = bool(driver.stated("queue_copy"))
        size = driver.stated("cache_size") if self._can_queue else None
        # Copying one to the other passes twice the cache's size through it.
        self._scratch = [Allocation(driver, size), Allocation(driver, size)] if size else []

    def start(self) -> None:
        if self._scratch:
            to, source = self._scratch
            self._driver.call("queue_copy", to.handle, source.handle, source.size)
        if self._can_queue:
            self._driver.call("queue_delay", _HEAD_START_SECONDS)
        self._driver.call("start_timer")

    def stop(self) -> None:
        seconds = self._driver.wait_for_kernel("stop_timer")
        if not (isinstance(seconds, Real) and 0 <= float(seconds) < math.inf):
            raise self._driver.fault(f"timed a call at {seconds!r}, which is no number of seconds")
        self.seconds = max(float(seconds), _LEAST_SECONDS)
