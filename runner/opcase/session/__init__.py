"""One process's plugins and open cases, and the tests that it lists and runs."""
