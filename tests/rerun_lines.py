import shlex


def rerun_arguments(text):
    """What follows `opcase` in the first rerun line of an output or a failure."""
    _, found, rest = text.partition("rerun: opcase ")
    assert found, f"no rerun line in:\n{text}"
    return shlex.split(rest.splitlines()[0])
