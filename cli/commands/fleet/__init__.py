"""`agents`, `drain`, `pools` and `quota`: a scheduler's machines, and a team's share of them."""
