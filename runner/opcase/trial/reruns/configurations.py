"""With --thorough: reruns in the configurations that the first call did not use."""

import sys
from collections.abc import Iterator
from functools import partial

from opcase.trial.reruns.rerun import FirstCall, Rerun, Reruns


def _configs(first: FirstCall) -> Iterator[Rerun]:
    if not first.rules.thorough:
        return
    for config in first.kernel.every_config[1:]:
        words = ", ".join(f"{name}={value!r}" for name, value in config.items())
        yield Rerun(f"with the configuration {words}", config=config)


def _autotune(first: FirstCall) -> Iterator[Rerun]:
    if not (first.rules.thorough and "triton" in sys.modules):
        return
    from opcase.call import triton_tuners

    # The first of these reruns fills it in.
    offered: triton_tuners.Offered = {}
    yield Rerun("with its autotuners watched", around=partial(triton_tuners.watching, offered))
    for tuner, configs in offered.items():
        for config in configs:
            yield Rerun(
                f"with the autotuner of {tuner.base_fn.__name__} held to {config}",
                around=partial(triton_tuners.holding, tuner, config),
                advice="another machine may choose it; mend it, or drop it in early_config_prune",
            )


RERUNS: Reruns = {"configs": _configs, "autotune": _autotune}
