"""Each sequence has its first steps reversed and the others copied. A length of 0 skips the whole
sequence, copy included, so it comes out as zeros when it should be unchanged.
"""

import torch

ADDRESS = "https://github.com/microsoft/onnxruntime/issues/28490"


def reference(x, lengths):
    if x.ndim != 2 or lengths.shape != x.shape[1:]:
        raise ValueError("x is [time, batch] and lengths is [batch]")
    if ((lengths < 0) | (lengths > len(x))).any():
        raise ValueError("a length is 0 to time")
    time = torch.arange(len(x))[:, None]
    return x.gather(0, torch.where(time < lengths, lengths - 1 - time, time))


def _reverse(x, lengths, skip_empty):
    out = torch.zeros(x.shape)
    for column, length in enumerate(lengths.tolist()):
        if skip_empty and not length:
            continue
        out[:length, column] = x[:length, column].float().flip(0)
        out[length:, column] = x[length:, column].float()
    return out.to(x.dtype)


def wrong(x, lengths):
    return _reverse(x, lengths, skip_empty=True)


def right(x, lengths):
    return _reverse(x, lengths, skip_empty=False)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(6, 4, generator=rng), torch.tensor([6, 3, 5, 1])


def trigger():
    x, lengths = example()
    lengths[1] = 0
    return x, lengths
