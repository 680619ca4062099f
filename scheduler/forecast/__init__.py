"""Learns where the time of jobs goes, and says what running and planned ones will take."""
