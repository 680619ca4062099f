"""Holds each team to its limits on storage, running jobs and spending."""
