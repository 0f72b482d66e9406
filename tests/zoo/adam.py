"""AdamW with a bfloat16 copy of the parameter, and its bugs."""

import numpy as np

import opcase


def step(bug):
    def adam_w(
        param,
        h,
        momentum,
        velocity,
        grad,
        *,
        lr,
        beta1,
        beta2,
        bias1,
        bias2,
        epsilon,
        weight_decay,
        scale,
    ):
        with np.errstate(all="ignore"):
            g = grad.astype(param.dtype) / scale
            if bug == "coupled":
                g += weight_decay * param
            else:
                param *= 1 - lr * weight_decay
            momentum[...] = beta1 * momentum + (1 - beta1) * g
            velocity[...] = beta2 * velocity + (1 - beta2) * g * g
            param -= lr / bias1 * momentum / (np.sqrt(velocity / bias2) + epsilon)
            if bug == "truncated":
                h.view(np.uint16)[...] = param.astype(np.float32).view(np.uint32) >> 16
            else:
                h[...] = param
        return param, h, momentum, velocity

    return adam_w


opcase.kernel("adam_w", "sound_adam")(step(None))
opcase.kernel("adam_w", "adam_decay_in_gradient")(step("coupled"))
opcase.kernel("adam_w", "adam_truncated_copy")(step("truncated"))

EXPECTED = {
    "adam_decay_in_gradient": ("adam_w", "values", "momentum: "),
    "adam_truncated_copy": ("adam_w", "invariant", "copy_is_rounded_to_nearest"),
}
