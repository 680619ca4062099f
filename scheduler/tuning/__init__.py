"""Carries a tuning job out: its first check, its epochs and its delivery."""
