"""`trimfleet serve`."""
