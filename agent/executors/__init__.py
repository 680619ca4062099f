"""An executor for each device, and the work that it is given: candidates, models and loads."""
