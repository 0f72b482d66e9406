collect_ignore_glob = ["*"]  # the saved cases are run by test_released.py, with their plugin
