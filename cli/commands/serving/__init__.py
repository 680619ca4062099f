"""`throttle` and `colocate`: advice on serving tuned models."""
