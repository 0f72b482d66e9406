"""The steps of batch norm with statistics shared among devices."""

import opcase

opcase.family(
    __name__,
    [
        "sync_batchnorm_stats",
        "sync_batchnorm_gather_stats_with_counts",
        "sync_batchnorm_elemt",
        "sync_batchnorm_backward_reduce",
        "sync_batch_norm_backward_elemt",
        "sync_batchnorm_backward_elemt_v2",
    ],
)
