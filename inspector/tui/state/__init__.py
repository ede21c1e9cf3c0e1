"""What the panels share, split by what it is about. `dashboard.py` holds the parts together."""
