"""The calls of the scheduler's API. `Client` joins them, over one `SchedulerConnection`."""
