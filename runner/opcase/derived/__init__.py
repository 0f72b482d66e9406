"""Calls that are derived from an op's signature: neighbours, --thorough's tests, random draws."""
