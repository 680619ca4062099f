"""Forecasts the running tuning jobs, from the events on their timelines."""
