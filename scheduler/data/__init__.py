"""The data types that several of the scheduler's layers share."""
