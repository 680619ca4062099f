"""A package for each group of commands, with their flags and their code.

Every start loads each `flags.py`, so those and the `__init__.py` files import nothing heavy. A
command names its function as text, and `main` imports that only after the flags are parsed.
"""
