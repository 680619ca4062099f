"""Gives cores to requests, within one process. `c/` has the policy and its dispatcher."""
