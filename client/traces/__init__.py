"""Reads a trace of arrivals from a CSV file. `reading.read_trace` is the way in."""
