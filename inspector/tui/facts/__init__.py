"""What the detail panel says of each kind of selection."""
