"""Building and loading C code, and the processor's floating-point modes."""
