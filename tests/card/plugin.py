"""Gives PyTorch the device of card.cpp, whose built library is named by CARD_LIBRARY."""

import ctypes
import os
from types import SimpleNamespace

import torch


class Counters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64) for name in ("bytes_crossed", "bytes_held", "peak_bytes", "capacity")
    ]


counters = Counters.in_dll(ctypes.CDLL(os.environ["CARD_LIBRARY"]), "counters")

torch.utils.rename_privateuse1_backend("card")
torch._register_device_module(
    "card",
    SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    ),
)
