"""Running many tests: in this process, in workers or on a cluster."""
