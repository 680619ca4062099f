"""Tuned models' folders: writes and verifies them, finds their variants, and exports them."""
