"""Who may make which call, whose jobs it shows them, and what the audit log keeps of it."""
