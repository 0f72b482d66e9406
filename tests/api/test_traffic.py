"""What crosses between PyTorch and NumPy does not grow with the tensors."""

import pytest

import opcase

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.extras


@pytest.fixture
def traffic(monkeypatch):
    """The bytes that cross in a check, whatever its verdict."""
    sizes, numpy, from_numpy = [], torch.Tensor.numpy, torch.from_numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x: sizes.append(x.nbytes) or numpy(x))
    monkeypatch.setattr(torch, "from_numpy", lambda x: sizes.append(x.nbytes) or from_numpy(x))

    def measure(*arguments, **options):
        sizes.clear()
        try:
            opcase.assert_agrees(*arguments, **options)
        except AssertionError as error:
            return str(error), sum(sizes)
        return "", sum(sizes)

    return measure


def reference(x, w):
    return (x.float().softmax(-1) * w).to(x.dtype), (x > 0).sum(1)


def eager(x, w):
    return x.softmax(-1) * w, (x > 0).sum(1)


def short(x, w):
    y, counts = eager(x, w)
    return y * (torch.arange(x.shape[1]) < x.shape[1] - 4), counts


def scaled(x, w):
    y, counts = eager(x, w)
    return y * 1.25, counts


@pytest.mark.parametrize(
    ("kernel", "grad", "words"),
    [
        (eager, False, ""),
        (eager, True, ""),
        (short, False, "all zero, or never written; only the last columns (4 of 256)"),
        (scaled, False, "scaled by 1.2"),
    ],
)
def test_little_crosses_to_the_host(traffic, kernel, grad, words):
    generator = torch.Generator().manual_seed(0)
    w = (torch.rand(256, generator=generator) + 1).bfloat16()
    # Both have an excerpt, from which a few more samples are taken.
    small, large = (torch.randn(n, 256, generator=generator).bfloat16() for n in (2048, 8192))
    traffic(kernel, reference, small, w, grad=grad)  # which places the table of noise
    (_, few), (message, more) = (
        traffic(kernel, reference, x, w, grad=grad) for x in (small, large)
    )
    assert words in message and bool(message) == bool(words)
    assert 0 < more < 1.3 * few and more < large.nbytes / 2
