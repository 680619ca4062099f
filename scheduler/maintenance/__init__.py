"""Backs a site up, moves it to another store, and frees its space."""
