"""Results in words, the same on the command line and in reports."""
