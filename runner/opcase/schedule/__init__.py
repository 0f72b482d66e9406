"""Many tests: in process, in workers, on a cluster."""
