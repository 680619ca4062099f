"""What the scheduler, the agent and the server share: start and stop, systemd, HTTP and metrics."""
