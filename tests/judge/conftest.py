"""Every test of the verdict runs twice: on NumPy's arrays, and on PyTorch's tensors."""

import pytest

from judging import on_tensors


@pytest.fixture(autouse=True, params=["numpy", pytest.param("torch", marks=pytest.mark.extras)])
def library(request, monkeypatch):
    if request.param == "torch":
        on_tensors(monkeypatch)
    return request.param
