"""Learning from runs of the reference how far rounding can move each value."""
