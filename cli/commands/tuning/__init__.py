"""`tune`, `submit` and `plan`: the commands that take models to tune."""
