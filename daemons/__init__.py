"""What the scheduler and the agent share as daemons: start and stop, systemd, HTTP and metrics."""
