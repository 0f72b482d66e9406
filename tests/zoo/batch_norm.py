"""The statistics of synchronised batch norm, and their bugs."""

import math

import numpy as np
from planting import wide

import opcase


def local_stats(bug):
    def stats(x, *, eps):
        rows = wide(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
        mean = rows.mean(axis=0)
        if bug == "one_pass":
            variance = np.maximum((rows * rows).mean(axis=0) - mean * mean, 0)
        else:
            variance = np.square(rows - mean).mean(axis=0)
        return mean, 1 / np.sqrt(variance + eps)

    return stats


def merged_stats(bug):
    def gather(x, mean_all, invstd_all, running_mean, running_var, counts, *, eps, momentum):
        counts = wide(counts)
        total = counts.sum()
        mean = counts @ mean_all / total
        variance = counts @ (invstd_all**-2 - eps + (mean_all - mean) ** 2) / total
        if running_mean is not None:
            correction = 1 if bug == "biased" else total / (total - 1)
            for running, current in ((running_mean, mean), (running_var, variance * correction)):
                running[...] = (1 - momentum) * wide(running) + momentum * current
        return running_mean, running_var, mean, 1 / np.sqrt(variance + eps)

    return gather


GATHER = "sync_batchnorm_gather_stats_with_counts"
opcase.kernel("sync_batchnorm_stats", "sound_batch_norm")(local_stats(None))
opcase.kernel(GATHER, "sound_batch_norm")(merged_stats(None))
opcase.kernel("sync_batchnorm_stats", "batch_norm_one_pass")(local_stats("one_pass"))
opcase.kernel(GATHER, "batch_norm_biased_running_var")(merged_stats("biased"))

EXPECTED = {
    "batch_norm_one_pass": ("sync_batchnorm_stats", "values", "invstd: "),
    "batch_norm_biased_running_var": (
        "sync_batchnorm_gather_stats_with_counts",
        "values",
        "running_var: ",
    ),
}
