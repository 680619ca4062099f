"""Helpers for the operating system: files, locks, this host's limits and CPU time."""
