"""`trimfleet serve` as a daemon: its settings, its folders, its metrics, and start and stop."""
