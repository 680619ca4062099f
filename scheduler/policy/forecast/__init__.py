"""Learns where the time of jobs goes, and estimates what others will take."""
