"""Declarations: ops, their signatures, and what a kernel says of itself."""
