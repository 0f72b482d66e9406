"""`opcase.assert_agrees`: two callables and one example call, with no declaration and no file."""
