"""`records` and `filter`: what a scheduler has learnt."""
