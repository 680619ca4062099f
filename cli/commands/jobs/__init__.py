"""The commands that list, follow, change, delete and download a scheduler's jobs."""
