"""Gets agents from Slurm, as many as `policy.autoscaling` asks for."""
