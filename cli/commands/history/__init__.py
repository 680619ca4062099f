"""`report`, `trials`, `explain`, `reproduce`, `usage` and `audit`: what jobs have done."""
