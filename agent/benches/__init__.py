"""A bench for each device, and the work that is done on one: candidates, models and loads."""
