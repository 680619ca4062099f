"""A job's life, whatever its kind: from its submission to its end, and its record meanwhile."""
