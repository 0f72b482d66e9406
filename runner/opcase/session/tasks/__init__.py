"""Each kind of test, such as run, guard or bench, and what turns its outcome into a result."""
