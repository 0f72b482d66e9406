"""Writing about results: the console, the journal and report files."""
