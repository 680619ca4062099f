"""`agents`, `drain` and `pools`: a scheduler's machines."""
