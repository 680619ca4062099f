"""Reads what people type, and formats it for them: quantities, dates, sizes and TOML files."""
