"""Judging one call: `trial.run(problem, kernel)`. Nothing here knows of files or protobuf."""
