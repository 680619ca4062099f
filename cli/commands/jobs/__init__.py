"""`jobs`, `watch`, `pause`, `resume`, `cancel`, `download` and `rank`: a scheduler's jobs."""
