"""`report`, `trials`, `explain`, `reproduce` and `usage`: what jobs have done."""
