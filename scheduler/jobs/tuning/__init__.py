"""A tuning job. `tuning.py` runs its three steps: `preparation.py`, `epochs.py`, `delivery.py`."""
