"""How many agents each Slurm pool needs, for the jobs to meet their deadlines."""
