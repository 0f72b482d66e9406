"""From the tests of case files to problems for the engine, and from its verdicts to results."""
