"""What several commands do with a client: connect, follow jobs, and judge a speedup."""
