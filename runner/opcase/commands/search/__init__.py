"""Searching for a failing case, and for a smaller one."""
