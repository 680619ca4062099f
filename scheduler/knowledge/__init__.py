"""What one job learns for the next: records, and the trials and hints recalled from them."""
