"""Keeps the filter's network, and trains it from the store in a process of its own."""
