"""One call of a kernel: its buffers, its device and its calling convention."""
