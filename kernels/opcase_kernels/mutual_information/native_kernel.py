"""The `native` backend, compiled from native.c on first use."""

from pathlib import Path

import opcase

opcase.load_library(Path(__file__).with_name("native.c"), flags=["-pthread"])
