"""Answers questions on what jobs have done: usage, trials and winners."""
