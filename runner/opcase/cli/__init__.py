"""Reading the command line's flags."""
