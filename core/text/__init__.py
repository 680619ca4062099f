"""Reads what people type: quantities, dates, sizes and TOML files."""
