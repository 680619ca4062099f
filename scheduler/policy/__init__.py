"""The scheduler's decisions. All are pure: no I/O, and the time and the seed are passed in."""
