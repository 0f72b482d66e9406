"""Turning other projects' formats into cases."""
