"""Marks for the tests that need NVIDIA's compiler or a GPU."""

import shutil
import subprocess

import pytest


def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout


has_gpu = _has_gpu()
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_gpu = pytest.mark.skipif(not has_gpu, reason="needs a GPU")
