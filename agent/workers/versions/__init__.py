"""Times versions of a model's kernels beside a neighbour, and keeps those that win."""
