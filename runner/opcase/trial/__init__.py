"""Calling a kernel on a problem, and calling it again. `judge` decides on the values."""
