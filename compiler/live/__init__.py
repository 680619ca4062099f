"""Sizes that are known only at run time: their formulas, and the sizes to time and to check."""
