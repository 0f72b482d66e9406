"""A Fourier transform by the DFT matrix, and its bugs."""

import numpy as np

import opcase


def by_matrix(bug):
    def fft(x, *, n, direction, scale_factor, spec):
        (length,) = n
        from_real, to_real = x.dtype.kind == "f", spec["y"].dtype == "float32"
        sign = 1 if to_real or (direction and not from_real) else -1
        bins = length // 2 + 1
        x = x[..., : bins if to_real else length]
        j, k = np.arange(x.shape[-1]), np.arange(bins if from_real else length)
        if bug == "angles":
            angles = (np.outer(j, k) * (2 * np.pi / length)).astype(np.float32)
        else:
            angles = np.outer(j, k) % length * (2 * np.pi / length)
        matrix = np.exp(sign * 1j * angles).astype(np.complex64)
        if to_real:
            # Every bin stands for its mirror image too, but for those that are their own.
            last_is_single = length % 2 == 0 or bug == "nyquist"
            matrix[1 : bins - last_is_single] *= 2
        y = x @ matrix * scale_factor
        return y.real.copy() if to_real else y

    return fft


for backend, bug in [
    ("sound_fft", None),
    ("fft_unreduced_angles", "angles"),
    ("fft_odd_length_nyquist", "nyquist"),
]:
    opcase.kernel("fft", backend, dtypes=["float32", "complex64"], params={"rank": [1]})(
        by_matrix(bug)
    )

EXPECTED = {
    "fft_unreduced_angles": ("fft", "values", "elements are wrong"),
    "fft_odd_length_nyquist": ("fft", "values", "y: 27 of 27"),
}
