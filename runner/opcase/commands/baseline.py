"""Saved timings, and the test for a slowdown against them."""

import json
import math

from opcase.errors import UsageError
from opcase.files import read_text
from opcase.records import Result, Test
from opcase.report.text import duration
from opcase.writing import Kind, write_bytes

FORMAT_VERSION = 1
BASELINE = Kind("a baseline", rb'\W*opcase_baseline"')
# A machine drifts between runs by more than its spread within one shows.
_LEAST_NOISE = 0.25
_SPREADS = 3
_TIMER_SECONDS = 5e-6
_DEVICE_TIMER_SECONDS = 1e-6

Timings = dict[str, dict[str, float]]


class Baseline:
    """Gathers a run's timings, and fails those that are slower than the saved ones."""

    def __init__(self, path: str | None) -> None:
        self._earlier = _read(path) if path else None
        self._measured: Timings = {}

    def review(self, test: Test, result: Result) -> None:
        slower = []
        for backend, now in result.extras.get("timings", {}).items():
            key = f"{result.name}/{backend}"
            self._measured[key] = {"median": now["median"], "spread": now["spread"]}
            if self._earlier is None:
                continue
            if (before := self._earlier.get(key)) is None:
                result.warnings.append(f"the baseline has no timing for {backend}")
                continue
            spread = _SPREADS * math.hypot(before["spread"], now["spread"])
            tick = _DEVICE_TIMER_SECONDS if "device_timer" in now else _TIMER_SECONDS
            noise = max(_LEAST_NOISE * before["median"], spread, tick)
            if now["median"] > before["median"] + noise:
                slower.append(
                    f"{backend} is {now['median'] / before['median']:.2f}x slower "
                    f"than the baseline: {duration(now['median'])} "
                    f"against {duration(before['median'])}, "
                    f"with a noise of {duration(noise)}"
                )
        if slower:
            result.fail("slowdown", "\n".join(slower))

    def save(self, path: str) -> None:
        content = {
            "opcase_baseline": FORMAT_VERSION,
            "timings": dict(sorted(self._measured.items())),
        }
        write_bytes(path, json.dumps(content, indent=1).encode() + b"\n", BASELINE)


def _read(path: str) -> Timings:
    try:
        content = json.loads(read_text(path, "baseline"))
        if (version := content["opcase_baseline"]) > FORMAT_VERSION:
            raise UsageError(f"{path} has format {version}; this opcase reads {FORMAT_VERSION}")
        timings = content["timings"].items()
        return {name: {key: float(t[key]) for key in ("median", "spread")} for name, t in timings}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} is not a baseline that `opcase bench --save` wrote") from None
