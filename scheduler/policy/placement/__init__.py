"""Which models can share a device within their SLOs, and the cheapest placement."""
