"""Jobs that advise on serving: the cheapest operating point, and who can share a device."""
