"""Across jobs: whose turn it is, what a group may spend, and who measures what they share."""
