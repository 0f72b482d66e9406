"""Making problems: a case's own, its variations, and those derived from a signature."""
