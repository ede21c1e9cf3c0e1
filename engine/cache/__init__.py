"""Block keys and the block pool. No torch."""
