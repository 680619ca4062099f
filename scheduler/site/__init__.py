"""What outlasts a scheduler: where its state lies, who leads, backups and free space."""
