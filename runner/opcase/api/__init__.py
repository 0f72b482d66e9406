"""The entry points for Python programs: `assert_agrees`, `load`, `make_case` and `capture`."""
