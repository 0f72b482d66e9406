"""Signatures, the op and kernel registry."""
