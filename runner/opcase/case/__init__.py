"""From a file to a Case, and back."""
