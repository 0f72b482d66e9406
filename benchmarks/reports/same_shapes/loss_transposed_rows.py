"""A cross-entropy kernel copies its logits only if the last stride is not 1, then walks all rows
with one stride. Logits with batch and sequence transposed pass that check and are misread.
"""

import torch

ADDRESS = "https://github.com/NVIDIA/TransformerEngine/pull/2746"


def reference(logits, targets):
    if logits.ndim != 3 or not logits.numel() or targets.shape != logits.shape[:2]:
        raise ValueError("logits is [batch, time, vocab], not empty, and targets is [batch, time]")
    if ((targets < 0) | (targets >= logits.shape[2])).any():
        raise ValueError("a target is a class")
    return -logits.log_softmax(2).gather(2, targets.long()[..., None])[..., 0]


def _loss(rows, targets):
    rows = rows.float() - rows.float().amax(1, keepdim=True)
    picked = rows.gather(1, targets.long().reshape(-1, 1))[:, 0]
    return (rows.exp().sum(1).log() - picked).reshape(targets.shape)


def wrong(logits, targets):
    if logits.stride(2) != 1:
        logits = logits.contiguous()
    size = logits.untyped_storage().nbytes() // logits.itemsize
    # Memory past the end of the buffer reads as zero.
    memory = torch.cat([logits.as_strided((size,), (1,), 0), logits.new_zeros(1)])
    starts = logits.storage_offset() + torch.arange(targets.numel()) * logits.stride(1)
    address = starts[:, None] + torch.arange(logits.shape[2])
    return _loss(memory[address.clamp(max=size)], targets).to(logits.dtype)


def right(logits, targets):
    return _loss(logits.flatten(0, 1), targets).to(logits.dtype)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(2, 6, 40, generator=rng), torch.randint(40, (2, 6), generator=rng)


def trigger():
    logits, targets = example()
    return logits.transpose(0, 1).contiguous().transpose(0, 1), targets
