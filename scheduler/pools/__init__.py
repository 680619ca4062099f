"""Agents on demand: which mix of pools a deadline needs, and getting it from Slurm."""
