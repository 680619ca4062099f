"""The kinds of job, and a job's life from its submission to its end."""
