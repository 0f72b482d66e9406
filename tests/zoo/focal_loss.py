"""The sigmoid focal loss, and its bugs."""

import numpy as np

import opcase


def focal_loss(bug):
    def forward(x, target, weight, *, alpha, gamma):
        z = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
        with np.errstate(all="ignore"):
            log_p, log_q = -np.logaddexp(0, -z), -np.logaddexp(0, z)
            p, q = np.exp(log_p), np.exp(log_q)
            if bug == "one_minus_p":
                log_q = np.log(np.maximum(1 - p, np.finfo(z.dtype).tiny))
            positive = target[:, None] == np.arange(x.shape[1])
            loss = np.where(positive, -alpha * q**gamma * log_p, (alpha - 1) * p**gamma * log_q)
            if weight is not None and weight.size:
                loss *= (weight if bug == "column_weight" else weight[target, None]).astype(z.dtype)
            return loss.astype(x.dtype)

    return forward


for backend, bug in [
    ("sound_focal_loss", None),
    ("focal_one_minus_p", "one_minus_p"),
    ("focal_weight_by_column", "column_weight"),
]:
    opcase.kernel("focal_loss_sigmoid_forward", backend)(focal_loss(bug))

EXPECTED = {
    "focal_one_minus_p": ("focal_loss_sigmoid_forward", "values", "got 65.50"),
    "focal_weight_by_column": ("focal_loss_sigmoid_forward", "values", "loss: "),
}
