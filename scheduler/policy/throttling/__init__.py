"""The search for the setting that meets an SLO with the least energy."""
