"""`measure`, `profile` and `export`: the commands that take one tuned model."""
