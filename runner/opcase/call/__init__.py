"""Guarded buffers and calling conventions."""
