"""Deciding whether values are right. Nothing here calls a kernel."""
